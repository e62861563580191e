package cuda

import (
	"math/rand/v2"
	"slices"

	"lathe/internal/backend"
	"lathe/internal/backend/cuda/driver"
	"lathe/internal/backend/cuda/kernel"
	"lathe/internal/graph"
)

// This file gathers the keys of long prefills under decode context parallelism. backend.KeyGather says when and why.
//
// A step that gathers keys has two kinds of row. Every rank attends to its own shard of the cache for the common rows,
// as in any other step. The other rows are dealt out, an equal share to each rank. A rank attends to every shard for
// its share, one shard after another, with the token lists and the kernel that the shard's owner would have used. It
// merges the results as the owners of the heads would have, so the bits do not depend on a row's kind.
//
// From the exchange of queries until the results have returned, a rank's values are in the order of its own rows: the
// common rows, and then its share. Token lists and unmerged results have the share once for each shard.
//
// The sizes of the messages differ from step to step, so the body of the target pass is issued without a CUDA graph.
// Tasks that work differently then have a task.gathering. The drafter's passes never gather keys.

// A keyGatherer plans the gathering of keys, and stages it for each step.
type keyGatherer struct {
	rule backend.KeyGather
	// maxPages is the most pages that a step can gather. It is zero if the plan never gathers keys.
	maxPages int
	// shuffle, if set, chooses the sequences at random. It gives the same numbers on every rank.
	shuffle *rand.Rand
	// rank is this rank's place among those that share the cache.
	rank int

	common, share ownRows
	// sentTable lists, for each rank, the numbers that its own rows have in the step. pageTable lists the pages to
	// gather.
	sentTable, pageTable *buffer
	// identity counts up from zero, and serves as the page table of every gathered sequence. The share's kernel.Step
	// has one page for each slot, so a tile's Slot is the place of its sequence's first page among the gathered ones.
	identity *buffer

	// These describe the step being staged.
	dealt       []dealtRow
	kept        []dealtRow // the common rows
	sent, pages []int32
}

// ownRows are some of a rank's own rows. Kernels see them as a pass of their own.
type ownRows struct {
	step, rowTable *buffer
	// tiles has the kernels and the scratch of the layers' attentionGroup, but its own tables.
	tiles *attentionGroup
	rows  []kernel.Row
}

// A dealtRow is a row of the step, with the kernel.Tile.Slot and the bound on its context that attention needs.
type dealtRow struct{ row, slot, context int }

func newKeyGatherer(p *plan, program *graph.Program, o Options) (k keyGatherer) {
	first := gatherableLayer(p, program)
	if first == nil || len(o.Inspect) > 0 {
		return k
	}
	limits := p.limits
	k.rule = backend.NewKeyGather(program.Ops)
	k.rank = first.Cache.ShardIndex
	k.maxPages = k.rule.MaxPages(limits.Cache, limits.Rows)
	if o.Shuffle != nil {
		k.shuffle = rand.New(rand.NewPCG(1, 1))
		k.maxPages = max(k.maxPages, p.tablePages)
	}
	k.maxPages = min(k.maxPages, limits.Slots*p.tablePages)
	if k.maxPages == 0 {
		return k
	}

	m := &p.memory
	for _, own := range []*ownRows{&k.common, &k.share} {
		own.step = reserve[kernel.Step](m, 1)
		own.rowTable = reserve[kernel.Row](m, limits.Rows)
	}
	k.sentTable = reserve[int32](m, k.rule.Ranks*limits.Rows)
	k.pageTable = reserve[int32](m, k.maxPages)
	counting := make([]int32, k.maxPages)
	for i := range counting {
		counting[i] = int32(i)
	}
	k.identity = constant(m, len(counting), func() []int32 { return counting })
	return k
}

// gatherableLayer returns the target pass's first layer with a sharded cache, or nil if keys cannot be gathered for all
// such layers. They must share their tiles, and only their kernels may read a value in the order of a rank's own rows.
func gatherableLayer(p *plan, program *graph.Program) (first *graph.Attention) {
	for _, op := range program.Ops {
		a, ok := op.(*graph.Attention)
		if !ok || !a.ContextParallel {
			continue
		}
		if !a.Sparse {
			return nil
		}
		if first == nil {
			first = a
		}
		drafterReadsTokens := slices.ContainsFunc(p.stages.readers[a.Tokens], func(reader graph.Op) bool {
			layer, ok := reader.(*attentionOp)
			return !ok || !slices.Contains(program.Ops, graph.Op(layer.Attention))
		})
		padsQueries := !p.attentionUsesTensorCores(a) || a.HeadDim%queryChunk != 0
		if shapeOf(a) != shapeOf(first) || padsQueries || a.Indexer.Cache.Shards == 1 || drafterReadsTokens {
			return nil
		}
	}
	return first
}

// gathersKeys reports whether the pass being planned needs the tasks for a step that gathers keys.
func (p *plan) gathersKeys() bool { return p.gather.maxPages > 0 && p.pass == graph.TargetPass }

// active reports whether the staged step gathers keys.
func (k *keyGatherer) active() bool { return len(k.share.rows) > 0 }

// counts returns the number of common rows and the size of a share, in the staged step.
func (k *keyGatherer) counts() (common, share int) { return len(k.common.rows), len(k.share.rows) }

// sentRows returns the lists in sentTable from a row of a rank on.
func (k *keyGatherer) sentRows(rank, row int) rowLists {
	common, share := k.counts()
	return rowLists{k.sentTable.at + driver.Address(4*(rank*(common+share)+row)), common + share}
}

