package cuda

import (
	"cmp"
	"slices"

	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
	"lathe/internal/sample"
)

// tables is a batch as the kernels read it. Its memory is reused from step to step.
type tables struct {
	rows     []kernel.Row
	outputs  []kernel.Output
	seqs     []kernel.Seq
	tiles    [2][]kernel.Tile
	merges   []kernel.Merge
	partials int
}

// A slot is what the host remembers of a running sequence.
type slot struct {
	// reach is how many tokens will be computed if every draft in flight stands.
	reach    int
	logprobs bool
	top      int
	bias     []sample.Bias // in order of token
	ends     []int32
}

// stage writes a batch into a frame, as patches to the device's tables.
func (e *Executor) stage(f *frame, b *graph.Batch) {
	t := &e.tables
	*t = tables{rows: t.rows[:0], outputs: t.outputs[:0], seqs: t.seqs[:0], tiles: [2][]kernel.Tile{t.tiles[0][:0], t.tiles[1][:0]}, merges: t.merges[:0]}
	for i := range b.Seqs {
		seq := &b.Seqs[i]
		if seq.Open != nil {
			e.open(f, seq.Slot, seq.Open)
		}
		s, rows := e.running[seq.Slot], seq.Rows+len(seq.Drafts)
		if seq.PagesFrom+len(seq.Pages) > e.slotPages {
			panic("cuda: a sequence has more pages than its context")
		}
		patch(f, e.pages, seq.Slot*e.slotPages+seq.PagesFrom, seq.Pages...)
		s.reach += rows
		if e.attention != nil && e.attention.partials != nil {
			e.tile(seq.Slot, rows, s.reach)
		}
		e.addRows(f, seq, s)
		f.slots = append(f.slots, s)
	}
	if len(t.rows) > e.limits.Rows || len(t.outputs) > e.limits.Outputs {
		panic("cuda: a batch is beyond the limits")
	}

	f.results = place[graph.Result](f, len(t.outputs))
	step := kernel.Step{
		Rows: int32(len(t.rows)), Outputs: int32(len(t.outputs)), Seqs: int32(len(t.seqs)), Merges: int32(len(t.merges)),
		Row: patch(f, e.rows, 0, t.rows...), Output: patch(f, e.outputs, 0, t.outputs...), Seq: patch(f, e.seqs, 0, t.seqs...),
		Chosen: pointer[int32](e.chosen), Results: addressOf(f.results),
		Slot: pointer[kernel.Slot](e.slots), Tokens: pointer[int32](e.tokens), Pages: pointer[int32](e.pages),
		SlotTokens: int32(e.slotTokens), SlotPages: int32(e.slotPages), Cells: e.pool.table(),
	}
	if a := e.attention; a != nil {
		step.Merge = patch(f, a.merges, 0, t.merges...)
		for kind, tiles := range t.tiles {
			step.Tiles[kind], step.Tile[kind] = int32(len(tiles)), patch(f, a.tiles[kind], 0, tiles...)
		}
	}
	patch(f, e.step, 0, step)
	e.queue.launch(uploadKernel, driver.Grid{len(f.patches), 1}, pin(f, f.patches))
}

func (e *Executor) open(f *frame, number int, o *graph.Open) {
	if o.Limit > e.limits.Context {
		panic("cuda: a sequence is longer than the context")
	}
	p := &o.Sampling
	// Steps in flight keep the slot's last record.
	s := &slot{reach: o.Computed, logprobs: o.Logprobs, top: o.Top, bias: slices.Clone(p.Bias)}
	slices.SortStableFunc(s.bias, func(a, b sample.Bias) int { return cmp.Compare(a.Token, b.Token) })
	if p.MinTokens > 0 {
		s.ends = slices.Clone(p.Ends)
	}
	e.running[number] = s

	state := kernel.Slot{Computed: int32(o.Computed), Length: int32(len(o.Tokens)), Prompt: int32(o.Prompt), Top: int32(o.Top),
		Biases: int32(len(s.bias)), Ends: int32(len(s.ends)), MinTokens: int32(min(p.MinTokens, o.Limit)), TopK: int32(e.vocab),
		Repetition: p.RepetitionPenalty, Frequency: p.FrequencyPenalty, Presence: p.PresencePenalty,
		Scale: p.Scale(), Floor: p.Floor(), TopP: p.TopP, Choice: p.Choice, Seed: p.Seed}
	if p.TopK > 0 {
		state.TopK = int32(min(p.TopK, e.vocab))
	}
	if o.Logprobs {
		state.Logprobs = 1
	}
	patch(f, e.slots, number, state)
	patch(f, e.tokens, number*e.slotTokens, o.Tokens...)
	patch(f, e.pool.states, number*e.pool.statePages, o.State[:e.pool.statePages]...)
}

