package sched

import (
	"math/rand/v2"
	"slices"
	"testing"

	"lathe/internal/backend"
	"lathe/internal/graph"
	"lathe/internal/kvcache"
	"lathe/internal/sample"
	"lathe/internal/spec"
)

func TestEverySequenceGetsThePlainResults(t *testing.T) {
	t.Run("attention", func(t *testing.T) { everySequence(t, 0, false) })
	t.Run("recurrent", func(t *testing.T) { everySequence(t, 3, false) })
	t.Run("windows", func(t *testing.T) { everySequence(t, 0, true) })
}

func everySequence(t *testing.T, maxStatePages int, windows bool) {
	var total Counts
	withheld := 0
	longest, programs := 0, []*graph.Program{drafting(0), drafting(1), drafting(2)}
	for seed := range uint64(1500) {
		rng := rand.New(rand.NewPCG(seed, 0))
		c := Config{PrefixCaching: rng.IntN(4) > 0, AttentionBreakEven: 40,
			PageCopySeconds: 0.003 * float64(rng.IntN(2)), Limits: backend.Limits{
				Rows: 1 + rng.IntN(50), Outputs: 1 + rng.IntN(12), Slots: 1 + rng.IntN(8), Pages: 1 + rng.IntN(14),
				HostPages: rng.IntN(2) * rng.IntN(20)}}
		if rng.IntN(3) == 0 {
			c.Without = Mechanisms(rng.IntN(int(Baseline) + 1))
		}
		disk := &fakeDisk{rng: rng, pages: map[kvcache.Key][graph.PageTokens]cell{}}
		if rng.IntN(2) == 0 {
			c.Disk = disk
		}
		context := c.Limits.Pages*graph.PageTokens + 1
		if maxStatePages > 0 {
			c.StatePages = 1 + rng.IntN(maxStatePages)
			c.Limits.Pages += c.StatePages + rng.IntN(2)*rng.IntN(20)
			c.Limits.HostPages *= 3
		}
		if windows {
			addWindows(rng, &c, context-1)
		}
		c.Limits.SpecRows = rng.IntN(c.Limits.Outputs + 1)
		c.DefersMasks = seed%8 > 0
		r := newRig(t, c, 1+rng.IntN(3))
		if rng.IntN(3) > 0 {
			drafts := spec.Config{Program: programs[rng.IntN(3)], Depth: rng.IntN(2) * rng.IntN(6), FlopsPerByte: 10,
				UsesDraftBudget: r.depth == 1, Suffix: seed%100 == 0}
			if rng.IntN(2) == 0 {
				drafts.HostDrafter = oracle{rng}
			}
			r = newDraftingRig(t, c, r.depth, drafts, oracle{rng})
		}
		disk.device = r.device
		r.prompt = rng.IntN(2) == 0
		var all []*Seq
		for len(all) < 25 {
			switch action := rng.IntN(20); {
			case action < 4:
				all = append(all, randomSeq(rng, all, context))
				if seed%3 == 0 {
					illustrate(rng, all[len(all)-1])
				}
				if seed%2 == 0 && rng.IntN(2) == 0 {
					all[len(all)-1].Guide = &fakeGuide{rig: r, rng: rng}
				}
				r.add(all[len(all)-1])
			case action == 4 && len(all) > 0:
				r.Cancel(all[rng.IntN(len(all))])
			case action == 5:
				r.until(r.clock + rng.ExpFloat64()*rng.ExpFloat64())
			case action == 6 && rng.IntN(10) == 0:
				r.clock += maxWaitSeconds
			case action == 7 && r.tiers != nil:
				r.rotation.on = true // until the next turn ends
			default:
				r.tick()
			}
		}
		r.drain()
		r.clock += 2 * forgetAfterSeconds
		r.drain()

		for _, q := range all {
			got := r.results[q]
			want, end := plain(q)
			if q.End == Cancelled {
				want, end = want[:min(len(got), len(want))], Cancelled
			}
			if !slices.Equal(got, want) || q.End != end {
				t.Fatalf("seed %d: got %v ending in %d, want %v ending in %d", seed, got, q.End, want, end)
			}
		}
		running, waiting, pages := r.Load()
		remembered := len(r.workflows.byFingerprint) + len(r.workflows.byCacheKey)
		if running+waiting+pages+len(r.pins.all)+remembered != 0 ||
			r.cache.Available() != c.Limits.Pages || len(r.freeSlots) != c.Limits.Slots {
			t.Fatalf("seed %d: left %d running, %d waiting and %d pages held", seed, running, waiting, pages)
		}
		if r.borrowingInFlight != 0 {
			t.Fatalf("seed %d: %d steps still borrow pages", seed, r.borrowingInFlight)
		}
		if r.tiers != nil && r.tiers.Retained() > 0 {
			t.Fatalf("seed %d: %d host pages are still retained", seed, r.tiers.Retained())
		}
		var everything kvcache.Lease
		r.cache.Grow(&everything, c.Limits.Pages*graph.PageTokens)
		if distinct := slices.Compact(slices.Sorted(slices.Values(everything.Pages))); len(distinct) != c.Limits.Pages {
			t.Fatalf("seed %d: the free and idle pages are %v, of %d", seed, everything.Pages, c.Limits.Pages)
		}
		if r.cache.Images() > 0 {
			t.Fatalf("seed %d: %d images outlast their pages", seed, r.cache.Images())
		}
		if !c.PrefixCaching && r.Hits > 0 {
			t.Fatalf("seed %d: reused a prefix with reuse off", seed)
		}
		total.Restored += r.Restored
		total.Hits += r.Hits
		total.Preemptions += r.Preemptions
		longest = max(longest, r.longest)
		withheld += r.withheld
	}
	if total.Hits == 0 || total.Restored == 0 || total.Preemptions == 0 || longest < 5 || withheld == 0 {
		t.Errorf("the runs missed a case: %+v, at most %d tokens in a step, %d rows withheld", total, longest, withheld)
	}
}

