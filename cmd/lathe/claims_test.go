package main

import (
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"testing"

	"lathe/internal/bench/compare"
	"lathe/internal/bench/result"
	"lathe/internal/plan"
	"lathe/internal/sched"
)

// A contest is Lathe and the baseline on one simulated node. The baseline copies a latent cache to every rank,
// and always drafts three tokens. Lathe takes whichever layout gives more output, as lathe plan would advise.
type contest struct {
	layouts  []deployment
	baseline deployment
}

// newContest takes the chance that a guess stands, or zero for no drafts.
func newContest(b *testing.B, config []byte, gpu string, gpus int, acceptance float64, flags sizeFlags) (c contest) {
	if flags.TensorParallelSize = count(gpus); acceptance > 0 {
		flags.SpeculativeConfig.method = "mtp"
	}
	command, log := planCommand{GPU: gpu, GPUs: gpus, DraftAcceptance: acceptance, sizeFlags: flags}, slog.New(slog.DiscardHandler)
	var err error
	c.layouts, err = command.deployments(config, log)
	must(b, err)
	flags.DecodeContextParallelSize, flags.SpeculativeConfig.depth, flags.Without = 1, 3, sched.Baseline
	c.baseline, err = command.deploy(config, flags, log)
	must(b, err)
	return c
}

// outcomes are one server's, by the name of the workload.
type outcomes map[string]plan.Figures

func (o outcomes) frontier() compare.Frontier {
	var points []compare.Point
	for _, f := range o {
		points = append(points, compare.Point{Speed: medianSpeed(f), Throughput: f.Throughput()})
	}
	return compare.NewFrontier(points)
}

func medianSpeed(f plan.Figures) float64 { return 1 / result.Percentile(f.TPOT, 50) }
func slowSpeed(f plan.Figures) float64   { return 1 / result.Percentile(f.TPOT, 90) }
func admitted(f plan.Figures) float64    { return float64(f.Admitted) }
func medianTTFT(f plan.Figures) float64  { return result.Percentile(f.TTFT, 50) }
func slowTTFT(f plan.Figures) float64    { return result.Percentile(f.TTFT, 90) }

// simulate makes every kernel so many times faster, and leaves the links alone.
func simulate(b *testing.B, layouts []deployment, faster float64, loads map[string]plan.Workload) outcomes {
	best := outcomes{}
	for _, d := range layouts {
		must(b, d.err)
		h := &d.Model.Hardware
		h.Bandwidth, h.Flops, h.LayerSeconds = faster*h.Bandwidth, faster*h.Flops, h.LayerSeconds/faster
		for name, w := range loads {
			f, err := d.Run(b.Context(), w)
			must(b, err)
			if other, tried := best[name]; !tried || f.Throughput() > other.Throughput() {
				best[name] = f
			}
		}
	}
	return best
}

// A claim is met by a figure of at least so much.
type claim struct {
	name   string
	least  float64
	figure func(ours, baseline outcomes) float64
}

type reading func(plan.Figures) float64

func higher(load, name string, least float64, of reading) claim {
	return claim{load + ", times the " + name, least, func(ours, baseline outcomes) float64 { return of(ours[load]) / of(baseline[load]) }}
}

func lower(load, name string, least float64, of reading) claim {
	return claim{load + ", times lower " + name, least, func(ours, baseline outcomes) float64 { return of(baseline[load]) / of(ours[load]) }}
}

func above(load, name string, least float64, of reading) claim {
	return claim{load + ", " + name, least, func(ours, _ outcomes) float64 { return of(ours[load]) }}
}

func below(load, name string, most float64, of reading) claim {
	return claim{fmt.Sprintf("%s, times lower %s than %v", load, name, most), 1, func(ours, _ outcomes) float64 { return most / of(ours[load]) }}
}

// judge prints both servers' figures, and then each claim with the kernels that it would take.
func (c contest) judge(b *testing.B, loads map[string]plan.Workload, claims ...claim) {
	baseline, ours := simulate(b, []deployment{c.baseline}, 1, loads), map[float64]outcomes{1: simulate(b, c.layouts, 1, loads)}
	for _, name := range slices.Sorted(maps.Keys(loads)) {
		both := func(of reading) string { return fmt.Sprintf("%.4g, %.4g", of(ours[1][name]), of(baseline[name])) }
		fmt.Fprintf(b.Output(), "%s: tokens/s %s; speed %s; TTFT %s; finished %d, %d\n", name,
			both(plan.Figures.Throughput), both(medianSpeed), both(medianTTFT), ours[1][name].Finished, baseline[name].Finished)
	}
	for _, k := range claims {
		verdict := "not met with kernels 8 times as fast"
		for _, faster := range []float64{1, 1.1, 1.25, 1.5, 2, 3, 4, 6, 8} {
			if ours[faster] == nil {
				ours[faster] = simulate(b, c.layouts, faster, loads)
			}
			if k.figure(ours[faster], baseline) >= k.least {
				verdict = fmt.Sprintf("met with kernels %v times as fast", faster)
				break
			}
		}
		fmt.Fprintf(b.Output(), "%s: %.3g against %v, %s\n", k.name, k.figure(ours[1], baseline), k.least, verdict)
	}
}
