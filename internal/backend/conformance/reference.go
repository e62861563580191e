package conformance

import (
	"math"
	"slices"

	"lathe/internal/arith"
	"lathe/internal/graph"
	"lathe/internal/sample"
)

// These are the errors allowed to a back end with TensorCores, as fractions of the distance from the mean logit to the
// largest one. Rounding to BF16 causes about a quarter of each.
const (
	largestError = 0.02
	meanError    = 0.004
)

// exact reports whether the back end must give the reference's bits.
func (s *suite) exact() bool { return !s.TensorCores || s.Cache == arith.F32 }

func (s *suite) matchesReference() {
	d := s.device(s.Reference)
	for i, k := range s.tasks {
		got := s.plain[i]
		for j, result := range got {
			mask := k.masks[j+1]
			switch {
			case j+1 < k.open.Prompt && result.Token != k.open.Tokens[j+1]:
				fail("result %d does not score the prompt's next token", j)
			case !(result.Logprob < 0) || math.IsInf(float64(result.Logprob), 0):
				fail("result %d has log-probability %v", j, result.Logprob)
			case mask != nil && mask[result.Token/32]>>(result.Token%32)&1 == 0:
				fail("result %d is outside its mask", j)
			}
		}
		if s.exact() {
			same(got, d.finish(d.start(k), maxChunk))
			continue
		}
		// The smallest difference can change a sampled token, so the reference scores the back end's reply instead of
		// sampling its own.
		forced := *k
		forced.open.Tokens = slices.Clone(k.open.Tokens)
		for _, result := range got[k.open.Prompt-1:] {
			forced.open.Tokens = append(forced.open.Tokens, result.Token)
		}
		want := d.finish(d.start(&forced), maxChunk)
		if !s.chooses() {
			s.near(got, want, 1)
			continue
		}
		s.near(got, want, 0.5)
		if i == 0 {
			s.matchesWithForcedChoices(&forced)
		}
	}
}

// chooses reports whether the program chooses experts or tokens.
func (s *suite) chooses() bool {
	return s.Shape.Sinks || s.Shape.Family != Dense && s.Shape.Family != Mixed
}

func (s *suite) matchesWithForcedChoices(k *task) {
	p := s.Shape.Program()
	run := func(compile Compile) []graph.Result {
		d := s.deviceFor(compile, p)
		return d.finish(d.start(k), maxChunk)
	}
	choices := RecordChoices(p, k.open.Limit)
	share := 1.
	if s.Unsharded == nil {
		run(s.Reference)
	} else {
		run(s.Unsharded)
		if s.Shape.Family == Latent {
			share = 0.9 // its ranks select their own tokens
		}
	}
	must(choices.Force())
	s.near(run(s.Compile), run(s.Reference), share)
}

// near fails unless the log-probabilities differ by no more than rounding explains. It judges the given share of
// the results, and leaves out the worst, which a flipped choice may have moved.
func (s *suite) near(got, want []graph.Result, share float64) {
	var mean, spread float64
	var ownDiffs, diffs []float64
	for i := range got {
		diff := math.Abs(float64(got[i].Logprob - want[i].Logprob))
		ownDiffs = append(ownDiffs, diff)
		for j, top := range got[i].Top {
			diff = max(diff, math.Abs(float64(top.Logprob-want[i].Top[j].Logprob)))
		}
		diffs = append(diffs, diff)
		spread += (float64(want[i].Top[0].Logprob) + math.Log(float64(s.Shape.Vocab))) / float64(len(got))
	}
	slices.Sort(diffs)
	slices.Sort(ownDiffs)
	judged := int(share * float64(len(got)))
	largest := diffs[judged-1]
	for _, diff := range ownDiffs[:judged] {
		mean += diff / float64(judged)
	}
	if s.Shape.DType == arith.F16 || s.Shape.DType == arith.F32 {
		spread /= 5 // only attention rounds to BF16
	}
	if !(largest <= largestError*spread && mean <= meanError*spread) {
		fail("%d log-probabilities are off by up to %.2g, and by %.2g on average; their spread is %.2g",
			judged, largest, mean, spread)
	}
}