// illustrate places images by the tokens, so that prompts that start alike mostly have the same ones.
func illustrate(rng *rand.Rand, q *Seq) {
	for at := 0; at < len(q.Tokens); at++ {
		if width := 1 + at%20; q.Tokens[at] == 4 && at%2 == 0 && at+width <= len(q.Tokens) {
			q.ImageSpans, q.Images = q.ImageSpans.With(at, 1, width),
				append(q.Images, Image{Digest: [32]byte{byte(rng.IntN(6) / 5), byte(width)}})
			at += width - 1
		}
	}
}

// randomSeq continues a part of an earlier sequence, within limit tokens in all.
func randomSeq(rng *rand.Rand, earlier []*Seq, limit int) *Seq {
	q := &Seq{ScorePrompt: rng.IntN(6) == 0, Sampling: sample.Params{StopTokens: []int32{0}[:rng.IntN(4)/3]},
		Priority: rng.IntN(5) / 4, CacheKey: "ab"[:rng.IntN(6)/4], Salt: "s"[:rng.IntN(8)/7]}
	if len(earlier) > 0 {
		base := earlier[rng.IntN(len(earlier))].Tokens
		q.Tokens = slices.Clone(base[:min(len(base), rng.IntN(2*len(base)+1))])
	}
	for more := rng.IntN(30); more > 0 || len(q.Tokens) == 0; more-- {
		q.Tokens = append(q.Tokens, rng.Int32N(vocab))
	}
	q.Tokens = q.Tokens[:min(len(q.Tokens), limit-1)]
	q.StablePrefixLen = rng.IntN(2) * rng.IntN(len(q.Tokens)+1)
	if q.ScorePrompt {
		q.ScoreStart = rng.IntN(2) * rng.IntN(len(q.Tokens))
	}
	if !q.ScorePrompt || len(q.Tokens) == 1+q.ScoreStart || rng.IntN(2) == 0 {
		q.MaxNew = 1 + rng.IntN(min(70, limit-len(q.Tokens)))
	}
	return q
}

var roomy = Config{PrefixCaching: true, Limits: backend.Limits{Rows: 32, Outputs: 4, Slots: 4, Pages: 100}}

func TestStreamsKeepFlowingDuringALongPrefill(t *testing.T) {
	c := roomy
	c.Without = Pacing
	r := newRig(t, c, 1)
	stream, long := &Seq{Tokens: []int32{1}, MaxNew: 100}, &Seq{Tokens: make([]int32, 310), MaxNew: 1}
	r.add(stream)
	r.tick()
	r.add(long)
	for range 10 {
		r.tick()
	}
	if len(r.results[stream]) != 11 || long.End != ReachedLimit {
		t.Errorf("after ten full steps the stream has %d tokens and the prompt's state is %d",
			len(r.results[stream]), long.End)
	}
}

