package kernel

import (
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/graph"
	"lathe/internal/sample"
)

// The types in this file are shared with the kernels: their C declarations are generated from them.

// Pointer is the address of values of a type, as a kernel sees it.
type Pointer[T any] driver.Address

// Step describes the running pass to the kernels. It lies at a fixed address, so that CUDA graphs can be replayed.
type Step struct {
	// Rows, Outputs and Seqs count the entries of Row, Output and Seq.
	Rows, Outputs, Seqs int32
	Row                 Pointer[Row]
	Output              Pointer[Output]
	Seq                 Pointer[Seq]

	// Unfinished says that the slots must not advance yet, because a drafter's Extend or a commit of the logs follows
	// the target pass. Seeds counts the MTP head's output rows, which accept_tokens.cu lists in Seed. SkipVocab is the
	// batch's.
	Unfinished, Seeds int32
	Seed              Pointer[Output]
	SkipVocab         uint64
	// LogBase is where this step's half of each delta rule's log starts. The other half has the previous step's rows.
	LogBase int32
	// Accepted is in pinned memory, and receives each sequence's Slot.Accepted.
	Accepted Pointer[int32]

	// For each output row: its token on the device, and its result in pinned memory.
	Sampled Pointer[int32]
	Results Pointer[sample.Scored]

	// For each slot: its state, and room for SlotTokens tokens and SlotPages pages.
	Slot                  Pointer[Slot]
	Tokens, Pages         Pointer[int32]
	SlotTokens, SlotPages int32
	Cells                 Cells

	// Experts is in pinned memory, and receives the routed experts of each row of the target pass. It may be null.
	Experts Pointer[uint16]
}

// Cells says where recurrent state lies. Pool is laid out as [plane][page], and each page has PlaneFloats in each
// plane.
type Cells struct {
	Pool Pointer[float32]
	// Pages lists SlotPages pages for each slot.
	Pages                             Pointer[int32]
	SlotPages, PoolPages, PlaneFloats int32
	// A cell has Floats numbers. A page has PerPage cells, with PerPlane in each plane.
	Floats, PerPlane, PerPage int32
}

// Slot is a running sequence.
type Slot struct {
	// Of its Length tokens, Computed are in the KV cache and Prompt came with the request.
	Computed, Length, Prompt int32
	// Logprobs is zero, or a sample.LogprobsMode with WantsLogprobs added.
	Logprobs, TopLogprobs int32
	// Accepted counts the accepted rows of the last target pass. Margins has the gap between the two best logits for
	// each draft past Length.
	Accepted int32
	Margins  [graph.MaxDrafts]float32

	// The remaining fields come from sample.Params. Biases and StopTokens count the lists that each Output points to.
	Biases, StopTokens, MinTokens, TopK int32
	Repetition, Frequency, Presence     float32
	Scale, Floor, TopP                  float32 // Scale is zero for a greedy choice
	Choice                              uint32
	Seed                                uint64
}

// WantsLogprobs keeps Slot.Logprobs from being zero in the default mode.
const WantsLogprobs = 1 << 8

// Row is one token of the step.
type Row struct {
	// Offset counts from the slot's first token that is not yet computed. After counts the sequence's later rows in
	// this pass.
	Slot, Offset, After int32
	// Draft is the row's token if that is a draft from the host. It is negative if the slot has the token.
	Draft int32
	// Log is a speculative row's place in the logs, and otherwise negative. Logged counts the rows ahead of it that
	// earlier passes computed, which exist only in the logs.
	Log, Logged int32
	// Lag is as in graph.Drafter.Lag.
	Lag int32
	// Image lists the Images images of the sequence that can affect the row's RoPE position.
	Images int32
	Image  Pointer[graph.ImageSpan]
	// Embedding[0], unless it is null, replaces the embedding of the row's token. Embedding[1] does so for the next
	// token.
	Embedding [2]Pointer[float32]
}

// Output is a row that gives a result. Its pointers are to pinned memory, or nil.
type Output struct {
	Row, LogprobTokenCount    int32
	Mask                      Pointer[uint32]
	Bias                      Pointer[sample.Bias]
	StopTokens, LogprobTokens Pointer[int32]
	// Top receives the row's Slot.TopLogprobs alternatives.
	Top Pointer[sample.Scored]
}

// Seq is one sequence's rows in a pass. The first Silent rows give no output, and each of the others gives one.
type Seq struct {
	Slot, FirstRow, Rows, Silent, FirstOutput, Outputs int32
	// Log is where its rows start in the logs, or negative. Logged counts the rows that earlier passes put there.
	Log, Logged int32
	// Pending is where the delta rule's logs have the accepted rows of its previous step, or negative if the state
	// already includes them.
	Pending int32
	// Seed is its place in Step.Seed, or negative.
	Seed int32
	// Its last rows are HostDrafts and then DeviceDrafts. Drafted is in pinned memory, and receives the latter's
	// tokens.
	HostDrafts, DeviceDrafts int32
	Drafted                  Pointer[graph.DraftToken]
}

// Attention's spans have graph.SpanTokens tokens up to LongSpansFrom, and LongSpanTokens from there on, so that a long
// context leaves fewer partials. A layer with a sliding window has only short spans. In a sharded cache the short spans
// have ShardSpanTokens, so that an eighth of a sparse selection of 2,048 tokens nearly always fits one span. Changing
// these changes the bits.
const (
	LongSpansFrom   = 32 * graph.SpanTokens
	LongSpanTokens  = 4 * graph.SpanTokens
	ShardSpanTokens = 2 * graph.SpanTokens
)

