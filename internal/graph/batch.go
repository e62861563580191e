package graph

import "lathe/internal/sample"

// Batch is one step's work: prefill, decode and draft verification, as rows of one ragged batch.
//
// A running sequence lives in a slot on the device. The slot holds the sequence's tokens, its page tables and the
// number of its tokens that have been computed. A batch says only how to advance each slot, and the device appends the
// tokens that it samples. A step can therefore be planned before the previous step's tokens, or even their number, are
// known.
//
// A batch is plain data, without pointers or callbacks, so it can be encoded and sent. Back ends only read it, and put
// what they produce in a BatchResult.
type Batch struct {
	// Evictions copy device pages to host pages, and happen first. Copies are within the device, and happen next, in
	// order.
	Evictions, Copies []Copy
	// Saves copy device pages to host pages, and Loads copy host pages to device pages. Both may overlap the
	// computation, so no row may write a page that is being saved or use a page that is being loaded. They finish with
	// the batch.
	Saves, Loads []Copy
	// Seqs is empty in a batch that only copies pages.
	Seqs []Seq

	// Drafter is the index in Program.Drafters of the drafter that makes the step's device drafts.
	Drafter int
	// SeedMTP makes an MTP head end the step by drafting one token for each sequence that has outputs. That token is
	// the sequence's first device draft in its next step.
	SeedMTP bool
	// SeedDrafter is that head's index in Program.Drafters. A slot holds only one head's first draft and hidden state.
	SeedDrafter int
	// SkipVocab lists the bands of the vocabulary that the drafter neither scores nor drafts from.
	SkipVocab VocabMask
}

// Seeds reports whether the step seeds a drafter, given its index in Program.Drafters.
func (b *Batch) Seeds(drafter int) bool { return b.SeedMTP && b.SeedDrafter == drafter }

// Copy duplicates the contents of one page.
type Copy struct{ From, To int32 }

// Seq advances the sequence in one slot.
type Seq struct {
	Slot int
	// Open, if it has any tokens, is a new sequence that takes over the slot before the rows are computed.
	Open Open
	// Pages replace the slot's main page table from index PagesFrom on.
	PagesFrom int
	Pages     []int32
	// WindowPages replace the slot's sliding-window tables from block WindowFrom on. For each block in turn, they list
	// one page for each table. Blocks that no row's window reaches need never be set, and their pages may be reused.
	WindowFrom  int
	WindowPages []int32

	// Rows is how many of the slot's tokens to compute, starting with the first token that has not been computed.
	Rows int
	// Outputs is how many of those rows, counting from the last, give a Result. If the slot already holds the token
	// after such a row, the Result scores that token. Otherwise the row samples it.
	Outputs int

	// HostDrafts are draft tokens that follow the slot's last token, which must be the only one of Rows. Each draft
	// adds an output row. That row's Result is accepted only if the target model sampled every draft up to the row, and
	// no token up to the row is a stop token.
	//
	// All rows of a sequence with drafts are speculative. They leave its PerSequence state unchanged and log their
	// inputs instead, and the accepted rows are replayed into the state before anything else reads or copies it.
	HostDrafts []int32
	// DeviceDrafts is the most drafts that the batch's Drafter may add after HostDrafts. They are verified in the
	// same way. An MTP head can make them only if the sequence's previous step seeded it.
	//
	// A block drafter's drafts and the host drafts are together at most its DraftBlock.Drafts.
	DeviceDrafts int
	// Lookahead is how many tokens after the drafts the page tables cover, within the sequence's limit. A block drafter
	// needs them to compute its whole block when fewer drafts are wanted. Without them it computes a shorter block,
	// which drafts less well. A batch's blocks have at most Limits.Rows rows together.
	Lookahead int

	// Masks, if not empty, has an entry for each output row: the tokens that the row may sample, or nil for all.
	Masks []sample.Mask
	// Guided says that each row's mask depends on the tokens before it, as under a grammar. Masks then has no entries
	// for the rows of device drafts. The back end gets those masks from its backend.MaskSource, and without one it
	// makes no device drafts for this sequence.
	//
	// A guided sequence that decodes may have no Masks at all, so that it can be planned before its latest token is
	// known. The batch must then have a MaskSource, which gives every row's mask. If the source refuses the first, the
	// row is withheld: the sequence gets no result, and its slot and its PerSequence state stay as they were.
	Guided bool

	// Embeddings, if not empty, has an entry for each of Rows: a vector that replaces the token's embedding, or nil.
	// One more entry may follow, because an MTP head reads the token after each row. A vector is wider than the
	// token's embedding if the program has an AddImageFeatures.
	Embeddings [][]float32
}

// Opens reports whether a new sequence takes over the slot.
func (s *Seq) Opens() bool { return len(s.Open.Tokens) > 0 }

// SpecRows returns the most rows that drafts add to the sequence's Rows.
func (s *Seq) SpecRows() int { return len(s.HostDrafts) + s.DeviceDrafts }

// DefersMasks reports whether the masks of all the sequence's rows come from the backend.MaskSource.
func (s *Seq) DefersMasks() bool { return s.Guided && s.Outputs > 0 && len(s.Masks) == 0 }

// Speculative reports whether the sequence's rows take room in the logs. hasState says that the program has PerSequence
// state, which must not take a row that may yet be withheld.
func (s *Seq) Speculative(hasState bool) bool { return s.SpecRows() > 0 || hasState && s.DefersMasks() }

// OutputRows returns the most results that the sequence can get in the step.
func (s *Seq) OutputRows() int { return s.Outputs + s.SpecRows() }

// Open is a sequence as it enters a slot. The back end copies Tokens, but may go on reading the other slices for as
// long as the sequence has the slot.
type Open struct {
	Tokens []int32
	// Images lie within the prompt.
	Images ImageSpans
	// Computed is how many of Tokens are already in the KV cache.
	Computed int
	// State lists the pages that hold the sequence's PerSequence state after Computed tokens. Rows advance that state
	// in place. If Computed is zero, the pages' contents are ignored.
	State []int32
	// Prompt is how many of Tokens the request gave. The rest are the reply so far.
	Prompt int
	// Limit is the most tokens that the slot will hold.
	Limit    int
	Sampling sample.Params
	// Logprobs asks for each result's log-probability, with TopLogprobs alternatives.
	Logprobs    bool
	TopLogprobs int
	// LogprobTokens, if not empty, are the alternatives to each sampled token, in place of the likeliest tokens. There
	// are at most TopLogprobs of them.
	LogprobTokens []int32
	LogprobsMode  sample.LogprobsMode
}

// Alternatives returns the length of each result's Top.
func (o *Open) Alternatives() int {
	if !o.Logprobs {
		return 0
	}
	return o.TopLogprobs
}

// Room returns how many tokens to reserve memory for, given a sequence's length and its limit. Nearly every reply then
// decodes without allocating. A limit of a whole long context, which is the default for chat, costs nothing until it
// is used.
func Room(tokens, limit int) int { return min(limit, tokens+4096) }
