package sim

import "lathe/internal/backend"

// h100Prices are Lathe's CUDA kernels on an H100, fitted to the report in plan/testdata/h100-check.json as any
// calibration is. docs/reference/planning.md repeats them.
var h100Prices = map[backend.KernelKind]Price{
	// The columns are µs a launch, TB/s, TFLOPS, and µs a serial token.
	backend.MatmulKernel:          {4.37, 3.23, 752, 0},
	backend.FP8MatmulKernel:       {1.37, 1.86, 508, 0},
	backend.ExpertsKernel:         {3.93, 3.35, 402, 0},
	backend.FP8ExpertsKernel:      {10.4, 3.2, 490, 0},
	backend.AttentionKernel:       {10.1, 2.86, 370, 0},
	backend.WideAttentionKernel:   {11, 2.44, 348, 0},
	backend.SparseAttentionKernel: {26.5, 0.774, 411, 0},
	backend.IndexerKernel:         {1.76, 3.35, 76.4, 0},
	backend.DeltaRuleKernel:       {1.3, 2.25, 15.5, 0.349},
	backend.RowKernel:             {2.47, 2.53, 0, 0},
	backend.SamplerKernel:         {19.9, 1.58, 0, 0},
}

// twinTeraflops are the rates that the mma.sync twins of the fast kernels would have on an H100. They come from reading
// the kernels, not from timings. Cards without a fast kernel run the twins.
var twinTeraflops = map[backend.KernelKind]float64{
	backend.FP8MatmulKernel:       340,
	backend.ExpertsKernel:         270, // an expert's last tile is partly empty
	backend.FP8ExpertsKernel:      270,
	backend.AttentionKernel:       300,
	backend.WideAttentionKernel:   220,
	backend.SparseAttentionKernel: 130,
}

// h100SparseGatherRate is the most that sparse attention has gathered on an H100, mostly from the L2 cache. It bounds a
// rank with few heads, which has not been timed.
const h100SparseGatherRate = 3.9e12

// ncclMicroseconds is the estimated latency of one NCCL call.
const ncclMicroseconds = 18

// EstimatedKernels returns Lathe's kernels on a GPU that is one of some ranks.
func EstimatedKernels(h Hardware, ranks int) Kernels {
	k := Kernels{
		Quotes:           map[backend.KernelKind]Quote{},
		Sharpness:        gpuSharpness,
		ActivationBytes:  4,
		OrderedAllReduce: true,
		SharesPrefixes:   true,
		SparseGatherRate: h100SparseGatherRate * h.Bandwidth / GPUs["h100"].Bandwidth,
		GathersKeys:      true,
		RereadsState:     false,
	}
	for kind := range h100Prices {
		k.Quotes[kind] = estimate(kind, h)
	}
	if ranks > 1 {
		// Lathe's collectives are NCCL's exchanges, whose rate on such a node is published.
		nccl := openCollectiveFits[node{h.timedAs, ranks}][backend.ExchangeKernel]
		quote := Quote{Price{LaunchMicroseconds: ncclMicroseconds, Terabytes: nccl.Terabytes}, "estimate"}
		k.Quotes[backend.AllReduceKernel] = quote
		k.Quotes[backend.ExchangeKernel] = quote
	}
	return k
}

// estimate scales an H100's price to another card.
func estimate(kind backend.KernelKind, h Hardware) Quote {
	h100 := GPUs["h100"]
	price := h100Prices[kind]
	if h.AsFastAs(h100) {
		return Quote{price, "timed on an H100"}
	}
	price.Terabytes *= h.Bandwidth / h100.Bandwidth
	price.Teraflops = estimateTeraflops(kind, h)
	return Quote{price, "estimate"}
}

// estimateTeraflops assumes that a card's fast kernels give their twins' bits, and so are used.
func estimateTeraflops(kind backend.KernelKind, h Hardware) float64 {
	const hopper, b200 = 90, 100 // compute capabilities
	h100 := GPUs["h100"]
	timed := h100Prices[kind].Teraflops
	syncRatio := h.SyncTeraflops / h100.SyncTeraflops
	twin, hasFastKernel := twinTeraflops[kind]
	switch {
	case kind == backend.DeltaRuleKernel: // it does not use the tensor cores
		return timed * float64(h.SMs) / float64(h100.SMs)
	case kind == backend.MatmulKernel: // large ones run in cuBLASLt, as the open engines' do
		return timed * openQuote(kind, h).Teraflops / openQuote(kind, h100).Teraflops
	case !hasFastKernel:
		return timed * syncRatio
	case h.Capability == hopper:
		return timed * h.Teraflops / h100.Teraflops
	case h.Capability == b200 && kind != backend.SparseAttentionKernel:
		// Nothing is known of the generated kernels' speed. They are taken to match Hopper's, at a fifth of the peak.
		return timed
	}
	return twin * syncRatio
}
