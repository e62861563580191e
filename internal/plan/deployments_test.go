package plan

import (
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"lathe/internal/backend/sim"
	"lathe/internal/bench/result"
	"lathe/internal/bench/workload"
	"lathe/internal/loader/sizing"
	"lathe/internal/model/shapes"
)

// BenchmarkDeployments times nothing. It prints the simulated figures of Lathe and of the baseline on large
// deployments, for docs/reference/planning.md.
func BenchmarkDeployments(b *testing.B) {
	// These acceptance rates give the 2.99 and 3.39 tokens a step that SemiAnalysis's InferenceX measured with three
	// draft tokens, for GLM-5.2 and Qwen3.5-397B (its golden_al_distribution).
	const glm, qwen = 0.81, 0.89
	type loads = map[string]Workload
	shortContext := sizing.Options{MaxModelLen: 8192}

	for _, gib := range []int{1, 3, 6, 46} { // weights packed into twelve bits would leave 46 GiB
		b.Run(fmt.Sprint("glm-5.3-bf16-", gib, "GiB"), func(b *testing.B) {
			// The KV cache has this size whatever the GPU holds, and the context is the longest that the baseline fits.
			context := min(32768, 10240*gib)
			options := sizing.Options{GPUMemoryUtilization: new(2.), CacheBytes: gib << 30, MaxModelLen: context}
			newComparison(b, shapes.Config("glm-5.3", `"quantization_config": null`), "b200", 8, glm, options).print(b,
				loads{"sustained": Agents(32, 1800, 1, context, 0), "burst": Agents(96, 0, 1, context, 0)},
				"sustained")
		})
	}
	b.Run("glm-5.3-flash", func(b *testing.B) {
		sweep := loads{}
		for n := 1; n <= 256; n *= 4 {
			sweep[fmt.Sprintf("%3d requests", n)] = Fixed(1024, 256, n, 3*n)
		}
		newComparison(b, shapes.Config("glm-5.3-flash", ""), "b200", 4, glm, shortContext).
			print(b, sweep, "256 requests")
	})
	b.Run("qwen3.8-flash-next", func(b *testing.B) {
		longAgent := func(rng *rand.Rand) []workload.Turn {
			turns := slices.Repeat([]workload.Turn{{Input: 624, Reply: 376}}, 20)
			for i := range turns {
				turns[i].Think = time.Duration(500+rng.IntN(4500)) * time.Millisecond
			}
			turns[0].Input = 85_000
			return turns
		}
		agents := loads{}
		for _, n := range []int{1, 12, 16} {
			agents[fmt.Sprintf("%2d agents", n)] = Scripted(n, 300, 2000, 0, longAgent)
		}
		options := sizing.Options{MaxModelLen: 131072}
		newComparison(b, shapes.Config("qwen3.8-flash-next", ""), "h100", 8, qwen, options).
			print(b, agents, "16 agents")
	})
	b.Run("qwen3.6-35b-a3b", func(b *testing.B) {
		sweep := loads{}
		for _, n := range []int{8, 32, 128, 256} {
			sweep[fmt.Sprintf("%3d requests", n)] = Fixed(1024, 256, n, 3*n)
			sweep[fmt.Sprintf("%3d requests in a burst", n)] = Fixed(1024, 256, n, n)
		}
		newComparison(b, shapes.Config("qwen3.6-35b-a3b", ""), "rtx-pro-6000", 1, qwen, shortContext).
			print(b, sweep, "256 requests")
	})
	b.Run("qwen3.8-27b", func(b *testing.B) {
		for _, gpu := range []string{"h100", "b200"} {
			load := loads{gpu: Fixed(1024, 256, 64, 320)}
			newComparison(b, shapes.Config("qwen3.8-27b", ""), gpu, 1, qwen, shortContext).print(b, load, gpu)
		}
	})
	// The cases and SGLang's measured output tokens a second are from github.com/runzhliu/aik8s at 0d38ea3, in
	// examples/glm53-day1/results/h20-fp8-baseline-median-20260830.csv.
	b.Run("glm-5.3-fp8", func(b *testing.B) {
		cases := loads{}
		for _, c := range []struct{ input, output, concurrency, requests, sglang int }{
			{128, 64, 1, 32, 90}, {128, 64, 4, 64, 289}, {128, 64, 8, 128, 459},
			{128, 64, 16, 256, 656}, {128, 64, 32, 512, 964},
			{4096, 128, 4, 64, 100}, {4096, 128, 8, 128, 115},
			{16384, 256, 4, 32, 54}, {16384, 256, 8, 64, 58},
		} {
			name := fmt.Sprintf("%5d/%d × %2d (SGLang measured %d tokens/s)", c.input, c.output,
				c.concurrency, c.sglang)
			cases[name] = Fixed(c.input, c.output, c.concurrency, c.requests)
		}
		options := sizing.Options{GPUMemoryUtilization: new(1.), MaxModelLen: 17000, MaxBatchedTokens: 1024}
		newComparison(b, shapes.Config("glm-5.3", ""), "h20", 8, 0, options).print(b, cases,
			" 4096/128 ×  8 (SGLang measured 115 tokens/s)")
	})
}

