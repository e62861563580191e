package spec

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"lathe/internal/backend/conformance"
	"lathe/internal/graph"
)

var (
	shape          = conformance.Shape{Vocab: 30000, Hidden: 1024, MLP: 16384, Heads: 8, KVHeads: 1, Dim: 64, Rotary: 1}
	withoutDrafter = shape.Program()
)

// These are the arguments of shape.WithDrafter.
const (
	selfDrafter = false
	mtpDrafter  = true
)

// A machine simulates a device whose costs the chooser is not told, with a noisy clock. A step of one row takes a
// second.
type machine struct {
	knee       float64 // the number of rows at which a step becomes compute-bound
	passCost   float64 // the time of a drafter's pass, as a fraction of a plain step
	acceptRate float64
	// second describes the second drafter, if the program has two.
	second *machine
	// block, unless it is zero, is the number of drafts that one pass makes.
	block int
}

func (m machine) of(drafter int) machine {
	if drafter == 1 {
		return *m.second
	}
	return m
}

func (m machine) targetSeconds(rows int) float64 {
	return math.Hypot(m.knee, float64(rows)) / math.Hypot(m.knee, 1)
}

// draftSeconds returns the time to make some drafts for each of some sequences.
func (m machine) draftSeconds(drafts, seqs int) float64 {
	if m.block > 0 {
		return float64(min(drafts, 1)) * m.passCost * m.targetSeconds(seqs*(1+m.block))
	}
	return float64(drafts) * m.passCost * m.targetSeconds(seqs)
}

// bestSpeedup returns the highest speedup of any fixed depth.
func (m machine) bestSpeedup(seqs int) (best float64) {
	plainSeconds := m.targetSeconds(seqs)
	tokens := 0.
	for depth := range cmp.Or(m.block, maxAutoDepth) + 1 {
		tokens += math.Pow(m.acceptRate, float64(depth))
		seconds := m.targetSeconds(seqs*(1+depth)) + m.draftSeconds(depth, seqs)
		best = max(best, tokens*plainSeconds/seconds)
	}
	return best
}

// verify appends a step's tokens to a sequence. Every draft is token 0, and the last token of a step is 1.
func (m machine) verify(a *Ask, rng *rand.Rand) graph.SeqResult {
	accepted := 0
	for accepted < a.DeviceDrafts && rng.Float64() < m.acceptRate {
		a.Tokens = append(a.Tokens, 0)
		accepted++
	}
	a.Tokens = append(a.Tokens, 1)
	return graph.SeqResult{Accepted: blankResults[:accepted+1], DeviceDrafts: blankDrafts[:a.DeviceDrafts]}
}

var (
	blankResults [1 + graph.MaxDrafts]graph.Result
	blankDrafts  [graph.MaxDrafts]graph.DraftToken
)

// run decodes some sequences with a chooser, and returns the speedup over plain decoding.
func (m machine) run(c *Chooser, seqs, steps int) float64 {
	const maxRows = 256
	rng := rand.New(rand.NewPCG(1, 1))
	asks := make([]Ask, seqs)
	plainSeconds := m.targetSeconds(seqs)
	totalTokens := 0
	totalSeconds := 0.
	var seed Seed
	for step := range steps {
		b := &graph.Batch{}
		c.SetSeed(b)
		for i := range asks {
			if step%100 == 0 {
				asks[i].Sequence = c.NewSequence([]int32{1}, 1000, "")
			}
			asks[i] = Ask{Sequence: asks[i].Sequence, MaxDrafts: 100, Seed: seed}
		}
		if c.BeginStep(seqs, maxRows-seqs, false) {
			c.Choose(b, asks, maxRows-seqs, maxRows)
		}

		var result graph.BatchResult
		var rows, passes int
		for i := range asks {
			a := &asks[i]
			if a.DeviceDrafts > 0 && c.devices[b.Drafter].lacksSeed(a) {
				panic("a head drafts without its seed")
			}
			b.Seqs = append(b.Seqs, graph.Seq{DeviceDrafts: a.DeviceDrafts})
			result.Seqs = append(result.Seqs, m.of(b.Drafter).verify(a, rng))
			c.Learn(a.Sequence, b.Drafter, &b.Seqs[i], &result.Seqs[i])
			totalTokens += len(result.Seqs[i].Accepted)
			rows += 1 + a.DeviceDrafts
			passes = max(passes, a.DeviceDrafts-c.devices[b.Drafter].Lead())
		}
		result.DraftSeconds = m.of(b.Drafter).draftSeconds(passes, seqs)
		seed = Seed{Made: b.SeedMTP, Drafter: b.SeedDrafter}
		if b.SeedMTP {
			result.DraftSeconds += m.of(b.SeedDrafter).passCost * plainSeconds
		}
		seconds := m.targetSeconds(rows) + result.DraftSeconds
		clockNoise := math.Exp(rng.NormFloat64() / 20)
		c.Observe(b, &result, 100*seqs, seconds*clockNoise)
		totalSeconds += seconds
	}
	plainThroughput := float64(seqs) / plainSeconds
	return float64(totalTokens) / totalSeconds / plainThroughput
}