// sampling tries every sampling parameter, in batches, on logits that a logit bias makes uneven. If the back end's
// logits are only close to the reference's, the bias is so large that it alone decides.
func (s *suite) sampling() {
	const rounds, reply = 12, 6
	got := s.device(s.Compile)
	want := s.device(s.Reference)
	for range rounds {
		var tasks []*task
		for range s.limits.Slots {
			k := newTask(s.rng, s.Shape, 3, reply)
			k.open.Sampling = s.randomParams()
			k.open.Logprobs = s.exact() && s.rng.IntN(2) == 0
			k.open.TopLogprobs = s.rng.IntN(sample.UsualTopLogprobs)
			s.varyLogprobs(&k.open)
			if len(tasks) == 0 { // in the first task, top-k is the only filter
				p := &k.open.Sampling
				p.Temperature = 4 * s.unit()
				p.TopK = 1 + s.rng.IntN(2)
				p.TopP = 0
				p.MinP = 0
			}
			tasks = append(tasks, k)
		}
		results := func(d *device) (all []graph.Result) {
			d.slots = 0
			var cursors []*cursor
			for _, k := range tasks {
				cursors = append(cursors, d.start(k))
			}
			for !cursors[0].done() {
				b := &graph.Batch{}
				for _, c := range cursors {
					b.Seqs = append(b.Seqs, c.next(maxChunk))
				}
				d.run([]*graph.Batch{b}, cursors...)
			}
			for _, c := range cursors {
				all = append(all, c.results...)
			}
			return all
		}
		same(results(got), results(want))
	}
}

// varyLogprobs picks a mode, and at times asks for many alternatives or for given ones.
func (s *suite) varyLogprobs(open *graph.Open) {
	open.LogprobsMode = sample.LogprobsMode(s.rng.IntN(int(sample.Logits|sample.Processed) + 1))
	switch s.rng.IntN(4) {
	case 0:
		open.TopLogprobs *= 8
	case 1:
		for range s.rng.IntN(open.TopLogprobs + 1) {
			open.LogprobTokens = append(open.LogprobTokens, s.rng.Int32N(int32(s.Shape.Vocab)))
		}
	}
}

// unit returns the scale of the parameters that add to the logits or divide them.
func (s *suite) unit() float32 {
	if s.exact() {
		return 1
	}
	return 1 << 30
}

func (s *suite) randomParams() sample.Params {
	pick := func(values ...float32) float32 { return values[s.rng.IntN(len(values))] }
	token := func() int32 { return s.rng.Int32N(int32(s.Shape.Vocab)) }
	unit := s.unit()
	p := sample.Params{
		Temperature: unit * pick(0, 0.3, 1, 4, 4), MinP: pick(0, 0, 0, 0.05, 1), TopP: pick(0, 0, 0.3, 0.9, 1),
		TopK:              int(pick(0, 0, 1, 2, 3, 20, 40, 5000)),
		RepetitionPenalty: pick(0, 1.5, 0.5), FrequencyPenalty: unit * pick(0, 0.7),
		PresencePenalty: unit * pick(0, -0.4),
		StopTokens:      []int32{token(), token()}, MinTokens: s.rng.IntN(4), Seed: s.rng.Uint64(),
		Choice: s.rng.Uint32N(3),
	}
	if !s.exact() || s.rng.IntN(4) > 0 {
		for _, t := range s.rng.Perm(s.Shape.Vocab) {
			value := unit * (float32(s.rng.IntN(12)) - 5.5) // so that many tokens tie
			p.Bias = append(p.Bias, sample.Bias{Token: int32(t), Value: value})
		}
		p.Bias = append(p.Bias, sample.Bias{Token: p.StopTokens[0], Value: 3 * unit},
			sample.Bias{Token: token(), Value: arith.NegInf})
	}
	return p
}