func (e *Executor) addRows(f *frame, seq *graph.Seq, s *slot) {
	t := &e.tables
	silent, rows := seq.Rows-seq.Outputs, seq.Rows+len(seq.Drafts)
	t.seqs = append(t.seqs, kernel.Seq{Slot: int32(seq.Slot), FirstRow: int32(len(t.rows)), Rows: int32(rows),
		Silent: int32(silent), FirstOutput: int32(len(t.outputs)), Outputs: int32(seq.OutputRows())})
	bias, ends := pin(f, s.bias), pin(f, s.ends)
	for r := range rows {
		if r >= silent {
			output := kernel.Output{Row: int32(len(t.rows)), Bias: bias, Ends: ends}
			if len(seq.Masks) > 0 {
				output.Mask = pin(f, seq.Masks[r-silent])
			}
			t.outputs = append(t.outputs, output)
		}
		row := kernel.Row{Slot: int32(seq.Slot), Offset: int32(r), After: int32(rows - 1 - r), Draft: -1, Position: graph.Position{seq.Shift, seq.Shift, seq.Shift}}
		if r >= seq.Rows {
			row.Draft = seq.Drafts[r-seq.Rows]
		}
		if r < len(seq.Embeddings) {
			row.Embedding = pin(f, seq.Embeddings[r])
		}
		if r < len(seq.Positions) {
			row.Placed, row.Position = 1, seq.Positions[r]
		}
		t.rows = append(t.rows, row)
	}
}

// tile divides the attention of the next sequence's rows, whose context is at most reach tokens.
// No choice here changes a bit.
func (e *Executor) tile(number, rows, reach int) {
	t, a := &e.tables, e.attention
	kind := narrow
	if rows*a.group() > narrowQueries && (e.shuffle == nil || e.shuffle.IntN(2) == 0) {
		kind = wide
	}
	// Spans go to different blocks if the sequence alone would leave most of the device idle.
	apart := kind == narrow || 2*ceilDiv(rows*a.group(), a.heights[kind])*a.kvHeads <= e.card.Processors
	if e.shuffle != nil {
		apart = e.shuffle.IntN(2) == 0
	}
	if a.top == 0 {
		t.addTiles(a, kind, apart, kernel.Tile{Slot: int32(number), Row: int32(len(t.rows))}, rows, reach)
		return
	}
	for r := range rows { // each has a context of its own
		t.addTiles(a, kind, apart, kernel.Tile{Slot: int32(number), Row: int32(len(t.rows) + r)}, 1, a.context(reach-(rows-1-r)))
	}
}

// addTiles completes a tile for rows that share a context of at most so many tokens.
func (t *tables) addTiles(a *attention, kind int, apart bool, tile kernel.Tile, rows, context int) {
	queries, spans, height := rows*a.group(), ceilDiv(context, graph.SpanTokens), a.heights[kind]
	tile.Queries, tile.Spans, tile.Partial = int32(queries), int32(spans), int32(t.partials)
	first, last := -1, -1
	if apart && spans > 1 && t.partials+rows*spans <= a.mostPartials {
		first, last = 0, spans-1
		for r := range rows {
			t.merges = append(t.merges, kernel.Merge{Row: tile.Row + int32(r), Partial: int32(t.partials)})
			t.partials += spans
		}
	}
	for span := first; span <= last; span++ {
		for i := ceilDiv(queries, height) - 1; i >= 0; i-- { // later rows see more, so they start first
			tile.First, tile.Span = int32(i*height), int32(span)
			t.tiles[kind] = append(t.tiles[kind], tile)
		}
	}
}

// collect takes a finished frame's results, as far as each sequence's drafts were right.
func collect(f *frame) {
	first := 0
	for i := range f.batch.Seqs {
		seq, s := &f.batch.Seqs[i], f.slots[i]
		from, to := f.results[first:], f.batch.Results[first:]
		for seq.Yield = 0; seq.Yield < seq.OutputRows(); {
			o := seq.Yield
			if o >= seq.Outputs && seq.Drafts[o-seq.Outputs] != from[o-1].Token {
				break
			}
			to[o].Scored = from[o].Scored
			if seq.Yield++; from[o].Token == sample.None {
				break
			}
			if s.logprobs {
				copy(to[o].Top[:s.top], from[o].Top[:])
			}
		}
		s.reach -= seq.OutputRows() - seq.Yield
		first += seq.OutputRows()
	}
}
