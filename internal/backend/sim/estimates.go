package sim

import "lathe/internal/backend"

// h200Estimates are the prices of Lathe's CUDA kernels on an H200. They come from reading the kernels, and none has
// been measured. docs/reference/planning.md repeats them.
var h200Estimates = map[backend.KernelKind]Price{
	// The columns are µs a launch, TB/s, TFLOPS, and µs a serial token. 4.08 TB/s is 85% of the H200's bandwidth.
	backend.MatmulKernel:          {2.5, 4.08, 520, 0}, // without cuBLASLt, which may not give our bits
	backend.FP8MatmulKernel:       {3, 3.5, 140, 0},
	backend.ExpertsKernel:         {4, 3.4, 140, 0},
	backend.FP8ExpertsKernel:      {4, 3.4, 140, 0},
	backend.AttentionKernel:       {10, 3.6, 300, 0},
	backend.WideAttentionKernel:   {10, 3.5, 220, 0},
	backend.SparseAttentionKernel: {10, 3.6, 130, 0},
	backend.IndexerKernel:         {15, 3.6, 250, 0},    // 300 TFLOPS, less for reading the keys again every 4 rows
	backend.DeltaRuleKernel:       {2.5, 4.08, 27, 0.2}, // 27 TFLOPS is 0.2 µs for a token of 48 heads
	backend.RowKernel:             {2.5, 4.08, 0, 0},
	backend.SamplerKernel:         {60, 1.7, 0, 0}, // 150 µs for 256 rows of 150,000 logits
}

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
	return Quote{price, "estimate"}
}
