package cuda

import (
	"cmp"
	"slices"

	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
	"lathe/internal/sample"
)

// tables describes one pass in the form that the kernels read. Its memory is reused from step to step.
type tables struct {
	rows    []kernel.Row
	outputs []kernel.Output
	seqs    []kernel.Seq
	// specRows counts the rows taken in the logs. The other two fields are as in kernel.Step.
	specRows, seeds int
	unfinished      bool

	hasState    bool    // the program has PerSequence state
	windowPages []int32 // scratch
}

func (t *tables) reset() {
	*t = tables{rows: t.rows[:0], outputs: t.outputs[:0], seqs: t.seqs[:0], hasState: t.hasState,
		windowPages: t.windowPages}
}

// log reserves a sequence's rows in the logs and returns the first, or -1 if it has no speculative rows. Every pass
// calls log for each sequence in order, so all passes agree.
func (t *tables) log(seq *graph.Seq) int {
	if !seq.Speculative(t.hasState) {
		return -1
	}
	t.specRows += 1 + seq.SpecRows()
	return t.specRows - 1 - seq.SpecRows()
}

// A slot is what the host remembers of a running sequence.
type slot struct {
	// reach is the number of computed tokens if every draft in flight is accepted, and certain is that number if none
	// is, and every row that defers its mask is withheld.
	reach, certain int
	images         graph.ImageSpans
	alternatives   int // the length of each result's Top
	logprobTokens  []int32
	bias           []sample.Bias // in order of token
	stopTokens     []int32
}

// nearbyImages returns the images that affect the RoPE positions of the next rows. reach can overshoot only after the
// last image.
func (s *slot) nearbyImages(rows int) graph.ImageSpans {
	if len(s.images) == 0 {
		return nil
	}
	first := min(s.reach, s.images[len(s.images)-1].End()) - graph.PageTokens
	return s.images[max(s.images.CountStarted(first)-1, 0):s.images.CountStarted(s.reach+rows)]
}

// admit gives the slots their new sequences and pages. Without a MaskSource, guided sequences get no device drafts.
func (e *Executor) admit(f *frame) {
	for i := range f.batch.Seqs {
		seq := &f.batch.Seqs[i]
		if seq.Opens() {
			e.open(f, seq.Slot, &seq.Open)
		}
		if seq.PagesFrom+len(seq.Pages) > e.tablePages {
			panic("cuda: a sequence has more pages than its context")
		}
		patch(f, e.pages, seq.Slot*e.slotPages+seq.PagesFrom, seq.Pages...)
		table := e.pageTables[seq.Slot]
		table = append(table, make([]int32, max(0, seq.PagesFrom+len(seq.Pages)-len(table)))...)
		copy(table[seq.PagesFrom:], seq.Pages)
		e.pageTables[seq.Slot] = table
		if len(seq.WindowPages) > 0 {
			e.patchWindowTables(f, seq)
		}
		staged := stagedSeq{Seq: seq, slot: e.running[seq.Slot]}
		if !seq.Guided || f.masks != nil {
			staged.deviceDrafts = seq.DeviceDrafts
		}
		f.seqs = append(f.seqs, staged)
	}
}

func (e *Executor) patchWindowTables(f *frame, seq *graph.Seq) {
	if seq.WindowFrom+len(seq.WindowPages)/e.windowTables > e.tablePages {
		panic("cuda: a sequence has more window pages than its context")
	}
	for t := range e.windowTables {
		pages := e.tables.windowPages[:0]
		for i := t; i < len(seq.WindowPages); i += e.windowTables {
			pages = append(pages, seq.WindowPages[i])
		}
		patch(f, e.pages, seq.Slot*e.slotPages+(1+t)*e.tablePages+seq.WindowFrom, pages...)
		e.tables.windowPages = pages
	}
}

// stageDraftPass uploads the tables for pass n of the batch's drafter, and reports whether the pass has any rows.
func (e *Executor) stageDraftPass(f *frame, n int) bool {
	drafter := e.drafters[f.batch.Drafter]
	e.tables.reset()
	for i := range f.batch.Seqs {
		seq := &f.batch.Seqs[i]
		log := e.tables.log(seq)
		if offset, rows := drafter.Rows(seq, n); rows > 0 && f.seqs[i].deviceDrafts > 0 {
			e.addRows(f, i, run{offset: offset, rows: rows, outputs: drafter.Outputs(seq),
				spare: drafter.SpareRows(seq), log: log, lead: drafter.Lead(), lag: drafter.Lag(offset)}, nil)
		}
	}
	if len(e.tables.rows) > 0 {
		e.upload(f)
	}
	return len(e.tables.rows) > 0
}

