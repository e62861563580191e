package sim

import "lathe/internal/backend"

// h200Estimates are the prices on an H200 of Lathe's CUDA kernels that run on every card, which use mma.sync. They come
// from reading the kernels, not from timings. docs/reference/planning.md repeats them, and compares them with an H100.
var h200Estimates = map[backend.KernelKind]Price{
	// The columns are µs a launch, TB/s, TFLOPS, and µs a serial token. 4.08 TB/s is 85% of the H200's bandwidth.
	backend.MatmulKernel:          {2.5, 4.08, 520, 0},
	backend.FP8MatmulKernel:       {3, 3.5, 340, 0},
	backend.ExpertsKernel:         {4, 3.4, 270, 0}, // an expert's last tile is partly empty
	backend.FP8ExpertsKernel:      {4, 3.4, 270, 0},
	backend.AttentionKernel:       {10, 3.6, 300, 0},
	backend.WideAttentionKernel:   {10, 3.5, 220, 0},
	backend.SparseAttentionKernel: {10, 3.6, 130, 0},
	backend.IndexerKernel:         {15, 3.6, 250, 0},    // 300 TFLOPS, less for reading the keys again every 4 rows
	backend.DeltaRuleKernel:       {2.5, 4.08, 27, 0.2}, // 27 TFLOPS is 0.2 µs for a token of 48 heads
	backend.RowKernel:             {2.5, 4.08, 0, 0},
	backend.SamplerKernel:         {60, 1.7, 0, 0}, // 150 µs for 256 rows of 150,000 logits
}

// wgmmaTeraflops are the estimated rates of the wgmma kernels on an H200. The L2 cache bounds the GEMMs and sparse
// attention, which load a byte from it for about every 100 flops. An expert's tile is taken to be 70% full.
var wgmmaTeraflops = map[backend.KernelKind]float64{
	backend.FP8MatmulKernel:       500,
	backend.ExpertsKernel:         380,
	backend.FP8ExpertsKernel:      350,
	backend.AttentionKernel:       500,
	backend.WideAttentionKernel:   520,
	backend.SparseAttentionKernel: 350,
}

// cuBLASShare is the estimated speed of a layer's dense matmuls through cuBLASLt, as a share of the open engines'. The
// rest goes to the SwiGLU, which reads the library's sums in FP32.
const cuBLASShare = 0.95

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
		GathersKeys:      true,
		RereadsState:     false,
	}
	for kind := range h200Estimates {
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

// estimate scales an H200's price to another card.
func estimate(kind backend.KernelKind, h Hardware) Quote {
	h200 := GPUs["h200"]
	price := h200Estimates[kind]
	price.Terabytes *= h.Bandwidth / h200.Bandwidth
	if kind == backend.DeltaRuleKernel { // it does not use the tensor cores
		price.Teraflops *= float64(h.SMs) / float64(h200.SMs)
	} else {
		price.Teraflops *= h.SyncTeraflops / h200.SyncTeraflops
	}
	price.Teraflops = max(price.Teraflops, fastTeraflops(kind, h))
	return Quote{price, "estimate"}
}

// fastTeraflops returns the rate of the kernels that a card may use in place of mma.sync's, or zero if it has none. It
// assumes that they give their twins' bits there.
func fastTeraflops(kind backend.KernelKind, h Hardware) float64 {
	const hopper, b200 = 90, 100 // compute capabilities
	switch {
	case kind == backend.MatmulKernel:
		return cuBLASShare * openQuote(kind, h).Teraflops
	case h.Capability == hopper:
		return wgmmaTeraflops[kind] * h.Teraflops / GPUs["h200"].Teraflops
	case h.Capability == b200 && kind != backend.SparseAttentionKernel:
		// Nothing is known of the generated kernels' speed. They are taken to match Hopper's, at a fifth of the peak.
		return wgmmaTeraflops[kind]
	}
	return 0
}