// BenchmarkSteps times nothing. It prints the simulated time of steps at a context of 100,000 tokens on H200s,
// for docs/reference/planning.md.
func BenchmarkSteps(b *testing.B) {
	milliseconds := func(d deployment, seq sim.SeqLoad) float64 {
		return 1e3 * d.Model.Seconds(sim.Load{Seqs: []sim.SeqLoad{seq}, Outputs: 1})
	}
	options := sizing.Options{MaxModelLen: 131072}
	glm := newComparison(b, shapes.Config("glm-5.3", ""), "h200", 8, 0, options)
	qwen := newComparison(b, shapes.Config("qwen3.8-27b", ""), "h200", 1, 0, options)
	for name, pair := range map[string][2]deployment{
		"Lathe":             {glm.layouts[0], qwen.layouts[0]},
		"Lathe with -dcp 8": {glm.layouts[len(glm.layouts)-1], qwen.layouts[0]},
		"baseline":          {glm.baseline, qwen.baseline},
	} {
		fmt.Fprintf(b.Output(), "%s: GLM-5.3's prefill tokens/s %.0f; Qwen3.8-27B's turn ms %.0f\n",
			name, 4096e3/milliseconds(pair[0], sim.SeqLoad{Computed: 100_000, Rows: 4096}),
			milliseconds(pair[1], sim.SeqLoad{Computed: 100_000, Rows: 1000}))
	}
}

// A comparison is Lathe and the baseline on one simulated node. The baseline has the open engines' kernels, copies an
// MLA cache to every rank, and always drafts three tokens. Lathe takes the layout with the highest throughput, as lathe
// plan would advise.
type comparison struct {
	layouts  []deployment
	baseline deployment
}

// newComparison uses no drafter if acceptance is zero.
func newComparison(b testing.TB, config []byte, gpu string, gpus int, acceptance float64, o sizing.Options) comparison {
	o.Layout.Ranks = gpus
	if acceptance > 0 {
		o.Speculation.Method = "mtp"
	}
	c := Config{ModelConfig: config, GPU: gpu, GPUs: gpus, DraftAcceptance: acceptance, Sizing: o}
	log := slog.New(slog.DiscardHandler)
	layouts, err := c.deployments(log)
	if err != nil {
		b.Fatal(err)
	}
	o.Layout.Context = 1
	o.Speculation.Depth = 3
	baseline, err := c.deploy(o, log)
	if err != nil {
		b.Fatal(err)
	}
	return comparison{layouts, baseline.asBaseline()}
}

// print gives each figure for Lathe and then for the baseline. For the load named tuned, it also says which
// kernels Lathe would gain most from.
func (c comparison) print(b testing.TB, loads map[string]Workload, tuned string) {
	defer c.printLargestGains(b, tuned, loads[tuned])
	for _, name := range slices.Sorted(maps.Keys(loads)) {
		ours, baseline := bestRun(b, loads[name], c.layouts...), bestRun(b, loads[name], c.baseline)
		fmt.Fprintf(b.Output(), "%s: output tokens/s %.0f, %.0f; TPOT p50 ms %.3g, %.3g; TTFT p50 s %.3g, %.3g; "+
			"TPOT p90 ms %.3g, %.3g; TTFT p90 s %.3g, %.3g; workflows admitted %d, %d; finished %d, %d\n", name,
			ours.Throughput(), baseline.Throughput(),
			1e3*result.Percentile(ours.TPOT, 50), 1e3*result.Percentile(baseline.TPOT, 50),
			result.Percentile(ours.TTFT, 50), result.Percentile(baseline.TTFT, 50),
			1e3*result.Percentile(ours.TPOT, 90), 1e3*result.Percentile(baseline.TPOT, 90),
			result.Percentile(ours.TTFT, 90), result.Percentile(baseline.TTFT, 90),
			ours.Admitted, baseline.Admitted, ours.Finished, baseline.Finished)
	}
}

// bestRun returns the figures of the layout with the highest throughput.
func bestRun(b testing.TB, w Workload, layouts ...deployment) (best Stats) {
	for i, d := range layouts {
		if d.err != nil {
			b.Fatal(d.err)
		}
		f, err := d.Run(b.Context(), w)
		if err != nil {
			b.Fatal(err)
		}
		if i == 0 || f.Throughput() > best.Throughput() {
			best = f
		}
	}
	return best
}