// AttentionWork lists a pass's work for the attention layers of one shape. Like Step, it lies at a fixed address.
type AttentionWork struct {
	// Tiles and Merges count the entries of Tile and Merge. There is a list of tiles for decode, and one for prefill.
	Tiles  [2]int32
	Merges int32
	// Shard says which tokens this rank holds, if the KV cache is split by token.
	Shard int32
	Tile  [2]Pointer[Tile]
	// Row has every row of the pass, and Merge has those that are split.
	Row, Merge Pointer[QueryRow]
	// Counters has one counter for each list's jobs, and then those of the merges within sparse attention.
	Counters Pointer[uint32]
}

// Tile is a block's share of attention. It is run once for each KV head.
type Tile struct {
	// The tile's rows are listed in AttentionWork.Row from FirstRow on. They may belong to several sequences, if those
	// share the tile's pages with Slot. They have Queries queries for each KV head, and the tile starts at query First.
	Slot, FirstRow, Queries, First int32
	// The tile attends to the spans from Span up to EndSpan. They are counted from the span of its first key.
	Span, EndSpan int32
	// Part is the number of the partial that each row gets. If it is negative, the tile writes the output.
	Part int32
}

// QueryRow is a row of a Tile. If its context is split, it has room for Parts partials from Partial on. The first
// covers Lead spans, and each of the others covers one.
type QueryRow struct{ Row, Partial, Parts, Lead int32 }

// Frequency is the RoPE frequency of one pair of a head's columns.
type Frequency struct {
	Radians float64
	Axis    int32
}

// Operand is a matrix.
type Operand struct {
	Data          Pointer[float32]
	Width, Stride int32
}

// ConvState is a convolution's state and its log. The state keeps Past rows, and starts at cell First.
type ConvState struct {
	Log         Operand
	First, Past int32
}

// GroupedGEMM is one of the GEMMs in a launch of moe_grouped_gemm.cu. In each array, entry 0 is for the gate's
// matrices, or the only ones, and entry 1 is for up's.
type GroupedGEMM struct {
	Weights [2]Pointer[uint32]
	// Scales has Down rows of Across words for each matrix, and then any global scales. See weight_formats.go.
	Scales [2]Pointer[uint32]
	// Maps describe the weights to TMA. They are null unless moe_grouped_gemm_sm90.cu could run the GEMM.
	Maps   [2]Pointer[driver.TensorMap]
	Bias   Pointer[float32]
	X, Out Operand
	// Sorted has null pointers if the GEMM has no router.
	Sorted Sorted
	// SkipVocab, unless it is null, has one bit for every Band outputs. A set bit skips those outputs.
	SkipVocab Pointer[uint64]
	Band      int32
	// A weight's rows are padded to Stride inputs, and are Pitch elements apart. OutFormat is the type of Out. The
	// other fields are as in graph.GroupedLinear, graph.Weight and graph.SwiGLU.
	Matrices, Outputs, Inputs, Stride, Pitch, Assignments, InputStride int32
	BlockOutputs, BlockInputs, Down, Across, OutFormat                 int32
	Limit                                                              float32
}

// These values of the macros SCALE_BLOCK and ZERO_POINT say that a weight row has a single scale, and that each block
// has a zero point of its own.
const (
	WholeRow = -1
	PerBlock = -1
)

// ExpertSum is the graph.WeightedSum that ends an MoE layer, when a GEMM's launch computes it. Addend may be null.
type ExpertSum struct {
	Experts, Routing, Addend, Out Operand
	// Arrivals has a counter for each block of columns.
	Arrivals Pointer[uint32]
}

// Sorted lists a step's MoE assignments by expert. Assignment i of row r has the number r*GroupedGEMM.Assignments + i.
type Sorted struct {
	Count       Pointer[int32] // of Tiles
	Tiles       Pointer[ExpertTile]
	Assignments Pointer[int32]
}

// ExpertTile is Count entries of Sorted.Assignments, from First on, which all go to one expert's Matrix.
type ExpertTile struct{ Matrix, First, Count int32 }

// GEMMGroups is the arrays that cuBLASLt's grouped GEMM reads. Each has one entry for each group.
type GEMMGroups struct {
	Rows, Outputs, Inputs            Pointer[int32]
	WeightStride, XStride, SumStride Pointer[int32]
	Weights, X, Sums                 Pointer[uint64] // addresses
}

// The custom all-reduce takes up to PeerRows rows of up to PeerWidth columns.
const (
	PeerRows  = 32
	PeerWidth = 8192
)

// Peers is one rank's view of the custom all-reduce.
type Peers struct {
	// For each rank: the messages to it, [buffer][row][sender][PeerWidth], and their flags, [row][sender].
	Mailbox [8]Pointer[float32]
	Flags   [8]Pointer[uint32]
	// Rounds counts the all-reduces of each row. Aborted is in pinned memory, and the host sets it to end all waits.
	Rounds, Aborted Pointer[uint32]
	Rank            int32
}

// PatchWords is the maximum size of a Patch.
const PatchWords = 256

// Patch copies 32-bit words from pinned memory to the device.
type Patch struct {
	To, From Pointer[uint32]
	Words    int32
}

// Transfer copies a page. Each stride is the distance between its planes, in units of 16 bytes.
type Transfer struct {
	To, From             Pointer[uint32]
	ToStride, FromStride uint64
}

// Rows is a kernel's argument for a matrix. Stride counts numbers, not bytes.
type Rows struct {
	Data   driver.Address
	Stride int64
}