func TestANewTurnComputesOnlyItsOwnTokens(t *testing.T) {
	r := newRig(t, roomy, 1)
	first := &Seq{Tokens: make([]int32, 37), MaxNew: 21}
	r.add(first)
	r.drain()
	second, before := &Seq{Tokens: append(slices.Clone(first.Tokens), 1, 2, 3), MaxNew: 1}, r.device.rows
	r.add(second)
	r.drain()
	// The first reply's last token was sampled but never computed.
	if rows := r.device.rows - before; second.CachedTokens != 57 || rows != 4 {
		t.Errorf("reused %d tokens and computed %d", second.CachedTokens, rows)
	}
}

func TestRightDraftsWasteNoRowAtAnyDepth(t *testing.T) {
	c := roomy
	c.Limits.SpecRows = c.Limits.Outputs
	for depth := 1; depth <= 3; depth++ {
		for kind, drafts := range []spec.Config{{Program: drafting(0), HostDrafter: oracle{}}, {Program: drafting(1)},
			{Program: drafting(2)}} {
			drafts.Depth, drafts.FlopsPerByte = 5, 1
			r := newDraftingRig(t, c, depth, drafts, oracle{})
			r.add(&Seq{Tokens: []int32{1}, MaxNew: 200})
			r.drain()
			if counts := r.config.Chooser.Counts; r.device.rows != 200 || r.longest != c.Limits.Outputs ||
				counts.Accepted != counts.Tokens || counts.Tokens < 145 {
				t.Errorf("drafter %d at depth %d: %d rows, at most %d tokens a step, and %+v", kind, depth,
					r.device.rows, r.longest, counts)
			}
		}
	}
}

func TestARunningSequenceSharesItsPagesWithinItsSalt(t *testing.T) {
	r := newRig(t, roomy, 1)
	r.add(&Seq{Tokens: make([]int32, 32), MaxNew: 100, Salt: "a"})
	r.tick()
	for salt, want := range map[string]int{"a": 32, "b": 0, "": 0} {
		q := &Seq{Tokens: make([]int32, 33), MaxNew: 1, Salt: salt}
		r.add(q)
		r.tick()
		if !q.started || q.CachedTokens != want {
			t.Errorf("salt %q reused %d tokens, want %d", salt, q.CachedTokens, want)
		}
		r.tick()
	}
}

func TestRepliesAreAdmittedOnlyIfTheyCanGrow(t *testing.T) {
	for _, without := range []Mechanisms{0, Growth} {
		c := roomy
		c.Limits.Pages, c.Without = 7, without
		r := newRig(t, c, 1)
		var all []*Seq
		for token := range int32(4) {
			all = append(all, r.add(&Seq{Tokens: []int32{token}, MaxNew: 40}))
		}
		for r.tick() {
			if !slices.IsSortedFunc(all, func(a, b *Seq) int { return int(b.End) - int(a.End) }) {
				t.Fatal("a later sequence ended first")
			}
		}
		if (r.Preemptions > 0) != (without == Growth) {
			t.Errorf("without %b: %d preemptions", without, r.Preemptions)
		}
	}
}

func TestDraftsLeaveAPromptItsFirstToken(t *testing.T) {
	c := roomy
	c.Limits.SpecRows = c.Limits.Outputs
	r := newDraftingRig(t, c, 1, spec.Config{Program: drafting(2), Depth: graph.MaxDrafts, FlopsPerByte: 1}, oracle{})
	r.add(&Seq{Tokens: []int32{1}, MaxNew: 200})
	for running := true; running && r.longest < c.Limits.Outputs; {
		running = r.tick()
	}
	late := r.add(&Seq{Tokens: []int32{2, 3}, MaxNew: 1})
	r.tick()
	if r.longest != c.Limits.Outputs || len(r.results[late]) != 1 {
		t.Errorf("beside a stream of %d tokens a step, a short prompt got %v in its first step", r.longest,
			r.results[late])
	}
}
