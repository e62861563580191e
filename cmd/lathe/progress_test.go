package main

import (
	"regexp"
	"testing"

	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/testenv"
)

// Whether a phase is slow enough to be reported depends on the machine, so this reads the debug log's final counts.
func TestEveryPhaseOfAStartCountsAllItsWork(t *testing.T) {
	const complete = ` done=.* progress=100% `
	phases := map[string][]string{"cpu": {"copying the weights" + complete, "loading the weights" + complete}}
	if testenv.Long() {
		cudatest.Emulate(t)
		phases["cuda"] = []string{"loading the weights" + complete, "compiling kernels" + complete,
			"tuning kernels" + complete, `capturing CUDA graphs done=\d+`}
	}
	dir := tinyModel(t, "llama")
	for device, own := range phases {
		flags := []string{"--no-fast-kernels", "--device", device, "--log-level", "debug"}
		p := serveControlled(t, dir, append(flags, smallSteps...)...)
		for _, phase := range own {
			if !regexp.MustCompile("finished " + phase).MatchString(p.log) {
				t.Errorf("no %q in %s", phase, p.log)
			}
		}
	}
}
