package backend

import "lathe/internal/graph"

// KernelKind is a class of GPU kernels that run at about the same rates. lathe check labels each timing with its kind,
// and lathe plan has a price for each kind. The values are stored in reports, so they must not change.
type KernelKind string

// The kinds of kernel. The FP8 kinds cover every quantized format, because the same kernels multiply them all.
const (
	MatmulKernel     KernelKind = "matmul"
	FP8MatmulKernel  KernelKind = "fp8-matmul"
	ExpertsKernel    KernelKind = "experts"
	FP8ExpertsKernel KernelKind = "fp8-experts"
	// AttentionKernel is dense attention with heads of at most 128, and WideAttentionKernel has wider heads.
	AttentionKernel       KernelKind = "attention"
	WideAttentionKernel   KernelKind = "wide-attention"
	SparseAttentionKernel KernelKind = "sparse-attention"
	// IndexerKernel scores the keys for sparse attention, and selects the top k.
	IndexerKernel   KernelKind = "indexer"
	DeltaRuleKernel KernelKind = "delta-rule"
	// RowKernel is all the small work between the other kinds, such as norms, RoPE, residual adds and MoE routing.
	RowKernel       KernelKind = "rows"
	SamplerKernel   KernelKind = "sampler"
	AllReduceKernel KernelKind = "all-reduce"
	// ExchangeKernel is an all-gather or an all-to-all.
	ExchangeKernel KernelKind = "exchange"
)

// KernelKinds lists every kind.
var KernelKinds = []KernelKind{MatmulKernel, FP8MatmulKernel, ExpertsKernel, FP8ExpertsKernel, AttentionKernel,
	WideAttentionKernel, SparseAttentionKernel, IndexerKernel, DeltaRuleKernel, RowKernel, SamplerKernel,
	AllReduceKernel, ExchangeKernel}

// KernelKindOf returns the kind of the kernel that runs an operation.
func KernelKindOf(op graph.Op) KernelKind {
	switch op := op.(type) {
	case *graph.Linear:
		return MatmulKind(op.Matrix.Scheme.Quantized(), false)
	case *graph.GroupedLinear:
		return MatmulKind(op.Matrix.Scheme.Quantized(), op.Router != nil)
	case *graph.Attention:
		return AttentionKind(op.HeadDim, op.Sparse)
	case *graph.SparseIndexer, *graph.GlobalTopK:
		return IndexerKernel
	case *graph.GatedDeltaRule:
		return DeltaRuleKernel
	case *graph.Sample, *graph.DraftSample, *graph.BlockSample:
		return SamplerKernel
	case *graph.AllReduce:
		return AllReduceKernel
	case *graph.AllGather, *graph.AllToAll:
		return ExchangeKernel
	}
	return RowKernel
}

// MatmulKind returns the kind of a matmul. routed says that it multiplies by the experts of an MoE layer.
func MatmulKind(quantized, routed bool) KernelKind {
	switch {
	case routed && quantized:
		return FP8ExpertsKernel
	case routed:
		return ExpertsKernel
	case quantized:
		return FP8MatmulKernel
	}
	return MatmulKernel
}

// AttentionKind returns the kind of an attention layer.
func AttentionKind(headDim int, sparse bool) KernelKind {
	switch {
	case sparse:
		return SparseAttentionKernel
	case headDim > 128:
		return WideAttentionKernel
	}
	return AttentionKernel
}
