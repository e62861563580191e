package cuda

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"sort"

	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
)

// This file divides a pass's attention into tiles. No choice here changes a bit of the result.
//
// Spans are merged in order, so only the start of a context can be merged ahead of the rest. One tile walks those
// leading spans, and each later span gets a tile and a partial of its own. The lead is as long as the balance among SMs
// allows, or longer if the partials would not fit. Sequences that have the same pages for a span share its tiles.

// A step has two lists of attention tiles, each with its own kernel launch.
const (
	// decodeTiles are for a few queries, whose time goes to reading the KV cache.
	decodeTiles = iota
	// prefillTiles are taller, so that more queries share each read.
	prefillTiles
	tileLists
)

const (
	// maxDecodeRows is the most rows that a decoding sequence has. Longer runs of rows share no tiles.
	maxDecodeRows = 1 + graph.MaxDrafts
	// maxSparseDecodeRows is the largest bucket in which sparse attention uses decodeTiles. Larger buckets use only
	// prefillTiles, so that a sparse layer is always one launch.
	maxSparseDecodeRows = 64
)

// An attentionGroup is the layers of one shape. They share their kernels, and the tiles that the host builds for
// each pass.
type attentionGroup struct {
	attentionShape
	choices [tileLists]*attentionChoice
	probes  [tileLists]attentionProbe
	shard   int // which of the cache's shards this rank holds

	// work is a kernel.AttentionWork, which points to the tables.
	work, rowTable, mergeTable, counters, partials *buffer
	tileTables                                     [tileLists]*buffer
	maxPartials                                    int
	tokenBytes                                     int     // in one layer's KV cache
	wgmmaScratch                                   *buffer // nil unless paged_attention_sm90.cu needs it

	// These describe the pass being staged. upload empties them.
	seqs         []tiledSeq
	rows, merges []kernel.QueryRow
	tiles        [tileLists][]kernel.Tile
	usedPartials int
	segments     []segment // scratch
}

// kernel returns the one chosen for a list. It serves every bucket.
func (g *attentionGroup) kernel(list int) attentionKernel { return g.choices[list].chosen[0] }

// A tiledSeq is consecutive rows with one context. In sparse attention, each row has a context of its own.
type tiledSeq struct {
	slot, firstRow, rows int
	// context bounds the tokens that the last row attends to, and spans bounds the spans of all the rows.
	context, spans int
	// settled is the start of the page table: the pages that are certain to be full before the pass.
	settled []int32
	// lead, unless it is zero, overrides the number of leading spans.
	lead int
	// listedAt is where the rows are in attentionGroup.rows.
	listedAt int
}

// addSeq stages a sequence's rows.
func (g *attentionGroup) addSeq(seq tiledSeq) {
	if g.Sparse || g.Window > 0 || seq.rows > maxDecodeRows {
		seq.settled = nil
	}
	if !g.Sparse {
		seq.context = g.maxHeld(seq.context)
		seq.spans = g.maxSpans(seq.rows, seq.context)
		g.seqs = append(g.seqs, seq)
		return
	}
	for r := range seq.rows {
		row := seq
		row.firstRow += r
		row.rows = 1
		row.context = g.maxContext(seq.context - (seq.rows - 1 - r))
		row.spans = g.maxSpans(1, row.context)
		g.seqs = append(g.seqs, row)
	}
}

// A tiling is how the kernels of a pass take their work.
type tiling struct {
	// For each list: the queries in a tile, and the blocks that the card runs at once.
	heights, blocks [tileLists]int
	// only is the list that takes every tile, or negative.
	only int
	// shuffle, if set, makes the choices at random.
	shuffle *rand.Rand
}

// tiling returns that of a pass with the given rows.
func (g *attentionGroup) tiling(p *plan, rows int) tiling {
	how := tiling{only: -1}
	for list := range tileLists {
		how.heights[list] = g.kernel(list).tileHeight()
		how.blocks[list] = g.kernel(list).residentBlocks(p.card, g.attentionShape)
	}
	if g.Sparse {
		how.only = sparseList(rows)
	}
	return how
}

func sparseList(rows int) int {
	if rows > maxSparseDecodeRows {
		return prefillTiles
	}
	return decodeTiles
}

func (how tiling) listFor(queries int) int {
	switch {
	case how.only >= 0:
		return how.only
	case queries <= how.heights[decodeTiles], how.shuffle != nil && how.shuffle.IntN(2) == 0:
		return decodeTiles
	}
	return prefillTiles
}

// A segment is some spans in which some sequences have the same pages. The segments form a tree, like a radix cache.
type segment struct {
	seqs           []tiledSeq
	first, end     int
	queries, list  int
	lead           int // the spans that the sequences' first tiles walk
	tokens, copies int // copies counts the tiles, over all KV heads, that read each token
}

