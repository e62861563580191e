package sched

import (
	"lathe/internal/graph"
	"lathe/internal/kvcache"
	"lathe/internal/sample"
	"lathe/internal/spec"
)

// Seq is a prompt and the reply that is being generated for it. The caller sets the first group of fields before Add,
// and afterwards only reads the sequence.
//
// A step visits every running sequence, and most of that time goes to CPU cache misses. So the fields that a step
// needs lie together, from the end of Sampling to the middle of residency.
type Seq struct {
	// These are as in graph.Open.
	Logprobs      bool
	TopLogprobs   int
	LogprobTokens []int32
	LogprobsMode  sample.LogprobsMode
	// ScorePrompt asks for a result for every prompt token after the one at index ScoreStart. The prefix cache can
	// supply only the tokens before that index.
	ScorePrompt bool
	ScoreStart  int
	// Salt is the request's cache_salt. Only sequences with the same salt share pages.
	Salt string
	// Priority orders the queue, lowest first.
	Priority int
	// CacheKey, if set, is the same for all turns of a conversation.
	CacheKey string
	// StablePrefixLen, if not zero, is how many of the prompt's tokens the next turn's prompt will still start with,
	// after the chat template has rewritten the history.
	StablePrefixLen int
	// ImageSpans says where the images lie in the prompt. Images has an entry for each span.
	ImageSpans graph.ImageSpans
	Images     []Image
	Sampling   sample.Params
	// Mask, if not nil, lists the tokens that the reply may use. If there is a Guide, the scheduler sets Mask from it.
	Mask  sample.Mask
	Guide Guide
	// Tokens is the prompt. The scheduler appends the reply.
	Tokens []int32
	MaxNew int
	// Speculation is the sequence's state for speculative decoding.
	Speculation *spec.Sequence

	PromptLen int
	// CachedTokens is how many prompt tokens came from the prefix cache when the sequence first opened.
	CachedTokens int
	End          End

	cacheTokens []int32 // see tokensForCache
	started     bool    // it has opened at least once
	// reported is the index of the next token that needs a result. It survives preemption.
	reported int
	residency

	order order
	flow  *workflow // nil without prefix caching
	// pin holds the sequence's cached prefix until it opens, and its resumePoints or its prompt's windows afterwards.
	pin      pin
	queuePos queuePos
	// chain names the sequence's window pages in the prefix cache.
	chain kvcache.Chain
	// resumePoints are the snapshots from which the conversation's next turn may resume.
	resumePoints []kvcache.Snapshot
	// retained names the pages that the host tier keeps for the sequence until it opens.
	retained []kvcache.Key
}

// A residency is the state of a sequence from its admission until it leaves its slot.
type residency struct {
	epoch            int // how many times the sequence has left a slot
	admitted, opened bool
	slot             int
	open             *graph.Open // set from opening until the sequence's first batch takes it
	// computed counts the tokens whose KV is in the lease. planned is what computed will be once the steps in flight
	// have run, if all their drafts are accepted.
	computed, planned int
	lastStep          int // the number of the latest step that involves the sequence
	stepsInFlight     int
	// seed is the first draft that an MTP head makes in the sequence's latest step, and seedBefore is that of the
	// step before.
	seed, seedBefore spec.Seed
	// maskLate says that the Guide has reported the mask for the next token as not ready. It may be ready by now.
	// A step in flight may have withheld the sequence's row.
	maskLate bool
	// snapshotPoints lists, in order, where the recurrent state is still to be saved.
	snapshotPoints []snapshotPoint
	lease          kvcache.Lease       // the main page table
	window         kvcache.WindowLease // the page tables of sliding-window layers
	state          kvcache.Lease       // the pages of the recurrent state

	admittedAt float64
	// backfilled says that the sequence was admitted past the front of the queue.
	backfilled bool
	// promotedUntil is when the sequence's promotion ends. It is set when a promoted sequence starts to decode.
	promotedUntil float64
	// restoredPages counts the pages that the sequence has restored from the tiers.
	restoredPages int
	// restoredTokens counts the tokens of its context among them, and diskTokens those that came from the disk.
	restoredTokens, diskTokens int

	// leader, if set, is a sequence that is computing this one's first common tokens. This sequence opens once the
	// leader has computed awaited tokens.
	leader          seqRef
	common, awaited int
	restoring       restoration
}

// A seqRef refers to a sequence during one residency.
type seqRef struct {
	seq   *Seq
	epoch int
}

func (q *Seq) ref() seqRef { return seqRef{q, q.epoch} }

// valid reports whether the sequence is still in the slot that it had when the reference was made.
func (r seqRef) valid() bool { return r.seq != nil && r.seq.epoch == r.epoch }

// End says whether a sequence has ended, and why.
type End uint8

// The values of End.
const (
	Unfinished   End = iota
	Stopped          // its last token is one of Sampling.StopTokens
	ReachedLimit     // it has MaxNew new tokens
	Failed           // no token could be chosen
	Cancelled
)

// limit returns the maximum number of tokens in the sequence. The last token is sampled but never computed.
func (q *Seq) limit() int { return q.PromptLen + q.MaxNew }

// replyLen returns the number of tokens generated so far.
func (q *Seq) replyLen() int { return len(q.Tokens) - q.PromptLen }

// known returns how many tokens can be computed without sampling another.
func (q *Seq) known() int { return min(len(q.Tokens), q.limit()-1) }

// decoding reports whether the next row to plan is the reply's latest token. A step in flight may have yet to sample
// that token.
func (q *Seq) decoding() bool {
	return q.opened && q.planned >= max(q.PromptLen, len(q.Tokens)-1) && q.planned < q.limit()-1
}

// prefilling reports whether an admitted sequence has known tokens to compute before it can decode.
func (q *Seq) prefilling() bool { return !q.opened || !q.decoding() && q.planned < q.known() }

// reusable returns the tokens whose KV may come from the prefix cache. A token whose logits are needed must be
// computed.
func (q *Seq) reusable() []int32 { return q.tokensForCache()[:q.reported-1] }

// promised returns how many tokens a sequence that has not opened expects to get from its pin or its leader.
func (q *Seq) promised() int { return max(q.pin.reusable, q.common) }

// shared returns how many tokens the sequence has reused, or expects to.
func (q *Seq) shared() int { return max(q.CachedTokens, q.promised()) }

// uncomputed returns about how many of its known tokens the sequence has yet to compute.
func (q *Seq) uncomputed() int { return q.known() - max(q.planned, q.promised()) }
