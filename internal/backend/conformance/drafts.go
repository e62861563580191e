package conformance

import (
	"math"
	"slices"

	"lathe/internal/graph"
	"lathe/internal/sample"
)

const maxDrafts = 8

// hostDrafts verifies drafts that are right up to a random point. The following step is submitted before anyone knows
// how many drafts were accepted.
func (s *suite) hostDrafts() {
	d := s.device(s.Compile)
	for i, k := range s.tasks {
		c := d.start(k)
		d.advance(c, k.open.Prompt)
		for c.at < k.open.Limit-7 {
			right := s.rng.IntN(5)
			verify := &graph.Batch{Seqs: []graph.Seq{c.draft(s.draftsFor(s.plain[i][c.at:][:4], right), 0)}}
			following := &graph.Batch{Seqs: []graph.Seq{c.next(1)}}
			following.Seqs[0].Masks = k.masks[c.at+right:][:1]
			results := d.run([]*graph.Batch{verify, following}, c)
			if got := len(results[0].Seqs[0].Accepted); got != right+1 {
				fail("%d right drafts yielded %d tokens", right, got)
			}
		}
		same(d.finish(c, 1), s.plain[i])
	}

	// No draft is accepted at or after a stop token.
	k := *s.tasks[2]
	plain := s.plain[2]
	end := 1 + slices.IndexFunc(plain[1:], func(r graph.Result) bool { return r.Token != plain[0].Token })
	k.open.Sampling.StopTokens = []int32{plain[end].Token}
	d.slots = 0
	c := d.start(&k)
	d.advance(c, 1)
	for _, want := range []int{end, 1} {
		b := &graph.Batch{Seqs: []graph.Seq{c.draft(s.draftsFor(plain[c.at:][:want+1], -1), 0)}}
		results := d.run([]*graph.Batch{b}, c)
		if got := len(results[0].Seqs[0].Accepted); got != want {
			fail("drafts past a stop token yielded %d tokens, want %d", got, want)
		}
	}
}

// draftsFor returns the tokens of some results as drafts. The draft at index wrong is changed to another token.
func (s *suite) draftsFor(results []graph.Result, wrong int) (drafts []int32) {
	for j, r := range results {
		drafts = append(drafts, r.Token)
		if j == wrong {
			drafts[j] = (r.Token + 1) % int32(s.Shape.Vocab)
		}
	}
	return drafts
}

// runWithDrafter runs the tasks together on a program with a drafter. Each step has random numbers of host drafts and
// device drafts. If guided is set, about half of the sequences in a step are guided, and a quarter of the steps have no
// MaskSource. It also returns the device drafts of each sequence in each step, and how many of them were accepted.
func (s *suite) runWithDrafter(d *device, p *graph.Program, guided bool, tasks []*task,
	replies [][]graph.Result) (results [][]graph.Result, deviceDrafts [][]graph.DraftToken, accepted int) {
	rng := newRand(s.Seed)
	var cursors []*cursor
	for _, k := range tasks {
		cursors = append(cursors, d.start(k))
	}
	for slices.ContainsFunc(cursors, func(c *cursor) bool { return !c.done() }) {
		b := &graph.Batch{SeedMTP: true, SkipVocab: graph.VocabMask(rng.IntN(2) * rng.IntN(4) << 1)}
		if len(p.Drafters) > 1 {
			b.Drafter = rng.IntN(len(p.Drafters))
		}
		guides := maskSource{}
		for i, c := range cursors {
			room := min(c.open.Limit-2-c.at, maxDrafts)
			switch {
			case c.done():
			case c.at < c.open.Prompt:
				b.Seqs = append(b.Seqs, c.next(1+rng.IntN(maxChunk)))
			default:
				drafts := s.draftsFor(replies[i][c.at:][:min(rng.IntN(2)*rng.IntN(4), room)], rng.IntN(8))
				seq := c.draft(drafts, min(rng.IntN(5), room-len(drafts)))
				if drafter := p.Drafters[b.Drafter]; drafter.Kind == graph.BlockDrafter {
					fitBlock(&seq, drafter.Block, min(rng.IntN(8), room-seq.SpecRows()))
				}
				if guided && rng.IntN(2) == 0 {
					guides[len(b.Seqs)] = guide{seq.Masks, len(drafts) + rng.IntN(5)}
					seq.Guided = true
					seq.Masks = slices.Clone(seq.Masks[:1+len(drafts)])
				}
				b.Seqs = append(b.Seqs, seq)
			}
		}
		d.masks = guides
		if guided && rng.IntN(4) == 0 {
			d.masks = nil
		}
		result := d.run([]*graph.Batch{b}, cursors...)[0]
		for i, seq := range b.Seqs {
			want := seq.DeviceDrafts
			if seq.Guided && d.masks == nil {
				want = 0
			} else if seq.Guided {
				want = min(want, guides[i].maxDrafts-len(seq.HostDrafts))
			}
			got := result.Seqs[i]
			if len(got.DeviceDrafts) != want {
				fail("%d of %d device drafts were made", len(got.DeviceDrafts), want)
			}
			accepted += max(0, len(got.Accepted)-seq.Outputs-len(seq.HostDrafts))
			deviceDrafts = append(deviceDrafts, got.DeviceDrafts)
		}
	}
	for _, c := range cursors {
		results = append(results, c.results)
	}
	return results, deviceDrafts, accepted
}

