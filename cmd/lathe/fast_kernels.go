package main

import (
	"context"
	"os"
	"slices"
	"strings"
	"syscall"

	"lathe/internal/backend/cuda"
)

// probeCommand is the child process in which a server tries its fast kernels.
type probeCommand struct{}

func (probeCommand) Run() error { return cuda.RunProbes() }

// revokedVariable tells a restarted server which families of fast kernels have failed, separated by commas. Each
// restart adds one, so the restarts end even if the verdicts cannot be cached.
const revokedVariable = "LATHE_REVOKED_KERNELS"

func revokedKernels() []string {
	return strings.FieldsFunc(os.Getenv(revokedVariable), func(r rune) bool { return r == ',' })
}

// restartWithout replaces a server that is still loading, unless it has been told to stop. The process keeps its ID and
// its log, and loses its CUDA contexts. Nothing less gets rid of a kernel that hangs or has faulted.
func restartWithout(serving context.Context, revoked []string) error {
	if serving.Err() != nil {
		return context.Cause(serving)
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	const prefix = revokedVariable + "="
	environment := slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, prefix) })
	return syscall.Exec(self, os.Args, append(environment, prefix+strings.Join(revoked, ",")))
}
