package sched

import (
	"lathe/internal/cache"
	"lathe/internal/graph"
	"lathe/internal/sample"
)

// Seq is one reply in the making. The caller sets the first group of fields before Add, and
// afterwards only reads.
type Seq struct {
	// Tokens is the prompt. The scheduler appends the reply.
	Tokens   []int32
	MaxNew   int
	Sampling sample.Params
	Mask     sample.Mask // if not nil, limits every token of the reply
	Logprobs bool
	Top      int
	// Score asks for a result for every prompt token but the first, so none of them is reused.
	Score bool
	Salt  string

	// Prompt is the prompt's length.
	Prompt int
	// Cached is how many prompt tokens were reused when the sequence first started.
	Cached int
	End    End

	// reported is the index of the next token to have a result. It survives preemption.
	reported int
	started  bool

	// The rest describes the sequence's stay in a slot.
	stay  int // counts the stays that have ended
	slot  int
	open  *graph.Open // until the device has been told
	lease cache.Lease
	// computed tokens have their state in the lease. Once the steps in flight have run, at most
	// planned will have: fewer if drafts are rejected.
	computed, planned int
}

// End says whether a sequence has ended, and why.
type End uint8

// The states of a sequence.
const (
	Unfinished End = iota
	Stopped        // its last token is one of Sampling.Ends
	Full           // it has MaxNew new tokens
	Failed         // no token could be chosen
	Cancelled
)

// limit returns the most tokens that the sequence can have. The last is never computed.
func (q *Seq) limit() int { return q.Prompt + q.MaxNew }

// known returns how many tokens can be computed without sampling.
func (q *Seq) known() int { return min(len(q.Tokens), q.limit()-1) }

// decoding reports whether the next row to plan is the reply's latest token, arrived or not.
func (q *Seq) decoding() bool {
	return q.planned >= max(q.Prompt, len(q.Tokens)-1) && q.planned < q.limit()-1
}
