package main

import (
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"lathe/internal/bench/workload"
	"lathe/internal/model/shapes"
	"lathe/internal/plan"
	"lathe/internal/sched"
)

// A pair is Lathe and the baseline on one node. The baseline copies a latent cache to every rank, and always
// drafts three tokens.
type pair [2]deployment

// newPair takes the chance that a guess stands, or zero for no drafts.
func newPair(b *testing.B, config []byte, gpu string, gpus int, acceptance float64, flags sizeFlags) (p pair) {
	c := planCommand{GPU: gpu, GPUs: gpus, DraftAcceptance: acceptance, sizeFlags: flags}
	if flags.TensorParallelSize = count(gpus); acceptance > 0 {
		flags.SpeculativeConfig.method = "mtp"
	}
	for i := range p {
		var err error
		p[i], err = c.deploy(config, flags, slog.New(slog.DiscardHandler))
		must(b, err)
		flags.DecodeContextParallelSize, flags.SpeculativeConfig.depth, flags.Without = 1, 3, sched.Baseline
	}
	return p
}

func (p pair) run(b *testing.B, w plan.Workload) (f [2]plan.Figures) {
	for i, d := range p {
		var err error
		f[i], err = d.Run(b.Context(), w)
		must(b, err)
	}
	return f
}

func (p pair) report(b *testing.B, name string, w plan.Workload) {
	f, line := p.run(b, w), name
	for _, column := range []struct {
		name string
		of   func(plan.Figures) float64
	}{
		{"tok/s", plan.Figures.Throughput},
		{"admitted", func(f plan.Figures) float64 { return float64(f.Admitted) }},
		{"speed p50", func(f plan.Figures) float64 { return 1 / plan.Percentile(f.TPOT, 50) }},
		{"slow p90", func(f plan.Figures) float64 { return 1 / plan.Percentile(f.TPOT, 90) }},
		{"TTFT p50", func(f plan.Figures) float64 { return plan.Percentile(f.TTFT, 50) }},
		{"p90", func(f plan.Figures) float64 { return plan.Percentile(f.TTFT, 90) }},
	} {
		line += fmt.Sprintf("; %s %.4g, %.4g", column.name, column.of(f[0]), column.of(f[1]))
	}
	fmt.Fprintln(b.Output(), line)
}

// BenchmarkDeployments times nothing. It prints simulated figures, Lathe's and then the baseline's, for
// deployments that other engines have published. docs/performance.md gives the method.
func BenchmarkDeployments(b *testing.B) {
	// These give the 2.99 and 3.39 tokens a step that InferenceX found with three drafts.
	const glm, qwen = 0.81, 0.89
	b.Run("glm-5.3-bf16", func(b *testing.B) {
		for _, gib := range []count{1, 3, 6} {
			// The cache is given, whatever the card has, and the context is what the baseline can hold.
			context := min(32768, 10240*gib)
			p := newPair(b, shapes.Config("glm-5.3", `"quantization_config": null`), "b200", 8, glm,
				sizeFlags{GPUMemoryUtilization: new(2.), KVCacheMemoryBytes: gib << 30, MaxModelLen: contextLength(context)})
			p.report(b, fmt.Sprint(gib, " GiB, sustained"), plan.Agents(32, 1800, 1, int(context), 0))
			p.report(b, fmt.Sprint(gib, " GiB, burst"), plan.Agents(96, 0, 1, int(context), 0))
		}
	})
	b.Run("glm-5.3-flash", func(b *testing.B) {
		p := newPair(b, shapes.Config("glm-5.3-flash", ""), "b200", 4, glm, sizeFlags{MaxModelLen: 8192})
		for n := 1; n <= 256; n *= 2 {
			p.report(b, fmt.Sprint(n), plan.Fixed(1024, 256, n, 3*n))
		}
	})
	b.Run("qwen3.8-flash-next", func(b *testing.B) {
		p := newPair(b, shapes.Config("qwen3.8-flash-next", ""), "h100", 8, qwen, sizeFlags{MaxModelLen: 131072})
		for _, n := range []int{1, 12, 16} {
			p.report(b, fmt.Sprint(n), plan.Scripted(n, 300, 2000, 0, func(rng *rand.Rand) []workload.Turn {
				turns := slices.Repeat([]workload.Turn{{Input: 624, Reply: 376}}, 20)
				for i := range turns {
					turns[i].Think = time.Duration(500+rng.IntN(4500)) * time.Millisecond
				}
				turns[0].Input = 85_000
				return turns
			}))
		}
	})
	b.Run("qwen3.6-35b-a3b", func(b *testing.B) {
		p := newPair(b, shapes.Config("qwen3.6-35b-a3b", ""), "rtx-pro-6000", 1, qwen, sizeFlags{MaxModelLen: 8192})
		for _, n := range []int{8, 32, 128, 256} {
			p.report(b, fmt.Sprint(n), plan.Fixed(1024, 256, n, 3*n))
			p.report(b, fmt.Sprint(n, " at once"), plan.Fixed(1024, 256, n, n))
		}
	})
	b.Run("qwen3.8-27b", func(b *testing.B) {
		newPair(b, shapes.Config("qwen3.8-27b", ""), "h100", 1, qwen, sizeFlags{MaxModelLen: 8192}).report(b, "64", plan.Fixed(1024, 256, 64, 320))
	})
	b.Run("glm-5.3-fp8", func(b *testing.B) {
		p := newPair(b, shapes.Config("glm-5.3", ""), "h20", 8, 0, sizeFlags{GPUMemoryUtilization: new(1.), MaxModelLen: 17000, MaxNumBatchedTokens: 1024})
		for _, c := range [][4]int{{128, 64, 1, 32}, {128, 64, 4, 64}, {128, 64, 8, 128}, {128, 64, 16, 256}, {128, 64, 32, 512},
			{4096, 128, 4, 64}, {4096, 128, 8, 128}, {16384, 256, 4, 32}, {16384, 256, 8, 64}} {
			p.report(b, fmt.Sprint(c[:3]), plan.Fixed(c[0], c[1], c[2], c[3]))
		}
	})
}
