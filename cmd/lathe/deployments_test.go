package main

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"lathe/internal/bench/workload"
	"lathe/internal/model/shapes"
	"lathe/internal/plan"
)

// BenchmarkDeployments times nothing. It prints simulated figures, Lathe's and then the baseline's, for
// deployments that other engines have published. docs/reference/planning.md gives the method.
func BenchmarkDeployments(b *testing.B) {
	// These give the 2.99 and 3.39 tokens a step that InferenceX found with three drafts.
	const glm, qwen = 0.81, 0.89
	type loads = map[string]plan.Workload
	output := plan.Figures.Throughput

	for _, gib := range []count{1, 3, 6, 46} { // the last is what weights of twelve bits would leave
		b.Run(fmt.Sprint("glm-5.3-bf16-", gib, "GiB"), func(b *testing.B) {
			// The cache is given, whatever the card has, and the context is what the baseline can hold.
			context := int(min(32768, 10240*gib))
			c := newContest(b, shapes.Config("glm-5.3", `"quantization_config": null`), "b200", 8, glm,
				sizeFlags{GPUMemoryUtilization: new(2.), KVCacheMemoryBytes: gib << 30, MaxModelLen: contextLength(context)})
			c.judge(b, loads{"sustained": plan.Agents(32, 1800, 1, context, 0), "burst": plan.Agents(96, 0, 1, context, 0)},
				higher("sustained", "output", 4.94, output), higher("sustained", "admitted", 3.98, admitted), higher("sustained", "speed", 2.05, medianSpeed),
				lower("sustained", "median TTFT", 110, medianTTFT), lower("sustained", "p90 TTFT", 8.25, slowTTFT),
				higher("burst", "output", 2.61, output), higher("burst", "speed", 3, medianSpeed),
				lower("burst", "median TTFT", 10, medianTTFT), lower("burst", "p90 TTFT", 8.25, slowTTFT))
		})
	}
	b.Run("glm-5.3-flash", func(b *testing.B) {
		sweep := loads{}
		for n := 1; n <= 256; n *= 2 {
			sweep[fmt.Sprintf("%3d", n)] = plan.Fixed(1024, 256, n, 3*n)
		}
		newContest(b, shapes.Config("glm-5.3-flash", ""), "b200", 4, glm, sizeFlags{MaxModelLen: 8192}).judge(b, sweep,
			claim{"times the output at 100 tokens/s", 2.1, func(ours, baseline outcomes) float64 {
				return ours.frontier().ThroughputAt(100).Value / baseline.frontier().ThroughputAt(100).Value
			}},
			claim{"times the speed at the baseline's peak", 3.1, func(ours, baseline outcomes) float64 {
				peak := baseline.frontier().Peak().Value
				return ours.frontier().SpeedAt(peak).Value / baseline.frontier().SpeedAt(peak).Value
			}})
	})
	b.Run("qwen3.8-flash-next", func(b *testing.B) {
		agents := func(n int) plan.Workload {
			return plan.Scripted(n, 300, 2000, 0, func(rng *rand.Rand) []workload.Turn {
				turns := slices.Repeat([]workload.Turn{{Input: 624, Reply: 376}}, 20)
				for i := range turns {
					turns[i].Think = time.Duration(500+rng.IntN(4500)) * time.Millisecond
				}
				turns[0].Input = 85_000
				return turns
			})
		}
		newContest(b, shapes.Config("qwen3.8-flash-next", ""), "h100", 8, qwen, sizeFlags{MaxModelLen: 131072}).judge(b,
			loads{"1": agents(1), "12": agents(12), "16": agents(16)},
			above("1", "p90 interactivity", 209, slowSpeed), higher("12", "p90 interactivity", 5, slowSpeed), higher("16", "p90 interactivity", 5, slowSpeed),
			below("16", "p90 TTFT", 0.78, slowTTFT))
	})
	b.Run("qwen3.6-35b-a3b", func(b *testing.B) {
		all, claims := loads{}, []claim{}
		for _, n := range []int{8, 32, 128, 256} {
			steady, burst := fmt.Sprintf("%3d", n), fmt.Sprintf("%3d at once", n)
			all[steady], all[burst] = plan.Fixed(1024, 256, n, 3*n), plan.Fixed(1024, 256, n, n)
			claims = append(claims, higher(steady, "output", 1.5, output), lower(steady, "median TTFT", 5.75, medianTTFT), lower(burst, "median TTFT", 8.56, medianTTFT))
		}
		newContest(b, shapes.Config("qwen3.6-35b-a3b", ""), "rtx-pro-6000", 1, qwen, sizeFlags{MaxModelLen: 8192}).judge(b, all, claims...)
	})
	b.Run("qwen3.8-27b", func(b *testing.B) {
		for _, gpu := range []string{"h100", "b200"} {
			newContest(b, shapes.Config("qwen3.8-27b", ""), gpu, 1, qwen, sizeFlags{MaxModelLen: 8192}).judge(b,
				loads{gpu: plan.Fixed(1024, 256, 64, 320)}, below(gpu, "median TTFT", 0.299, medianTTFT))
		}
	})
	b.Run("glm-5.3-fp8", func(b *testing.B) {
		all, claims := loads{}, []claim{}
		// Input, output, concurrency, requests, and the tokens a second published for SGLang.
		for _, c := range [][5]int{{128, 64, 1, 32, 90}, {128, 64, 4, 64, 289}, {128, 64, 8, 128, 459}, {128, 64, 16, 256, 656}, {128, 64, 32, 512, 964},
			{4096, 128, 4, 64, 100}, {4096, 128, 8, 128, 115}, {16384, 256, 4, 32, 54}, {16384, 256, 8, 64, 58}} {
			name := fmt.Sprintf("%5d/%d × %2d", c[0], c[1], c[2])
			all[name], claims = plan.Fixed(c[0], c[1], c[2], c[3]), append(claims, above(name, "tokens/s", float64(c[4]), output))
		}
		newContest(b, shapes.Config("glm-5.3", ""), "h20", 8, 0,
			sizeFlags{GPUMemoryUtilization: new(1.), MaxModelLen: 17000, MaxNumBatchedTokens: 1024}).judge(b, all, claims...)
	})
}