func (e *Executor) stageTargetPass(f *frame) {
	t := &e.tables
	b := f.batch
	drafted := 0
	for i := range b.Seqs {
		drafted += f.seqs[i].deviceDrafts
	}
	t.reset()
	f.drafts = place[graph.DraftToken](f, drafted)
	drafts := f.drafts
	seeds := b.SeedMTP && len(e.drafters) > 0 && e.drafters[b.SeedDrafter].Kind == graph.MTPHead
	for i := range b.Seqs {
		seq := &f.seqs[i]
		rows := seq.Rows + len(seq.HostDrafts) + seq.deviceDrafts
		e.addRows(f, i, run{rows: rows, outputs: seq.outputs(), log: t.log(seq.Seq)}, seq.Masks)
		seq.stageAlternatives(f, t.outputs[len(t.outputs)-seq.outputs():])
		seq.usedOutputs = seq.outputs()
		if seq.lacksMasks() {
			e.downloadDrafts(f, seq)
		}
		seq.slot.reach += rows
		seq.slot.certain += seq.certainRows()

		added := &t.seqs[i]
		added.DeviceDrafts = int32(seq.deviceDrafts)
		added.Drafted = addressOf(drafts)
		drafts = drafts[seq.deviceDrafts:]
		if seeds && seq.Outputs > 0 {
			added.Seed = int32(t.seeds)
			t.seeds++
		}
	}
	extends := slices.ContainsFunc(e.drafters, func(d *graph.Drafter) bool { return d.Extend != nil })
	t.unfinished = extends && len(b.Seqs) > 0 || t.specRows > 0 && len(e.ending.commits) > 0
	e.pendingRows.add(t.seqs)
	f.results = place[sample.Scored](f, len(t.outputs))
	f.experts = place[uint16](f, len(t.rows)*e.expertsPerRow)
	clear(f.experts) // layers without a router write nothing
	f.accepted = place[int32](f, len(t.seqs))
	e.gather.stage(e.plan, t, func(i int) (int, []int32) { return f.seqs[i].slot.reach, e.pageTables[f.seqs[i].Slot] })
	if e.gather.active() {
		e.gather.upload(e.plan, f, e.shuffle)
	}
	e.upload(f)
}

// stageAlternatives gives a sequence's output rows the room for their top logprobs.
func (s *stagedSeq) stageAlternatives(f *frame, outputs []kernel.Output) {
	if s.slot.alternatives == 0 {
		return
	}
	s.top = place[sample.Scored](f, len(outputs)*s.slot.alternatives)
	tokens := pin(f, s.slot.logprobTokens)
	for o := range outputs {
		outputs[o].Top = addressOf(s.top[o*s.slot.alternatives:])
		outputs[o].LogprobTokens = tokens
		outputs[o].LogprobTokenCount = int32(len(s.slot.logprobTokens))
	}
}

// upload patches the device's tables.
func (e *Executor) upload(f *frame) {
	t := &e.tables
	if len(t.rows) > e.limits.Rows || len(t.outputs) > e.limits.Outputs || t.specRows > e.limits.SpecRows {
		panic("cuda: a batch is beyond the limits")
	}
	step := kernel.Step{
		Rows: int32(len(t.rows)), Outputs: int32(len(t.outputs)), Seqs: int32(len(t.seqs)),
		Row: patch(f, e.rows, 0, t.rows...), Output: patch(f, e.outputs, 0, t.outputs...),
		Seq:        patch(f, e.seqs, 0, t.seqs...),
		Unfinished: flag(t.unfinished), Seeds: int32(t.seeds), Seed: pointer[kernel.Output](e.seeds),
		SkipVocab: uint64(f.batch.SkipVocab), Accepted: addressOf(f.accepted), LogBase: int32(e.pendingRows.logBase),
		Sampled: pointer[int32](e.sampled), Results: addressOf(f.results),
		Slot: pointer[kernel.Slot](e.slots), Tokens: pointer[int32](e.tokens), Pages: pointer[int32](e.pages),
		SlotTokens: int32(e.slotTokens), SlotPages: int32(e.slotPages), Cells: e.cache.table(),
		Experts: addressOf(f.experts),
	}
	for _, g := range e.attention.groups {
		how := g.tiling(e.plan, len(t.rows))
		how.shuffle = e.shuffle
		g.layOut(how)
		g.upload(f)
	}
	patch(f, e.step, 0, step)
	f.applyPatches(e.queue)
}

func (e *Executor) open(f *frame, number int, o *graph.Open) {
	if o.Limit > e.limits.Context {
		panic("cuda: a sequence is longer than the context")
	}
	p := &o.Sampling
	// Steps in flight still refer to the slot's old record, so this makes a new one.
	s := &slot{reach: o.Computed, certain: o.Computed,
		images: o.Images, alternatives: o.Alternatives(), logprobTokens: slices.Clone(o.LogprobTokens),
		bias: slices.Clone(p.Bias), stopTokens: slices.Clone(p.StopTokens)}
	slices.SortStableFunc(s.bias, func(a, b sample.Bias) int { return cmp.Compare(a.Token, b.Token) })
	e.running[number] = s

	state := kernel.Slot{Computed: int32(o.Computed), Length: int32(len(o.Tokens)), Prompt: int32(o.Prompt),
		TopLogprobs: int32(o.TopLogprobs),
		Biases:      int32(len(s.bias)), StopTokens: int32(len(s.stopTokens)),
		MinTokens:  int32(min(p.MinTokens, o.Limit)),
		TopK:       int32(e.vocab),
		Repetition: p.RepetitionPenalty, Frequency: p.FrequencyPenalty, Presence: p.PresencePenalty,
		Scale: p.Scale(), Floor: p.Floor(), TopP: p.TopP, Choice: p.Choice, Seed: p.Seed}
	if p.TopK > 0 {
		state.TopK = int32(min(p.TopK, e.vocab))
	}
	if o.Logprobs {
		state.Logprobs = kernel.WantsLogprobs | int32(o.LogprobsMode)
	}
	patch(f, e.slots, number, state)
	patch(f, e.tokens, number*e.slotTokens, o.Tokens...)
	patch(f, e.cache.states, number*e.cache.statePages, o.State[:e.cache.statePages]...)
	e.pendingRows.open(number, o.State[:e.cache.statePages])
}