func TestTheChosenDepthIsNearlyAsFastAsTheBestFixedDepth(t *testing.T) {
	machines := []machine{
		{knee: 4, passCost: 0.3, acceptRate: 0.9},
		{knee: 4, passCost: 0.3, acceptRate: 0.2},
		{knee: 1.5, passCost: 0.3, acceptRate: 0.8},
		{knee: 4, passCost: 0.9, acceptRate: 0.8},
		{knee: 10, passCost: 0.05, acceptRate: 0.8},
		{knee: 10, passCost: 0.05, acceptRate: 0},
	}
	for _, drafter := range []bool{selfDrafter, mtpDrafter} {
		program := shape.WithDrafter(drafter)
		for _, m := range machines {
			for _, seqs := range []int{1, 2, 4, 16, 64} {
				got := m.run(NewChooser(Config{Program: program, FlopsPerByte: 4}), seqs, 2000)
				if best := m.bestSpeedup(seqs); got < max(0.97, 0.88*best) {
					t.Errorf("%+v, MTP %v, %d sequences: the speedup is %.2f, and the best fixed depth gives %.2f",
						m, drafter, seqs, got, best)
				}
			}
		}
	}
}

// withBlockDrafter returns a program whose drafter makes 15 drafts in a pass.
func withBlockDrafter() *graph.Program {
	program := shape.Program()
	small := shape
	small.MLP = 512
	small.RecordBlockDrafter(program, conformance.DFlash)
	program.Drafters[0].Block.Rows = 16
	return program
}

func TestABlockCostsOnePassHoweverManyOfItsDraftsAreVerified(t *testing.T) {
	program := withBlockDrafter()
	for _, m := range []machine{
		{knee: 40, passCost: 0.6, acceptRate: 0.95, block: 15},
		{knee: 10, passCost: 0.3, acceptRate: 0.8, block: 15},
		{knee: 3, passCost: 0.1, acceptRate: 0.8, block: 15},
		{knee: 10, passCost: 0.5, acceptRate: 0.1, block: 15},
	} {
		for _, seqs := range []int{1, 4, 32} {
			got := m.run(NewChooser(Config{Program: program, FlopsPerByte: m.knee}), seqs, 2000)
			if best := m.bestSpeedup(seqs); got < max(0.97, 0.88*best) {
				t.Errorf("%+v, %d sequences: the speedup is %.2f, and the best fixed depth gives %.2f",
					m, seqs, got, best)
			}
		}
	}
}

func TestForcedDraftsTakeTheFirstPositionsOfABlock(t *testing.T) {
	c := NewChooser(Config{Program: withBlockDrafter(), Depth: 20, FlopsPerByte: 4})
	for forced, want := range map[int]int{0: 15, 4: 11, 15: 0, 18: 0} {
		asks := []Ask{{Sequence: c.NewSequence([]int32{1}, 99, ""), MaxDrafts: 30, Forced: make([]int32, forced)}}
		c.Choose(&graph.Batch{}, asks, 99, 99)
		if a := asks[0]; len(a.HostDrafts) != forced || a.DeviceDrafts != want {
			t.Errorf("%d forced tokens gave %d host drafts and %d from the block",
				forced, len(a.HostDrafts), a.DeviceDrafts)
		}
	}
}

func TestDraftingResumesWhenTheAcceptanceRateRecovers(t *testing.T) {
	c := NewChooser(Config{Program: shape.WithDrafter(mtpDrafter), FlopsPerByte: 4})
	bad := machine{knee: 4, passCost: 0.1, acceptRate: 0}
	good := machine{knee: 4, passCost: 0.1, acceptRate: 0.9}
	bad.run(c, 1, 2000)
	good.run(c, 1, 4000)
	if got, best := good.run(c, 1, 1000), good.bestSpeedup(1); got < 0.9*best {
		t.Errorf("the speedup is %.2f, and the best fixed depth gives %.2f", got, best)
	}
}

func TestTheMTPHeadTakesOverWhileAnotherDraftersAcceptanceIsLow(t *testing.T) {
	t.Run("draft model", func(t *testing.T) {
		program := shape.WithDrafter(mtpDrafter)
		small := shape
		small.MLP = 512
		program.RecordDraftModel(small.Program())
		slices.Reverse(program.Drafters)
		checkTakeOver(t, program)
	})
	t.Run("another head", func(t *testing.T) {
		program := shape.WithDrafter(mtpDrafter)
		program.Drafters = append(program.Drafters, program.Drafters[0])
		checkTakeOver(t, program)
	})
}

