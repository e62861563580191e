package conformance

import (
	"math"
	"slices"

	"lathe/internal/graph"
)

// usesEveryInput checks that explicit embeddings and positions give the same results as the tokens and indexes that
// they replace, and that changing them changes the results.
func (s *suite) usesEveryInput() {
	table, err := s.Shape.Program().Weights[0].Floats()
	must(err)
	implicit := newTask(s.rng, s.Shape, 40, 1)
	implicit.embeddings = nil
	implicit.open.Images = nil
	explicit := *implicit
	for i, token := range implicit.open.Tokens {
		explicit.open.Images = explicit.open.Images.With(i, 1, 1)
		embedding := make([]float32, s.Shape.embeddingWidth()) // any image features are zero
		copy(embedding, table[int(token)*s.Shape.Hidden:][:s.Shape.Hidden])
		explicit.embeddings = append(explicit.embeddings, embedding)
	}
	d := s.device(s.Compile)
	run := func(k *task) []graph.Result { d.slots = 0; return d.finish(d.start(k), 7) }
	want := run(implicit)
	same(run(&explicit), want)

	for _, p := range []graph.ImageSpan{{At: 20, Start: 29, Height: 1, Width: 1},
		{At: 19, Start: 19, Height: 2, Width: 1}, {At: 19, Start: 19, Height: 1, Width: 2}} {
		p.Side = 1
		explicit.open.Images = graph.ImageSpans{p}
		if got := run(&explicit); equal(got[20:], want[20:]) || !equal(got[:20], want[:20]) {
			fail("the image %v must change row 20 and later rows only", p)
		}
	}
	explicit.open.Images = nil
	if features := explicit.embeddings[20][s.Shape.Hidden:]; len(features) > 0 {
		features[len(features)-1] = 1
		if got := run(&explicit); got[20].Equal(want[20]) || !equal(got[:20], want[:20]) {
			fail("a row's image features must change that row and later rows only")
		}
	}
	explicit.embeddings[20] = make([]float32, s.Shape.embeddingWidth())
	if run(&explicit)[20].Equal(want[20]) {
		fail("a row's embedding is ignored")
	}

	// An embedding that is not finite spoils its own row, but not the earlier rows of its chunk.
	explicit.embeddings[20][0] = float32(math.NaN())
	d.slots = 0
	c := d.start(&explicit)
	d.run([]*graph.Batch{{Seqs: []graph.Seq{c.next(21)}}}, c)
	same(c.results[:20], want[:20])
	if !math.IsNaN(float64(c.results[20].Logprob)) {
		fail("a NaN gave %v", c.results[20])
	}
}

// batching mixes the tasks in random chunks, with several steps in flight.
func (s *suite) batching() {
	d := s.device(s.Compile)
	var cursors []*cursor
	for _, k := range s.tasks {
		cursors = append(cursors, d.start(k))
	}
	for slices.ContainsFunc(cursors, func(c *cursor) bool { return !c.done() }) {
		var batches []*graph.Batch
		for range 1 + s.rng.IntN(3) {
			b := &graph.Batch{}
			for _, i := range s.rng.Perm(len(cursors)) {
				if c := cursors[i]; !c.done() && s.rng.IntN(4) > 0 {
					b.Seqs = append(b.Seqs, c.next(1+s.rng.IntN(maxChunk)))
				}
			}
			if len(b.Seqs) > 0 {
				batches = append(batches, b)
			}
		}
		d.run(batches, cursors...)
	}
	for i, c := range cursors {
		same(c.results, s.plain[i])
	}
}

// sharing is a prefix cache hit. It starts a task on the full pages of another, with copies of that one's partial page
// and recurrent state, and prefills the rest of the prompt with only one output row.
func (s *suite) sharing() {
	d := s.device(s.Compile)
	k := s.tasks[1]
	first, second := d.start(k), d.start(k)
	second.at = k.open.Prompt - 1 - s.rng.IntN(maxChunk)
	d.advance(first, second.at)
	if d.StatePages() == 0 && d.groups.Window == 0 {
		d.finish(first, maxChunk)
	}

	whole := second.at / graph.PageTokens
	copies := []graph.Copy{{From: first.pages[whole], To: second.pages[whole]}}
	for i, page := range first.state {
		copies = append(copies, graph.Copy{From: page, To: second.state[i]})
	}
	copy(second.pages, first.pages[:whole])
	shared := copy(second.window, first.window[:whole*d.groups.WindowTables])
	for i := shared; i < shared+d.groups.WindowTables; i++ {
		copies = append(copies, graph.Copy{From: first.window[i], To: second.window[i]})
	}
	seq := second.next(maxChunk)
	seq.Outputs = 1
	seq.Masks = seq.Masks[seq.Rows-1:]
	d.run([]*graph.Batch{{Copies: copies, Seqs: []graph.Seq{seq}}}, second)
	same(d.finish(second, 1), s.plain[1][k.open.Prompt-1:])
}

// tiers offloads a prompt's pages and state to the host, copies the bytes to another executor, and restores them there.
func (s *suite) tiers() {
	from := s.device(s.Compile)
	to := s.device(s.Compile)
	k := s.tasks[1]
	first := from.start(k)
	second := to.start(k)
	other := from.start(s.tasks[3])
	whole := (k.open.Prompt - 1) / graph.PageTokens
	from.advance(first, whole*graph.PageTokens)

	// The first page is overwritten in the batch that evicts it, and the last is saved by a batch without rows.
	other.pages[0] = first.pages[0]
	_, firstWindow := first.windowPages(first.at, whole)
	_, secondWindow := second.windowPages(first.at, whole)
	sources := slices.Concat(first.pages[:whole], first.state, firstWindow)
	targets := slices.Concat(second.pages[:whole], second.state, secondWindow)
	var saves, loads []graph.Copy
	for i := range int32(len(sources)) {
		saves = append(saves, graph.Copy{From: sources[i], To: 2 * i})
		loads = append(loads, graph.Copy{From: i, To: targets[i]})
	}
	last := len(saves) - 1
	from.run([]*graph.Batch{{Evictions: saves[:1], Saves: saves[1:last], Seqs: []graph.Seq{other.next(maxChunk)}},
		{Saves: saves[last:]}}, other)
	same(other.results, s.plain[3][:other.at])
	for i := range int32(len(sources)) {
		for rank, piece := range from.HostPage(2 * i) {
			copy(to.HostPage(i)[rank], piece)
		}
	}

	second.at = whole * graph.PageTokens
	to.run([]*graph.Batch{{Loads: loads}, {Seqs: []graph.Seq{second.next(maxChunk)}}}, second)
	same(to.finish(second, 1), s.plain[1][whole*graph.PageTokens:])
}