// A run is a sequence's rows in one pass. They start offset tokens past its computed tokens, and outputs is how many of
// them, counting from the last, give results. log is their place in the logs. A row embeds the token that is lead
// positions ahead of it. spare counts the rows at the end that outputs does not count. lag is as in
// graph.Drafter.Lag.
type run struct{ offset, rows, outputs, spare, log, lead, lag int }

// addRows stages a run of sequence i of the batch.
func (e *Executor) addRows(f *frame, i int, r run, masks []sample.Mask) {
	t := &e.tables
	seq := &f.batch.Seqs[i]
	s := f.seqs[i].slot
	silent := r.rows - r.outputs - r.spare
	pages := e.pageTables[seq.Slot] // empty if every layer has a sliding window
	settled := pages[:min(len(pages), s.certain/graph.PageTokens)]
	for _, g := range e.attention.groups {
		g.addSeq(tiledSeq{slot: seq.Slot, firstRow: len(t.rows), rows: r.rows, context: s.reach + r.offset + r.rows,
			settled: settled})
	}
	t.seqs = append(t.seqs, kernel.Seq{Slot: int32(seq.Slot), FirstRow: int32(len(t.rows)), Rows: int32(r.rows),
		Silent: int32(silent), FirstOutput: int32(len(t.outputs)), Outputs: int32(r.outputs), Log: int32(r.log),
		Logged: int32(r.offset), Pending: e.pendingRows.pending[seq.Slot], Seed: -1,
		HostDrafts: int32(len(seq.HostDrafts))})
	images := s.nearbyImages(r.offset + r.rows)
	bias := pin(f, s.bias)
	stopTokens := pin(f, s.stopTokens)
	pinned := pin(f, images)
	embedding := func(at int) kernel.Pointer[float32] {
		if at >= len(seq.Embeddings) {
			return 0
		}
		return pin(f, seq.Embeddings[at])
	}
	next := embedding(r.offset)
	for n := range r.rows {
		if n >= silent && n < silent+r.outputs {
			output := kernel.Output{Row: int32(len(t.rows)), Bias: bias, StopTokens: stopTokens}
			if n-silent < len(masks) {
				output.Mask = pin(f, masks[n-silent])
			}
			t.outputs = append(t.outputs, output)
		}
		at := r.offset + n
		row := kernel.Row{Slot: int32(seq.Slot), Offset: int32(at), After: int32(r.rows - 1 - n), Draft: -1, Log: -1,
			Logged: int32(r.offset), Lag: int32(r.lag),
			Images: int32(len(images)), Image: pinned}
		if r.log >= 0 {
			row.Log = int32(r.log + at)
		}
		if draft := at + r.lead - seq.Rows; draft >= 0 && draft < len(seq.HostDrafts) {
			row.Draft = seq.HostDrafts[draft]
		}
		row.Embedding = [2]kernel.Pointer[float32]{next, embedding(at + 1)}
		next = row.Embedding[1]
		t.rows = append(t.rows, row)
	}
}

// collect copies out a finished frame's results, up to each sequence's first rejected draft.
func (e *Executor) collect(f *frame, result *graph.BatchResult) {
	result.Reset(f.batch)
	outputs := f.results
	drafts := f.drafts
	experts := f.experts
	for i := range f.seqs {
		seq, out := &f.seqs[i], &result.Seqs[i]
		accepted := seq.Outputs
		if seq.SpecRows() > 0 || seq.DefersMasks() {
			accepted = int(f.accepted[i])
		}
		out.Accepted = out.Accepted[:accepted]
		result.SizeTop(i, seq.slot.alternatives)
		for o := range accepted {
			out.Accepted[o].Scored = outputs[o]
			copy(out.Accepted[o].Top, seq.top[o*seq.slot.alternatives:])
		}
		out.DeviceDrafts = out.DeviceDrafts[:max(0, seq.usedOutputs-seq.Outputs-len(seq.HostDrafts))]
		copy(out.DeviceDrafts, drafts)
		rows := seq.Rows + len(seq.HostDrafts) + seq.deviceDrafts
		result.SizeExperts(i, rows*e.expertsPerRow)
		experts = experts[copy(out.Experts, experts):]

		seq.slot.reach -= seq.outputs() - accepted
		seq.slot.certain += seq.Rows - seq.Outputs + accepted - seq.certainRows()
		outputs = outputs[seq.outputs():]
		drafts = drafts[seq.deviceDrafts:]
	}
}
