package conformance

import (
	"math/rand/v2"
	"slices"

	"lathe/internal/backend"
	"lathe/internal/graph"
	"lathe/internal/sample"
)

// A task is a sequence in which every token but the first gets a result. The prompt's tokens are scored, and the
// reply's are sampled.
type task struct {
	open       graph.Open
	embeddings [][]float32   // for the prompt, if any
	masks      []sample.Mask // by the index of the token sampled
}

func newTask(rng *rand.Rand, s Shape, prompt, reply int) *task {
	k := &task{masks: make([]sample.Mask, prompt+reply), open: graph.Open{
		Prompt: prompt, Limit: prompt + reply, Logprobs: true, TopLogprobs: sample.UsualTopLogprobs,
		Sampling: sample.Params{Temperature: 0.2, TopP: 0.9, RepetitionPenalty: 1.1, PresencePenalty: 0.1,
			Seed: rng.Uint64()},
	}}
	hasImages := rng.IntN(2) == 0
	for i := range prompt {
		k.open.Tokens = append(k.open.Tokens, rng.Int32N(int32(s.Vocab)))
		if hasImages {
			k.embeddings = append(k.embeddings, nil)
			for i%5 == 1 && len(k.embeddings[i]) < s.embeddingWidth() {
				k.embeddings[i] = append(k.embeddings[i], float32(rng.NormFloat64()/32))
			}
		}
	}
	// The last image ends with the prompt, and the images start at positions up to a million.
	for end := prompt; hasImages && end > 0; end -= rng.IntN(40) {
		p := graph.ImageSpan{Start: rng.Int32N(1 << 20), Height: 1 + rng.Int32N(5), Width: 1 + rng.Int32N(5), Side: 1}
		end -= p.Len()
		if end >= 0 {
			p.At = int32(end)
			k.open.Images = slices.Insert(k.open.Images, 0, p)
		}
	}
	for i := prompt; i < prompt+reply; i += 3 {
		k.masks[i] = sample.NewMask(s.Vocab, []int32{rng.Int32N(int32(s.Vocab)), rng.Int32N(int32(s.Vocab))})
	}
	return k
}

// A cursor tracks the progress of a task in one slot.
type cursor struct {
	*task
	slot    int
	pages   []int32
	state   []int32
	at      int // the next row
	opened  bool
	results []graph.Result

	groups graph.CacheGroups
	// window has the pages of the window tables, block by block. The first spoiled of them have been overwritten.
	window   []int32
	spoiled  int
	computed int // the rows that are known to have been computed
}

func (c *cursor) done() bool { return c.at == c.open.Limit-1 }

// draft plans the latest token and some drafts after it. device.run later moves the cursor past the accepted drafts.
func (c *cursor) draft(drafts []int32, deviceDrafts int) graph.Seq {
	seq := c.next(1)
	seq.HostDrafts = drafts
	seq.DeviceDrafts = deviceDrafts
	seq.Masks = c.masks[c.at:][:seq.OutputRows()]
	return seq
}

// next plans up to the given number of prompt rows or, after the prompt, the latest token.
func (c *cursor) next(rows int) graph.Seq {
	seq := graph.Seq{Slot: c.slot, Rows: 1, Pages: c.pages}
	if !c.opened {
		seq.Open = c.open
		seq.Open.Computed = c.at
		seq.Open.State = c.state
		c.opened = true
		c.computed = c.at
	} else {
		seq.PagesFrom = len(c.pages) / 2
		seq.Pages = c.pages[len(c.pages)/2:]
	}
	seq.WindowFrom, seq.WindowPages = c.windowPages(c.computed, len(c.pages))
	if c.at < c.open.Prompt {
		seq.Rows = min(rows, c.open.Prompt-c.at)
		if c.embeddings != nil {
			seq.Embeddings = c.embeddings[c.at:min(c.at+seq.Rows+1, c.open.Prompt)]
		}
	}
	seq.Outputs = seq.Rows
	seq.Masks = c.masks[c.at+1:][:seq.OutputRows()]
	c.at += seq.Rows
	return seq
}

// A device is an executor under test.
type device struct {
	backend.Executor
	free    []int32 // pages, shuffled
	states  []int32 // the pages of recurrent state, slot by slot
	slots   int
	groups  graph.CacheGroups
	nanPage int32 // on the host
	// masks, which may be nil, is submitted beside each batch.
	masks backend.MaskSource
}

func (d *device) start(k *task) *cursor {
	n := k.open.Limit/graph.PageTokens + 1
	c := &cursor{task: k, slot: d.slots, pages: d.free[:n], state: d.states[d.slots*d.StatePages():][:d.StatePages()]}
	c.groups = d.groups
	c.window = d.free[n:][:n*d.groups.WindowTables]
	d.free = d.free[n+len(c.window):]
	d.slots++
	return c
}

// run submits the batches together, and gives each accepted result to the cursor of its slot. It returns the results
// of each batch.
func (d *device) run(batches []*graph.Batch, cursors ...*cursor) []graph.BatchResult {
	for _, c := range cursors {
		if len(batches) > 0 && c.groups.Window > 0 {
			d.spoilPassedPages(batches[0], c)
		}
	}
	for _, b := range batches {
		d.Submit(b, d.masks)
	}
	results := make([]graph.BatchResult, len(batches))
	for n, b := range batches {
		must(d.Wait(&results[n]))
		for i, seq := range b.Seqs {
			accepted := results[n].Seqs[i].Accepted
			for _, c := range cursors {
				if c.slot == seq.Slot {
					c.results = append(c.results, accepted...)
					c.at += len(accepted) - seq.Outputs
					c.computed += seq.Rows + len(accepted) - seq.Outputs
				}
			}
		}
	}
	return results
}

// advance runs a task alone, up to an index in its prompt.
func (d *device) advance(c *cursor, to int) {
	for c.at < to {
		d.run([]*graph.Batch{{Seqs: []graph.Seq{c.next(min(maxChunk, to-c.at))}}}, c)
	}
}

// finish runs the rest of a task alone, in chunks of the given size.
func (d *device) finish(c *cursor, rows int) []graph.Result {
	for !c.done() {
		d.run([]*graph.Batch{{Seqs: []graph.Seq{c.next(rows)}}}, c)
	}
	return c.results
}
