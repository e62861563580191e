package sim

import (
	"fmt"

	"lathe/internal/backend"
)

// A fit is a price that tools/fit_open_kernels.py fitted to some published timings, with its relative errors on them.
type fit struct {
	Price
	timings               int
	medianError, p90Error float64
}

// A node is some ranks of the GPU that has the given key in GPUs.
type node struct {
	gpu   string
	ranks int
}

// OpenKernels returns the kernels of vLLM and SGLang on a GPU that is one of some ranks. Where the two engines differ,
// the faster one counts.
func OpenKernels(h Hardware, ranks int) Kernels {
	k := Kernels{Quotes: map[backend.KernelKind]Quote{}, Sharpness: gpuSharpness, ActivationBytes: 2}
	for kind := range h100Prices {
		k.Quotes[kind] = openQuote(kind, h)
	}
	for kind, f := range openCollectiveFits[node{h.timedAs, ranks}] {
		k.Quotes[kind] = f.quote()
		if timed := GPUs[h.timedAs]; !h.AsFastAs(timed) {
			k.Quotes[kind] = Quote{f.Price, "as on " + timed.Name}
		}
	}
	return k
}

// openQuote prefers the times of the same card, then those of the most similar card, and then the H200's. Nobody has
// published times for the row kernels or the sampler, so those get Lathe's estimates.
func openQuote(kind backend.KernelKind, h Hardware) Quote {
	for _, key := range []string{h.timedAs, "h200"} {
		f, ok := openKernelFits[key][kind]
		if !ok {
			continue
		}
		timed := GPUs[key]
		if h.AsFastAs(timed) {
			return f.quote()
		}
		return Quote{scaleOpen(f.Price, kind, timed, h), "scaled from " + timed.Name}
	}
	return estimate(kind, h)
}

func (f fit) quote() Quote {
	return Quote{f.Price, fmt.Sprintf("fit, error %.0f%%", 100*f.medianError)}
}

// scaleOpen moves a price to another card. Slower tensor cores are easier to keep busy, so the rate of arithmetic is
// only capped at what a dense matmul would reach there. That errs in the baseline's favour.
func scaleOpen(p Price, kind backend.KernelKind, from, to Hardware) Price {
	const firstWithFP8 = 89 // a compute capability
	ceiling := openKernelFits[from.timedAs][backend.MatmulKernel].Teraflops * to.Teraflops / from.Teraflops
	usesFP8 := kind == backend.FP8MatmulKernel || kind == backend.FP8ExpertsKernel || kind == backend.IndexerKernel
	if usesFP8 && to.Capability >= firstWithFP8 {
		ceiling *= 2
	}
	p.Terabytes *= to.Bandwidth / from.Bandwidth
	p.Teraflops = min(p.Teraflops*max(1, to.Teraflops/from.Teraflops), ceiling)
	return p
}
