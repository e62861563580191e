// Package backend defines what the engine needs from a device. A back end compiles a graph.Program into an Executor,
// which takes batches and returns their results.
//
// Executor is the whole contract. The interfaces in optional.go offer what only some devices can do, and the engine
// gives the same tokens with or without them.
package backend

import (
	"cmp"

	"lathe/internal/arith"
	"lathe/internal/graph"
	"lathe/internal/sample"
)

// Executor replays a compiled program. Only one goroutine uses it.
type Executor interface {
	// Depth returns how many batches the engine should keep submitted. That is one where planning and computing share
	// processors, and two where the host can plan while the device computes. Any number gives the same results,
	// but a batch that needs its MaskSource may be followed by another only once all earlier ones have been waited for.
	Depth() int
	// StatePages returns how many pages a sequence's PerSequence state takes.
	StatePages() int
	// Submit queues a batch. Batches take effect in order. The executor only reads the batch, and the caller must not
	// change it until Wait has returned for it. masks may be nil.
	Submit(b *graph.Batch, masks MaskSource)
	// Wait returns once the oldest queued batch is done, and overwrites result with what that batch produced. After an
	// error, only Close is valid.
	Wait(result *graph.BatchResult) error
	// HostPage returns the memory of host page n, in the back end's own layout, as one piece for each rank. Any
	// goroutine may use that memory while no queued batch names the page.
	HostPage(n int32) [][]byte
	// Close frees the device's memory and threads.
	Close()
}

// A MaskSource gives the masks that cannot be in a batch, because they depend on the device's drafts or on a step that
// is still in flight. Unless a sequence defers its masks, a batch gives the same tokens without a source, but its
// guided sequences then get no device drafts.
//
// The back end calls the source during a Submit or a Wait, one call at a time, and only after Wait has returned for
// every earlier batch. It asks for a sequence's masks in the order of the rows, and stops at the first refusal.
type MaskSource interface {
	// Mask returns the tokens that may follow the batch's sequence seq and some drafts after it, or nil for all tokens.
	// It reports false if the drafts are not allowed, or if the mask would take long to find. The back end then drops
	// the last of the drafts and all later ones. If there are no drafts, it withholds the sequence's row.
	Mask(seq int, drafts []int32) (mask sample.Mask, ok bool)
}

// An Encoder runs a compiled vision tower, on one image at a time. Only one goroutine uses it.
type Encoder interface {
	// Encode returns when the slice has been computed. After an error, only Close is valid.
	Encode(s *graph.Slice) error
	// Close frees the device's memory and threads.
	Close()
}

// Limits size everything that a back end allocates when it compiles a program.
type Limits struct {
	// Rows is the most rows in a batch, drafts included, and Outputs is the most output rows.
	Rows, Outputs int
	// SpecRows is the most speculative rows in a batch, which are all the rows of the sequences that are
	// Speculative. It is at most Outputs.
	SpecRows int
	// Slots is the most sequences that run at once.
	Slots int
	// Pages is the size of the KV cache on the device.
	Pages int
	// HostPages is the size of the host tier. A host page takes memory only from its first use.
	HostPages int
	// Context is the most tokens in a sequence. Zero means as many as Pages hold without a sliding window.
	Context int
	// Embedding is the width of the vectors in Seq.Embeddings, or zero if no batch will have any.
	Embedding int
	// Cache is the dtype of the KV cache: BF16, F32 or FP8.
	Cache arith.DType
}

// Longest returns the most tokens in a sequence.
func (l Limits) Longest() int { return cmp.Or(l.Context, l.Pages*graph.PageTokens) }

// RoundsInputs reports whether a matmul rounds its activations to BF16, given the dtype of the weights or the KV cache
// that it multiplies them by. An F32 cache means --dtype float32, which rounds nothing.
func (l Limits) RoundsInputs(by arith.DType) bool {
	return l.Cache != arith.F32 && (by == arith.BF16 || by == arith.FP8)
}

// RoundsInputsOf is RoundsInputs for a weight. Every released format's codes are exact in BF16.
func (l Limits) RoundsInputsOf(w *graph.Weight) bool {
	if w.Scheme.Quantized() && !w.Scheme.Int8Inputs {
		return l.RoundsInputs(arith.BF16)
	}
	return l.RoundsInputs(w.DType)
}

// TowerLimits returns the limits of a vision tower, given the most rows in a slice and the most patches in an image. A
// tower's KV cache is never FP8.
func TowerLimits(rows, patches int, cache arith.DType) Limits {
	if cache == arith.FP8 {
		cache = arith.BF16
	}
	pages := (patches + graph.PageTokens - 1) / graph.PageTokens
	return Limits{
		Rows:    min(rows, patches),
		Outputs: 1,
		Slots:   1,
		Pages:   pages,
		Context: pages * graph.PageTokens,
		Cache:   cache,
	}
}

// Footprint is the memory that a compiled program takes.
type Footprint struct {
	// Weights and Working are bytes on the device. Host is the bytes of the weights that a GPU leaves on the host.
	Weights, Working, Host int
	// Page is the bytes of one page, and StatePages is how many pages a sequence's PerSequence state takes.
	Page, StatePages int
}
