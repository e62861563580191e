package check_test

import (
	"errors"
	"os"
	"regexp"
	"slices"
	"testing"

	"lathe/internal/backend/cuda"
	"lathe/internal/backend/cuda/cudatest"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/check"
	"lathe/internal/testenv"
)

// slowChecks take long on the emulator, and other checks or the tiny models run the same kernels.
var slowChecks = []string{"conformance/attention", "conformance/fp8-cache", "conformance/fp8-cache-streams",
	"conformance/mixed-attention", "conformance/window-5", "conformance/window-33", "conformance/quantized",
	"conformance/sandwich", "conformance/sandwich-float32", "tensor-cores/widest-attention",
	"tensor-cores/geglu-experts", "conformance/sinks-10", "conformance/sinks-16", "conformance/sinks-144",
	"conformance/draft-model", "conformance/dflash", "conformance/dflash2", "conformance/dspark",
	"conformance/reused-selection"}

var manySteps = regexp.MustCompile(`^(conformance|ranks)/`)

// The check fast-kernels starts the test binary as the guard's child.
func TestMain(m *testing.M) {
	if slices.Contains(os.Args, cuda.ProbeCommand) {
		if err := cuda.RunProbes(); err != nil {
			panic(err)
		}
		return
	}
	m.Run()
}

func runAll(t *testing.T, g *cuda.GPU, quick bool) {
	defer g.Close()
	ran, all := 0, 0
	for _, c := range check.List(true, quick) {
		if quick && slices.Contains(slowChecks, c.Name) && !testenv.Long() {
			continue
		}
		t.Run(c.Name, func(t *testing.T) {
			if quick && manySteps.MatchString(c.Name) { // only the emulator runs the quick checks
				cudatest.EmulateQuickly(t)
			}
			var result check.Result
			if err := c.Run(g, &result); err != nil {
				t.Error(err)
			}
			t.Log(result.Note)
			ran++
		})
		all++
	}
	if ran == all { // -run may choose some
		everyKernelWasChecked(t, g)
	}
}

func everyKernelWasChecked(t *testing.T, g *cuda.GPU) {
	for name, loaded := range g.Kernels() {
		if !testenv.Long() && (name == "draft_candidates" || name == "draft_transition") {
			continue // only slow checks have them
		}
		// The checks of ranks open GPUs of their own, and only large MoE layers are permuted for cuBLASLt.
		if !loaded && !slices.Contains([]string{"all_reduce", "collective_pack", "global_top_k",
			"merge_attn_states", "moe_permute", "moe_unpermute"}, name) {
			t.Errorf("no check uses the kernel %s", name)
		}
	}
}

func TestTheEmulatedGPUPassesEveryCheck(t *testing.T) {
	cudatest.Emulate(t)
	t.Setenv("EMULATOR_GPUS", "3")
	t.Setenv("EMULATOR_REVERSE_BLOCKS", "1") // other tests run the blocks in the usual order
	g, err := cuda.Open()
	if err != nil {
		t.Fatal(err)
	}
	runAll(t, g, true)
}

func TestARealGPUPassesEveryCheck(t *testing.T) {
	g, err := cuda.Open()
	if errors.Is(err, driver.ErrNoGPU) {
		t.Skip(err)
	}
	if err != nil {
		t.Fatal(err)
	}
	runAll(t, g, false)
}

// Heads of 512 get shorter tiles on an A100 than on an H100, and also fewer keys in a step on an RTX PRO 6000.
func TestTheWidestHeadsPassTheirCheckOnSmallerCards(t *testing.T) {
	checks := check.List(true, true)
	i := slices.IndexFunc(checks, func(c check.Check) bool { return c.Name == "tensor-cores/widest-attention" })
	for _, capability := range []string{"80", "120"} {
		if capability == "80" && !testenv.Long() {
			continue
		}
		t.Run("sm_"+capability, func(t *testing.T) {
			cudatest.Emulate(t)
			t.Setenv("EMULATOR_CAPABILITY", capability)
			g, err := cuda.Open()
			if err != nil {
				t.Fatal(err)
			}
			defer g.Close()
			if err := checks[i].Run(g, new(check.Result)); err != nil {
				t.Error(err)
			}
		})
	}
}
