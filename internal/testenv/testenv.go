// Package testenv finds what tests need from outside the repository. If something is missing, the
// test is skipped on a user's machine and fails in CI, so CI never passes by skipping.
package testenv

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

// Need skips or fails the test if err is not nil. what names the thing that could not be found.
func Need(t testing.TB, what string, err error) {
	t.Helper()
	if err == nil {
		return
	}
	if os.Getenv("CI") != "" {
		t.Fatalf("needs %s: %v", what, err)
	}
	t.Skipf("needs %s: %v", what, err)
}

// Long reports whether LATHE_TEST_LONG is set, which makes the slowest tests run all their cases.
func Long() bool { return os.Getenv("LATHE_TEST_LONG") != "" }

// root is found before any test can change the working folder, which starts as the package's.
var root = findRoot()

// Root returns the repository's top folder.
func Root() string { return root }

func findRoot() string {
	dir, _ := os.Getwd()
	for dir != filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			break
		}
		dir = filepath.Dir(dir)
	}
	return dir
}

// Python returns a command that runs, in the top folder, the interpreter that scripts/test set up.
func Python(t testing.TB, args ...string) *exec.Cmd {
	t.Helper()
	return pythonIn(t, ".venv", args)
}

// Triton is like Python, but its environment has Triton, which only Linux can install.
func Triton(t testing.TB, args ...string) *exec.Cmd {
	t.Helper()
	return pythonIn(t, filepath.Join(".tools", "triton"), args)
}

func pythonIn(t testing.TB, environment string, args []string) *exec.Cmd {
	t.Helper()
	python, err := exec.LookPath(filepath.Join(Root(), environment, "bin", "python"))
	Need(t, "the Python environment that scripts/test creates in "+environment, err)
	cmd := exec.CommandContext(t.Context(), python, args...)
	cmd.Dir = Root()
	return cmd
}

// Data returns the path of a third party's test file. Such files live outside the repository,
// in the folder that LATHE_TEST_DATA names.
func Data(t testing.TB, name string) string {
	t.Helper()
	path := filepath.Join(cmp.Or(os.Getenv("LATHE_TEST_DATA"), filepath.Join(Root(), "..", "shared")), name)
	_, err := os.Stat(path)
	Need(t, name+" under LATHE_TEST_DATA", err)
	return path
}
