package plan

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"testing"

	"lathe/internal/backend"
	"lathe/internal/backend/sim"
)

// printLargestGains gives Lathe's best layout one of the baseline's kernels at a time, and prints the two that raise
// its throughput most.
func (c comparison) printLargestGains(b testing.TB, name string, w Workload) {
	var best deployment
	var before float64
	for _, d := range c.layouts {
		if throughput := bestRun(b, w, d).Throughput(); throughput > before {
			best, before = d, throughput
		}
	}
	open := c.baseline.Model.Kernels
	changes := map[string]func(*sim.Kernels){
		"BF16 between kernels and ranks": func(k *sim.Kernels) { k.ActivationBytes = open.ActivationBytes },
	}
	for _, kind := range backend.KernelKinds {
		if best.Model.Uses(kind) && best.Model.Kernels.Quotes[kind] != open.Quotes[kind] {
			changes[string(kind)] = func(k *sim.Kernels) {
				k.Quotes[kind] = open.Quotes[kind]
				if kind == backend.SparseAttentionKernel {
					k.SparseGatherRate = open.SparseGatherRate
				}
			}
		}
	}
	gains := map[string]float64{}
	for change, apply := range changes {
		changed := best
		changed.Model.Kernels.Quotes = maps.Clone(best.Model.Kernels.Quotes)
		apply(&changed.Model.Kernels)
		gains[change] = 100 * (bestRun(b, w, changed).Throughput()/before - 1)
	}
	ranked := slices.SortedFunc(maps.Keys(gains), func(a, b string) int { return cmp.Compare(gains[b], gains[a]) })
	fmt.Fprintf(b.Output(), "%s: the largest gains are %s, %.0f%%, and %s, %.0f%%\n",
		name, ranked[0], gains[ranked[0]], ranked[1], gains[ranked[1]])
}