// layOut turns the staged sequences into tiles. Decoding sequences choose first, but leave a prefill some partials.
func (g *attentionGroup) layOut(how tiling) {
	slices.SortStableFunc(g.seqs, func(a, b tiledSeq) int {
		return cmp.Compare(flag(a.rows > maxDecodeRows), flag(b.rows > maxDecodeRows))
	})
	prefills := sort.Search(len(g.seqs), func(i int) bool { return g.seqs[i].rows > maxDecodeRows })
	reserved := 0
	if prefills < len(g.seqs) {
		reserved = g.maxPartials / 4
	}
	g.layOutWithin(how, g.seqs[:prefills], g.maxPartials-reserved)
	g.layOutWithin(how, g.seqs[prefills:], g.maxPartials-g.usedPartials)
}

func (g *attentionGroup) layOutWithin(how tiling, seqs []tiledSeq, maxPartials int) {
	if g.chooseLeads(how, seqs, 1) > maxPartials {
		longest := slices.MaxFunc(seqs, func(a, b tiledSeq) int { return cmp.Compare(a.spans, b.spans) }).spans
		minLead := 1 + sort.Search(longest, func(extra int) bool { return g.partialsOf(seqs, 1+extra) <= maxPartials })
		g.chooseLeads(how, seqs, minLead)
	}

	for _, s := range g.segments {
		if s.first == 0 {
			g.listRows(s.seqs, s.lead)
		}
	}
	// Blocks take the tiles in order, so the longest come first.
	slices.SortStableFunc(g.segments, func(a, b segment) int { return cmp.Compare(b.lead, a.lead) })
	for _, s := range g.segments {
		if s.first == 0 {
			g.addTiles(how, s, 0, s.lead)
		}
	}
	for _, s := range g.segments {
		for span := s.end - 1; span >= max(s.first, s.lead); span-- {
			g.addTiles(how, s, span, span+1)
		}
	}
}

// chooseLeads finds the segments, and gives each sequence a lead of at least minLead spans. It returns the partials
// that they need.
func (g *attentionGroup) chooseLeads(how tiling, seqs []tiledSeq, minLead int) (partials int) {
	g.segments = g.segments[:0]
	g.findSegments(how, seqs, 0, minLead)
	var work, leaders [tileLists]int
	for i := range g.segments {
		s := &g.segments[i]
		for _, seq := range s.seqs {
			s.queries += seq.rows * g.GroupSize()
		}
		s.list = how.listFor(s.queries)
		s.copies = ceilDiv(s.queries, how.heights[s.list]) * g.KVHeads
		s.tokens = min(g.spanStart(s.end), s.seqs[0].context) - g.spanStart(s.first)
		work[s.list] += s.copies * s.tokens
		if s.first == 0 {
			leaders[s.list] += s.copies
		}
	}

	lead := 0
	for i := range g.segments { // a segment comes after its parent
		s := &g.segments[i]
		if s.first == 0 {
			lead = g.balancedLead(s, work[s.list], leaders[s.list], how.blocks[s.list])
			if how.shuffle != nil {
				lead = 1 + how.shuffle.IntN(2*s.end) // half the time, all the spans
			}
			lead = g.validLead(max(cmp.Or(s.seqs[0].lead, lead), minLead), s.end)
			if g.keepsRowsWhole(s.list) {
				lead = s.end
			}
			partials += g.partialsOf(s.seqs, lead)
		}
		s.lead = lead
	}
	return partials
}

// keepsRowsWhole reports whether a list never splits a context. A sparse prefill with this many heads has enough work
// for every SM without that, so its kernels need not be able to merge.
func (s attentionShape) keepsRowsWhole(list int) bool {
	return s.Sparse && list == prefillTiles && s.GroupSize() >= 32
}

// balancedLead returns the longest lead that lets all blocks finish together. Leading tiles run in waves, which must
// take no longer than a block's share of the work. From four waves on, the last one is too short to matter.
func (g *attentionGroup) balancedLead(s *segment, work, leaders, blocks int) int {
	tokens := work / blocks / min(ceilDiv(leaders, blocks), 4)
	if s.list == prefillTiles {
		tokens += 2 * graph.SpanTokens // a tall tile's partials cost about as much as attending to these
	}
	if tokens >= s.tokens {
		return s.end
	}
	return g.spanOf(tokens)
}

// validLead allows for sliding windows. Their rows start in different spans, so they are split wholly or not at all.
func (g *attentionGroup) validLead(lead, spans int) int {
	switch {
	case g.Window == 0:
		return min(lead, spans)
	case 2*lead > spans:
		return spans
	}
	return 1
}

// parts returns the partials of each of a sequence's rows.
func (seq *tiledSeq) parts(lead int) int {
	if lead >= seq.spans {
		return 0
	}
	return 1 + seq.spans - lead
}

