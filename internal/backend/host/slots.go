// Package host holds what the back ends that compute in this process share. Slots keeps the running sequences, turns a
// batch into passes of rows, and samples and accepts tokens. The back end supplies only the arithmetic, as a Computer.
// Queue holds the submitted batches, and Mesh carries collectives between ranks.
//
// A sequence reserves its memory when it opens, so a decode step allocates nothing.
package host

import (
	"slices"

	"lathe/internal/backend"
	"lathe/internal/graph"
	"lathe/internal/sample"
)

// Slots holds the running sequences, and the layout of the current pass.
type Slots struct {
	// Rows, Runs and Outputs describe the current pass. Outputs has the index in Rows of each output row.
	Rows    []Row
	Runs    []Run
	Outputs []int
	// SkipVocab is the current batch's SkipVocab.
	SkipVocab graph.VocabMask

	drafters []*graph.Drafter
	cascade  cascade
	slots    []slot
	// expertsPerRow is the Width of the program's Routing.
	expertsPerRow int

	// The rest describes the current step.
	job    Job
	pass   graph.Pass
	result *graph.BatchResult
	seqs   []seqStep     // the batch's sequences, without those whose row is withheld
	masks  []sample.Mask // the guided sequences' masks point into this buffer
}

// A slot holds one running sequence.
type slot struct {
	// Open is the slot's own copy, in which Tokens and Computed are kept up to date.
	graph.Open
	// length is the number of the sequence's tokens. Beyond that, Tokens holds the drafts.
	length int
	pages  []int32
	// windowTables are indexed by block, like pages. Their entries behind the window are stale.
	windowTables [][]int32
	// hidden is the hidden state from which an MTP head makes its next draft.
	hidden []float32
	// margins[i] is the margin of the device draft at Tokens[length+i].
	margins [graph.MaxDrafts]float32
}

// spareTokens is the room that a slot keeps beyond its length: for the drafts, the bonus token, and the draft with
// which an MTP head seeds the next step.
const spareTokens = graph.MaxDrafts + 2

// NewSlots returns empty slots for a program with the given drafters.
func NewSlots(limits backend.Limits, drafters []*graph.Drafter) *Slots {
	s := &Slots{
		Rows:     make([]Row, 0, limits.Rows),
		Runs:     make([]Run, 0, limits.Slots),
		Outputs:  make([]int, 0, limits.Outputs),
		drafters: drafters,
		cascade:  newCascade(drafters),
		slots:    make([]slot, limits.Slots),
		seqs:     make([]seqStep, 0, limits.Slots),
		masks:    make([]sample.Mask, 0, limits.Outputs),
	}
	for i := range s.slots {
		s.slots[i].hidden = make([]float32, graph.SavedHiddenWidth(drafters))
	}
	return s
}

// UseCacheGroups gives each slot its window tables. It must be called before the first step.
func (s *Slots) UseCacheGroups(groups graph.CacheGroups) {
	for i := range s.slots {
		s.slots[i].windowTables = make([][]int32, groups.WindowTables)
	}
}

// UseRouting makes room for each row's routed experts. It must be called before the first step.
func (s *Slots) UseRouting(routing graph.Routing) { s.expertsPerRow = routing.Width() }

// update applies what a batch says about the slot: a new sequence, changes to the page tables, and host drafts.
func (s *slot) update(seq *graph.Seq) {
	if seq.Opens() {
		s.open(&seq.Open)
	}
	s.pages = append(s.pages[:seq.PagesFrom], seq.Pages...)
	s.setWindowPages(seq)
	for len(s.Tokens) < s.length+spareTokens {
		s.Tokens = append(s.Tokens, 0)
	}
	copy(s.Tokens[s.length:], seq.HostDrafts)
}

// open puts a new sequence in the slot, and reuses the memory of the previous sequence.
func (s *slot) open(open *graph.Open) {
	room := graph.Room(len(open.Tokens), open.Limit)
	tokens := slices.Grow(s.Tokens[:0], room+spareTokens)
	tokens = append(tokens, open.Tokens...)
	s.Open = *open
	s.Tokens = tokens
	s.length = len(open.Tokens)

	blocks := room/graph.PageTokens + 1
	s.pages = slices.Grow(s.pages[:0], blocks)
	for t, table := range s.windowTables {
		s.windowTables[t] = slices.Grow(table[:0], blocks)
	}
}

func (s *slot) setWindowPages(seq *graph.Seq) {
	for t, table := range s.windowTables {
		// WindowFrom may be beyond the table's end, because blocks behind the window need never be set.
		table = slices.Grow(table, max(0, seq.WindowFrom-len(table)))[:seq.WindowFrom]
		for i := t; i < len(seq.WindowPages); i += len(s.windowTables) {
			table = append(table, seq.WindowPages[i])
		}
		s.windowTables[t] = table
	}
}