func checkTakeOver(t *testing.T, program *graph.Program) {
	c := NewChooser(Config{Program: program, FlopsPerByte: 4})
	head := machine{knee: 10, passCost: 0.05, acceptRate: 0.7}
	for _, acceptRate := range []float64{0.9, 0.3, 0.9} {
		m := machine{knee: 10, passCost: 0.05, acceptRate: acceptRate, second: &head}
		m.run(c, 1, 1500)
		if got, best := m.run(c, 1, 1000), max(m.bestSpeedup(1), head.bestSpeedup(1)); got < 0.9*best {
			t.Errorf("at a rate of %v, the speedup is %.2f, and the better drafter gives %.2f", acceptRate, got, best)
		}
	}
}

func TestTheVocabularyIsTrimmedToTheLanguagesInUse(t *testing.T) {
	c := NewChooser(Config{Program: shape.WithDrafter(selfDrafter), Depth: 1, FlopsPerByte: 4})
	bandTokens := int32(graph.BandTokens(shape.Vocab))
	skipped := func(s *Sequence) graph.VocabMask {
		b := &graph.Batch{}
		c.Choose(b, []Ask{{Sequence: s, MaxDrafts: 1}}, 9, 9)
		return b.SkipVocab
	}
	generate := func(s *Sequence, token int32) {
		s.Tokens = append(s.Tokens, token)
		c.Learn(s, 0, &graph.Seq{}, &graph.SeqResult{Accepted: blankResults[:1]})
	}

	english := c.NewSequence([]int32{1}, 9999, "")
	if skip := skipped(english); skip != 0 {
		t.Errorf("bands %b are skipped before any token has been generated", skip)
	}
	for i := range int32(5000) {
		generate(english, i%(2*bandTokens))
	}
	other := c.NewSequence([]int32{1, 40 * bandTokens}, 9999, "")
	generate(other, 50*bandTokens)
	if scored := ^skipped(english); scored != 0b11 {
		t.Errorf("a sequence that uses bands 0 and 1 scores bands %b", scored)
	}
	if scored := ^skipped(other); scored != 0b11|1<<40|1<<50 {
		t.Errorf("a sequence that also uses bands 40 and 50 scores bands %b", scored)
	}
}

func TestAStepWithPrefillsGetsSuffixDrafts(t *testing.T) {
	c := NewChooser(Config{Program: shape.WithDrafter(selfDrafter), Suffix: true, FlopsPerByte: 16})
	loop := slices.Repeat([]int32{1, 2, 3, 4, 5}, 20)
	asks := []Ask{{Sequence: c.NewSequence(loop, 199, ""), MaxDrafts: 20}}
	if c.BeginStep(1, 999, true) {
		c.Choose(&graph.Batch{}, asks, 999, 999)
	}
	if got := asks[0]; len(got.HostDrafts) == 0 || got.DeviceDrafts > 0 {
		t.Errorf("a loop got the suffix drafts %v and %d from the self-drafter", got.HostDrafts, got.DeviceDrafts)
	}
}

func TestAStepWithPrefillsGetsNoSelfDraftsAndFewerMTPDrafts(t *testing.T) {
	depth := func(drafter, hasPrefill bool, seqs int) int {
		c := NewChooser(Config{Program: shape.WithDrafter(drafter), FlopsPerByte: 200})
		for i := range c.costs.drafterCorrections[0] {
			c.costs.drafterCorrections[0][i].log = -3 // a real MTP head is one layer among dozens
		}
		asks := make([]Ask, seqs)
		for i := range asks {
			asks[i] = Ask{Sequence: c.NewSequence([]int32{1}, 99, ""), MaxDrafts: 20, Seed: Seed{Made: true}}
		}
		if c.BeginStep(seqs, 999, hasPrefill) {
			c.Choose(&graph.Batch{}, asks, 999, 999)
		}
		return asks[0].DeviceDrafts
	}
	everFewer := false
	for seqs := 1; seqs <= 128; seqs++ {
		if got := depth(selfDrafter, true, seqs); got != 0 {
			t.Errorf("%d sequences: the self-drafter makes %d drafts in a step with prefills", seqs, got)
		}
		decodeOnly := depth(mtpDrafter, false, seqs)
		withPrefill := depth(mtpDrafter, true, seqs)
		if withPrefill > decodeOnly || seqs == 1 && withPrefill == 0 {
			t.Errorf("%d sequences: the MTP head makes %d drafts with prefills and %d without",
				seqs, withPrefill, decodeOnly)
		}
		everFewer = everFewer || withPrefill < decodeOnly
	}
	if !everFewer {
		t.Error("the MTP head always makes as many drafts with prefills as without")
	}
}
