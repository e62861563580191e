// Package host holds what all back ends that run in this process share: the slots, which turn a
// batch into rows and take in what is sampled, and the queue of submitted batches.
package host

import (
	"slices"

	"lathe/internal/backend"
	"lathe/internal/graph"
	"lathe/internal/sample"
)

// Row is one token of the current step.
type Row struct {
	Token     int32
	Embedding []float32 // replaces the token's, if not nil
	Index     int       // in its sequence
	Position  graph.Position
	Pages     []int32 // its sequence's page table
	State     []int32 // its sequence's pages of PerSequence state
	// Before and After count its sequence's other rows in the step.
	Before, After int

	tokens []int32
}

// Run is the rows of one sequence of the current step.
type Run struct {
	First, Rows int // in Slots.Rows
	firstOutput int
}

// Slots holds the running sequences, and the step that Begin last laid out.
type Slots struct {
	Rows    []Row
	Runs    []Run // one for each of the batch's sequences
	Outputs []int // the index in Rows of each output row

	slots []slot
	batch *graph.Batch
}

// A slot's Open is its own copy, with Tokens and Computed kept up to date.
type slot struct {
	graph.Open
	pages []int32
}

// NewSlots returns empty slots.
func NewSlots(limits backend.Limits) *Slots {
	return &Slots{
		Rows:    make([]Row, 0, limits.Rows),
		Runs:    make([]Run, 0, limits.Slots),
		Outputs: make([]int, 0, limits.Outputs),
		slots:   make([]slot, limits.Slots),
	}
}

// Begin lays out a batch's rows. Finish must then be called for each of its sequences.
func (s *Slots) Begin(b *graph.Batch) {
	s.batch, s.Rows, s.Runs, s.Outputs = b, s.Rows[:0], s.Runs[:0], s.Outputs[:0]
	for i := range b.Seqs {
		seq := &b.Seqs[i]
		slot := &s.slots[seq.Slot]
		if seq.Open != nil {
			slot.open(seq.Open)
		}
		slot.pages = append(slot.pages[:seq.PagesFrom], seq.Pages...)

		run := Run{len(s.Rows), seq.Rows + len(seq.Drafts), len(s.Outputs)}
		s.Runs = append(s.Runs, run)
		for r := range run.Rows {
			if r >= seq.Rows-seq.Outputs {
				s.Outputs = append(s.Outputs, len(s.Rows))
			}
			s.Rows = append(s.Rows, slot.row(seq, r))
		}
	}
}

func (s *slot) open(open *graph.Open) {
	room := graph.Room(len(open.Tokens), open.Limit)
	tokens := append(slices.Grow(s.Tokens[:0], room), open.Tokens...)
	s.Open = *open
	s.Tokens = tokens
	s.pages = slices.Grow(s.pages[:0], room/graph.PageTokens+1)
}

func (s *slot) row(seq *graph.Seq, r int) Row {
	index := s.Computed + r
	at := int32(index) + seq.Shift
	row := Row{Index: index, Position: graph.Position{at, at, at}, Pages: s.pages, State: s.State,
		Before: r, After: seq.Rows + len(seq.Drafts) - 1 - r, tokens: s.Tokens}
	if r >= seq.Rows {
		row.Token = seq.Drafts[r-seq.Rows]
		return row
	}
	row.Token = s.Tokens[index]
	if len(seq.Embeddings) > 0 {
		row.Embedding = seq.Embeddings[r]
	}
	if len(seq.Positions) > 0 {
		row.Position = seq.Positions[r]
	}
	return row
}

// Token returns the token so far back from row r, or -1 before the sequence's start.
func (s *Slots) Token(r, back int) int32 {
	switch row := &s.Rows[r]; {
	case back <= row.Before:
		return s.Rows[r-back].Token
	case back <= row.Index:
		return row.tokens[row.Index-back]
	}
	return -1
}

// Finish is the Sample operation for sequence i of the batch: it fills in that sequence's results
// and advances its slot. Output row r has its logits at logits[r*stride:]. Different sequences may
// finish at the same time.
func (s *Slots) Finish(i int, sampler *sample.Sampler, logits []float32, stride, vocab int) {
	seq, run := &s.batch.Seqs[i], s.Runs[i]
	slot := &s.slots[seq.Slot]
	slot.Computed += seq.Rows - seq.Outputs
	seq.Yield = 0
	for o := range seq.OutputRows() {
		if o >= seq.Outputs && seq.Drafts[o-seq.Outputs] != slot.Tokens[slot.Computed] {
			break
		}
		slot.Computed++
		seq.Yield++
		row, result := logits[(run.firstOutput+o)*stride:][:vocab], &s.batch.Results[run.firstOutput+o]

		var token int32
		if slot.Computed < len(slot.Tokens) {
			token = slot.Tokens[slot.Computed]
		} else {
			at := sample.Context{Tokens: slot.Tokens, Prompt: slot.Prompt}
			if len(seq.Masks) > 0 {
				at.Mask = seq.Masks[o]
			}
			token = sampler.Choose(row, &slot.Sampling, at)
			// A step planned ahead still needs some token to compute after a failure.
			slot.Tokens = append(slot.Tokens, max(token, 0))
		}
		result.Scored = sample.Scored{Token: token}
		if token == sample.None {
			break
		}
		if slot.Logprobs {
			result.Logprob = sampler.Score(row, token, result.Top[:slot.Top])
		}
	}
}