// stage deals out the rows of a target pass. contextOf bounds the length of the pass's i-th sequence, and returns
// its page table. The outcome is the same on every rank, apart from which share is the rank's own.
func (k *keyGatherer) stage(p *plan, t *tables, contextOf func(i int) (int, []int32)) {
	k.common.rows, k.share.rows = k.common.rows[:0], k.share.rows[:0]
	k.dealt, k.kept, k.sent, k.pages = k.dealt[:0], k.kept[:0], k.sent[:0], k.pages[:0]
	if k.maxPages == 0 {
		return
	}
	choice := k.rule.Step(p.limits.Cache)
	for i, seq := range t.seqs {
		context, pages := contextOf(i)
		pages = pages[:min(len(pages), ceilDiv(context, graph.PageTokens))]
		chosen := choice.Offer(int(seq.Rows), context)
		if k.shuffle != nil {
			chosen = k.shuffle.IntN(3) > 0
		}
		list, slot := &k.kept, int(seq.Slot)
		if chosen && len(k.pages)+len(pages) <= k.maxPages {
			list, slot = &k.dealt, len(k.pages)
			k.pages = append(k.pages, pages...)
		}
		for r := range int(seq.Rows) {
			*list = append(*list, dealtRow{int(seq.FirstRow) + r, slot, context - int(seq.Rows) + r + 1})
		}
	}
	ranks := k.rule.Ranks
	share := len(k.dealt) / ranks
	if share == 0 || k.shuffle == nil && choice.Saving() == 0 {
		return
	}

	for _, left := range k.dealt[ranks*share:] { // rows that the ranks do not divide become common rows
		left.slot = int(t.rows[left.row].Slot)
		k.kept = append(k.kept, left)
	}
	for rank := range ranks {
		for _, rows := range [...][]dealtRow{k.kept, k.dealt[rank*share:][:share]} {
			for _, r := range rows {
				k.sent = append(k.sent, int32(r.row))
			}
		}
	}
	k.common.add(t, k.kept)
	k.share.add(t, k.dealt[k.rank*share:][:share])
}

func (own *ownRows) add(t *tables, rows []dealtRow) {
	for i, r := range rows {
		own.rows = append(own.rows, t.rows[r.row])
		own.tiles.addSeq(tiledSeq{slot: r.slot, firstRow: i, rows: 1, context: r.context})
	}
}

// upload adds the tables of a step that gathers keys to a frame's patches. shuffle is as in Options.
func (k *keyGatherer) upload(p *plan, f *frame, shuffle *rand.Rand) {
	patch(f, k.sentTable, 0, k.sent...)
	patch(f, k.pageTable, 0, k.pages...)
	upload := func(own *ownRows, pages *buffer, slotPages int) {
		patch(f, own.step, 0, kernel.Step{Rows: int32(len(own.rows)), Row: patch(f, own.rowTable, 0, own.rows...),
			Slot: pointer[kernel.Slot](p.slots), Pages: pointer[int32](pages), SlotPages: int32(slotPages)})
		how := own.tiles.tiling(p, len(own.rows))
		how.shuffle = shuffle
		own.tiles.layOut(how)
		own.tiles.upload(f)
	}
	upload(&k.common, p.pages, p.slotPages)
	upload(&k.share, k.identity, 1)
}

// uploadBytes bounds the pinned memory that upload takes from a frame.
func (k *keyGatherer) uploadBytes() (total int) {
	if k.maxPages == 0 {
		return 0
	}
	for _, own := range []*ownRows{&k.common, &k.share} {
		g := own.tiles
		total += own.rowTable.size + g.rowTable.size + g.mergeTable.size + g.tileTables[prefillTiles].size
	}
	return total + k.sentTable.size + k.pageTable.size
}

// attention returns a layer's task.gathering. The keys are gathered in the collectives' inbox, where each rank's part
// has the layout of a KV cache.
func (k *keyGatherer) attention(p *plan, layer attentionLayer, g *attentionGroup) func(*queue) {
	if k.share.tiles == nil {
		k.common.tiles, k.share.tiles = g.withOwnTables(p), g.withOwnTables(p)
	}
	ranks := k.rule.Ranks
	gathered := view{width: layer.cache.width, stride: graph.PageTokens / ranks * layer.cache.width,
		format: layer.cache.format}
	ownKeys := gathered
	ownKeys.buffer = p.grow(&p.collectives.outbox, k.maxPages*gathered.rowBytes())
	gathered.buffer = p.grow(&p.collectives.inbox, ranks*k.maxPages*gathered.rowBytes())
	pack := newPacker(p, layer.cache.words(), ownKeys.words(), ownKeys.words().stride)

	attend := func(q *queue, own *ownRows, cache view, firstListed, firstQuery int) {
		a := attentionLaunch{attentionLayer: layer, group: own.tiles, list: sparseList(len(own.rows))}
		a.step = own.step
		a.cache = cache
		a.queries = layer.queries.from(firstQuery)
		a.tokenLists = layer.tokenLists.from(firstListed)
		a.out = layer.out.from(firstListed)
		a.run(q, g.kernel(a.list), len(own.rows))
	}
	return func(q *queue) {
		common, share := k.counts()
		pages := len(k.pages)
		pack.launch(q, packing{rows: pages, ranges: 1, fromRows: rowLists{at: k.pageTable.at}})
		q.allGather(ranks, gathered.at, ownKeys.at, pages*gathered.rowBytes())
		if common > 0 {
			attend(q, &k.common, layer.cache, 0, 0)
		}
		for shard := range ranks {
			attend(q, &k.share, gathered.from(shard*pages), common+shard*share, common)
		}
	}
}

// issueGathering queues the body of a target pass that gathers keys, for a bucket of the given rows.
func issueGathering(q *queue, body []*task, rows int) {
	for _, t := range body {
		if t.gathering != nil {
			t.gathering(q)
		} else {
			t.issue(q, rows)
		}
	}
}
