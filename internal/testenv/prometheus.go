package testenv

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

const prometheusConfig = `global: {scrape_interval: 200ms, evaluation_interval: 200ms}
rule_files: [%q]
scrape_configs:
  - job_name: lathe
    static_configs: [{targets: [%q]}]
`

// Prometheus runs the Prometheus that scripts/test installed until the test ends, and returns the URL at which it will
// soon answer. It scrapes the address target five times a second, as the job "lathe", and evaluates a file of rules.
func Prometheus(t testing.TB, target, rules string) string {
	t.Helper()
	dir, address := t.TempDir(), FreeAddress(t)
	config := filepath.Join(dir, "prometheus.yml")
	must(t, os.WriteFile(config, fmt.Appendf(nil, prometheusConfig, rules, target), 0o600))
	cmd := prometheusProgram(t, "prometheus", "--config.file", config, "--storage.tsdb.path", dir,
		"--web.listen-address", address)
	var log bytes.Buffer
	cmd.Stderr = &log
	must(t, cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Wait() // the end of the test's context kills it
		if t.Failed() {
			t.Logf("the log of Prometheus:\n%s", &log)
		}
	})
	return "http://" + address
}

// Promtool returns a command that runs the promtool that scripts/test installed.
func Promtool(t testing.TB, args ...string) *exec.Cmd {
	t.Helper()
	return prometheusProgram(t, "promtool", args...)
}

func prometheusProgram(t testing.TB, name string, args ...string) *exec.Cmd {
	t.Helper()
	program, err := exec.LookPath(filepath.Join(Root(), ".tools", "prometheus", "bin", name))
	Need(t, "the Prometheus that scripts/test installs", err)
	return exec.CommandContext(t.Context(), program, args...)
}
