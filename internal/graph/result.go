package graph

import (
	"slices"

	"lathe/internal/sample"
)

// BatchResult is everything that a back end produces for one Batch. The zero value is ready for use, and a value that
// is used again keeps its memory.
type BatchResult struct {
	// Seqs is parallel to the batch's Seqs.
	Seqs []SeqResult
	// DraftSeconds is the part of the step's time that the drafter took.
	DraftSeconds float64

	// The slices in Seqs point into these buffers.
	outputs []Result
	drafts  []DraftToken
	tops    []sample.Scored
	experts []uint16
}

// SeqResult is what one step produced for one sequence.
type SeqResult struct {
	// Accepted has a result for each of the sequence's Outputs, and one more for each draft that was accepted. With
	// drafts, the last result is therefore the bonus token, or the token that replaces the first rejected draft. It
	// is empty if the sequence's row was withheld.
	Accepted []Result
	// DeviceDrafts are the drafts that the device made and verified, whether or not they were accepted.
	DeviceDrafts []DraftToken
	// Experts has the routed experts of each of the sequence's rows, if the program has a Routing. The entries after
	// those of the accepted rows are undefined.
	Experts []uint16
}

// Result is the token after an output row. Token is sample.None if no logit of that row is finite.
type Result struct {
	sample.Scored
	// Top has an entry for each of the sequence's TopLogprobs, if it has Logprobs. It points into the BatchResult.
	Top []sample.Scored
}

// Equal reports whether two results have the same tokens and log-probabilities.
func (r Result) Equal(other Result) bool {
	return r.Scored == other.Scored && slices.Equal(r.Top, other.Top)
}

// DraftToken is a token that the drafter proposed. Margin is its lead over the runner-up, in logits and after the
// sampling noise. Only a backend.DraftBudgeter needs to give a margin for a draft that was not chosen greedily.
type DraftToken struct {
	Token  int32
	Margin float32
}

// Reserve makes room for the results of any batch with at most so many sequences, output rows and device drafts.
func (r *BatchResult) Reserve(seqs, outputRows, deviceDrafts int) {
	r.Seqs = slices.Grow(r.Seqs[:0], seqs)
	r.outputs = slices.Grow(r.outputs[:0], outputRows)
	r.drafts = slices.Grow(r.drafts[:0], deviceDrafts)
	r.tops = slices.Grow(r.tops[:0], outputRows*sample.UsualTopLogprobs)
}

// Reset prepares r for a batch. Each sequence gets an entry in Accepted for each of its output rows, and an entry in
// DeviceDrafts for each draft that it allows. The back end fills those in, and then cuts off the entries that do not
// count.
func (r *BatchResult) Reset(b *Batch) {
	outputRows, deviceDrafts := 0, 0
	for i := range b.Seqs {
		outputRows += b.Seqs[i].OutputRows()
		deviceDrafts += b.Seqs[i].DeviceDrafts
	}
	r.Reserve(len(b.Seqs), outputRows, deviceDrafts)
	r.DraftSeconds = 0
	r.experts = r.experts[:0]
	for i := range b.Seqs {
		r.Seqs = append(r.Seqs, SeqResult{
			Accepted:     extend(&r.outputs, b.Seqs[i].OutputRows()),
			DeviceDrafts: extend(&r.drafts, b.Seqs[i].DeviceDrafts),
		})
	}
}

// SizeTop gives each result of the batch's sequence seq a Top with some number of entries. It follows Reset.
func (r *BatchResult) SizeTop(seq, alternatives int) {
	results := r.Seqs[seq].Accepted
	// If the buffer moves, earlier sequences keep their entries in the old one.
	r.tops = slices.Grow(r.tops, len(results)*alternatives)
	for i := range results {
		results[i].Top = extend(&r.tops, alternatives)
	}
}

// SizeExperts gives the batch's sequence seq an Experts of some length, with zeros. It follows Reset.
func (r *BatchResult) SizeExperts(seq, length int) {
	r.experts = slices.Grow(r.experts, length)
	r.Seqs[seq].Experts = extend(&r.experts, length)
	clear(r.Seqs[seq].Experts)
}

// extend lengthens a buffer by n elements of its spare capacity, and returns them.
func extend[T any](buffer *[]T, n int) []T {
	from := len(*buffer)
	*buffer = (*buffer)[:from+n]
	return (*buffer)[from : from+n : from+n]
}