// A maskSource has a guide for each guided sequence of one batch, by the sequence's index there.
type maskSource map[int]guide

// A guide gives a sequence's masks in one step, and refuses more than maxDrafts drafts.
type guide struct {
	masks     []sample.Mask
	maxDrafts int
}

func (s maskSource) Mask(seq int, drafts []int32) (sample.Mask, bool) {
	return s[seq].masks[len(drafts)], len(drafts) <= s[seq].maxDrafts
}

// deviceDrafts checks that a drafter changes no result, and that it samples with the target model's noise.
func (s *suite) deviceDrafts() {
	p := s.withDrafters()
	d := s.deviceFor(s.Compile, p)
	got, _, accepted := s.runWithDrafter(d, p, true, s.tasks, s.plain)
	for i := range got {
		same(got[i], s.plain[i])
	}
	// A random MTP head agrees with the target model only through their shared noise, which takes a small vocabulary.
	const smallVocab = 1000
	if accepted == 0 && (!s.MTP || s.Shape.Vocab <= smallVocab) {
		fail("no device draft was accepted")
	}
	s.deferredMasks(d, p.Drafters)
}

// drafter compares the drafts themselves with those of the reference back end. Masks dictate the replies, and a logit
// bias keeps the drafter from proposing their tokens. Every device draft is therefore rejected, and both back ends take
// the same steps.
func (s *suite) drafter() {
	var tasks []*task
	var replies [][]graph.Result
	for _, prompt := range []int{1, 30, graph.SpanTokens - 9} {
		k := newTask(s.rng, s.Shape, prompt, 24)
		k.open.Sampling = sample.Params{RepetitionPenalty: 1.1}
		k.open.Logprobs = false
		reply := make([]graph.Result, k.open.Limit-1)
		for token := range int32(8) {
			k.open.Sampling.Bias = append(k.open.Sampling.Bias, sample.Bias{Token: token, Value: -100})
		}
		for i := prompt; i < k.open.Limit; i++ {
			reply[i-1].Token = s.rng.Int32N(8)
			k.masks[i] = sample.NewMask(s.Shape.Vocab, []int32{reply[i-1].Token})
		}
		tasks = append(tasks, k)
		replies = append(replies, reply)
	}
	p := s.withDrafters()
	for _, w := range p.Weights {
		w.QuantizedFrom = nil // or else a back end could correct its drafts with the original matrices
	}
	_, got, _ := s.runWithDrafter(s.deviceFor(s.Compile, p), p, false, tasks, replies)
	_, want, _ := s.runWithDrafter(s.deviceFor(s.Reference, p), p, false, tasks, replies)

	var diffs []float64
	var mean float64
	for i := range want {
		for j, draft := range want[i] {
			if s.exact() && got[i][j] != draft {
				fail("draft %d of step %d is %v, want %v", j, i, got[i][j], draft)
			}
			diffs = append(diffs, math.Abs(float64(got[i][j].Margin-draft.Margin)))
			mean += float64(draft.Margin)
			if got[i][j].Token != draft.Token {
				diffs[len(diffs)-1] = math.Inf(1)
				break
			}
		}
	}
	slices.Sort(diffs)
	if !(diffs[len(diffs)*3/4] <= 0.2*mean/float64(len(diffs))) {
		fail("a quarter of the margins are off by %.2g or more, where their mean is %.2g", diffs[len(diffs)*3/4],
			mean/float64(len(diffs)))
	}
}