func (g *attentionGroup) partialsOf(seqs []tiledSeq, lead int) (partials int) {
	for _, seq := range seqs {
		partials += seq.rows * seq.parts(g.validLead(lead, seq.spans))
	}
	return partials
}

// findSegments adds the segments of some sequences from span `first` on. Sequences share a segment only if they have
// the same pages up to span `end` at least. It reorders them, so that those of each segment are adjacent.
func (g *attentionGroup) findSegments(how tiling, seqs []tiledSeq, first, end int) {
	// pages returns nil unless all the pages of the spans are settled.
	pages := func(seq *tiledSeq, first, end int) []int32 {
		if last := g.spanStartPage(end); last <= len(seq.settled) {
			return seq.settled[g.spanStartPage(first):last]
		}
		return nil
	}
	// agreeing counts the sequences, from the first on, that have its pages in some spans.
	agreeing := func(seqs []tiledSeq, first, end int) int {
		own := pages(&seqs[0], first, end)
		n := 1
		for n < len(seqs) && own != nil && slices.Equal(own, pages(&seqs[n], first, end)) {
			n++
		}
		return n
	}
	lastPage := func(seq *tiledSeq) int32 {
		if own := pages(seq, first, end); own != nil {
			return own[len(own)-1]
		}
		return -1
	}
	slices.SortStableFunc(seqs, func(a, b tiledSeq) int { return cmp.Compare(lastPage(&a), lastPage(&b)) })
	for len(seqs) > 0 {
		sharing := seqs[:agreeing(seqs, first, end)]
		seqs = seqs[len(sharing):]
		if len(sharing) == 1 {
			g.segments = append(g.segments, segment{seqs: sharing, first: first, end: sharing[0].spans})
			continue
		}
		parted := end
		for agreeing(sharing, parted, parted+1) == len(sharing) {
			parted++
		}
		if first == 0 && how.shuffle == nil && !g.sharingPays(sharing, parted) {
			g.findSegments(how, sharing, 0, parted+1) // some of them may share more
			continue
		}
		g.segments = append(g.segments, segment{seqs: sharing, first: first, end: parted})
		g.findSegments(how, sharing, parted, parted+1)
	}
}

// sharingPays reports whether some sequences move fewer bytes if they share their first spans. Their lead then ends
// with those spans, so each later span needs a partial, which is written and read.
func (g *attentionGroup) sharingPays(seqs []tiledSeq, spans int) bool {
	saved := (len(seqs) - 1) * g.spanStart(spans) * g.tokenBytes
	return saved > 2*4*g.partialFloats()*g.partialsOf(seqs, spans)
}

// listRows lists the rows of some sequences, and gives them their partials.
func (g *attentionGroup) listRows(seqs []tiledSeq, lead int) {
	for i := range seqs {
		seq := &seqs[i]
		seq.listedAt = len(g.rows)
		parts := seq.parts(lead)
		for r := range seq.rows {
			row := kernel.QueryRow{Row: int32(seq.firstRow + r), Partial: int32(g.usedPartials), Parts: int32(parts),
				Lead: int32(lead)}
			g.rows = append(g.rows, row)
			g.usedPartials += parts
			if parts > 0 {
				g.merges = append(g.merges, row)
			}
		}
	}
}

// addTiles covers some spans of a segment.
func (g *attentionGroup) addTiles(how tiling, s segment, firstSpan, endSpan int) {
	leader := &s.seqs[0]
	tile := kernel.Tile{Slot: int32(leader.slot), FirstRow: int32(leader.listedAt), Queries: int32(s.queries),
		Span: int32(firstSpan), EndSpan: int32(endSpan), Part: int32(endSpan - s.lead)}
	if leader.parts(s.lead) == 0 {
		tile.Part = -1
	}
	height := how.heights[s.list]
	for i := ceilDiv(s.queries, height) - 1; i >= 0; i-- { // later rows see more keys, so they start first
		tile.First = int32(i * height)
		g.tiles[s.list] = append(g.tiles[s.list], tile)
	}
}

// upload adds the tiles to a frame's patches.
func (g *attentionGroup) upload(f *frame) {
	work := kernel.AttentionWork{Row: patch(f, g.rowTable, 0, g.rows...), Merges: int32(len(g.merges)),
		Merge: patch(f, g.mergeTable, 0, g.merges...), Counters: pointer[uint32](g.counters), Shard: int32(g.shard)}
	for list, tiles := range g.tiles {
		work.Tiles[list] = int32(len(tiles))
		work.Tile[list] = patch(f, g.tileTables[list], 0, tiles...)
		g.tiles[list] = tiles[:0]
	}
	patch(f, g.work, 0, work)
	g.seqs = g.seqs[:0]
	g.rows = g.rows[:0]
	g.merges = g.merges[:0]
	g.usedPartials = 0
}
