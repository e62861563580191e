package sample

import "lathe/internal/arith"

// Scored is a token with its log-probability, or with its logit under a LogprobsMode that reports logits.
type Scored struct {
	Token   int32
	Logprob float32
}

const (
	// UsualTopLogprobs is OpenAI's limit on the alternatives at one position, and the default of --max-logprobs.
	UsualTopLogprobs = 20
	// MaxTopLogprobs is the most alternatives that can be reported at one position. A GPU finds them one at a time, and
	// every other request in the step waits for that.
	MaxTopLogprobs = 1024
)

// LogprobsMode says what is reported as a token's log-probability, as vLLM's --logprobs-mode does. The zero value is
// raw_logprobs: the model's own distribution, before logit bias, penalties, temperature and filters.
type LogprobsMode int32

// A LogprobsMode is a set of these flags.
const (
	// Logits reports logits, without the log-softmax.
	Logits LogprobsMode = 1 << iota
	// Processed reports the distribution from which a token was sampled. It has no effect on prompt logprobs.
	Processed
)

// Score returns a token's log-probability, and fills top with the given tokens or, if there are none, with the
// likeliest tokens, best first. Tokens with a logit of -Inf are not among the likeliest. The remaining entries of top
// get the token None. Under Processed, the caller passes the result of Process as the logits.
func (s *Sampler) Score(logits []float32, mode LogprobsMode, token int32, given []int32, top []Scored) float32 {
	var best, logSum float32
	if mode&Logits == 0 {
		best = s.vector.Max(logits)
		logSum = float32(arith.Log(float64(s.vector.ExpSum(s.weights, logits, best, 1))))
	}
	score := func(t int32) Scored { return Scored{Token: t, Logprob: logits[t] - best - logSum} }

	for i := range top {
		top[i] = Scored{Token: None}
	}
	for i, t := range given {
		top[i] = score(t)
	}
	if len(given) == 0 && len(top) > 0 {
		for i, c := range topK(s.candidates, logits, len(top)) {
			top[i] = score(c.token())
		}
	}
	return score(token).Logprob
}

// Process returns the logits of the distribution that Choose samples from: adjusted, divided by the temperature, and
// -Inf for the tokens that min-p, top-k or top-p removes. As in vLLM, a greedy choice has neither a temperature nor
// those filters. Choose must have found a token for the same arguments. The result is valid until the next call of
// Choose, Draft or Process.
func (s *Sampler) Process(logits []float32, p *Params, at Context) []float32 {
	x := s.adjust(logits, p, at)
	if p.Temperature == 0 {
		return x
	}
	d := newDraw(x, s.vector.Max(x), p, len(at.Tokens))
	floor := p.Floor()
	if floor == MinWinningScore {
		floor = arith.NegInf // without min-p, a token that is too unlikely ever to be drawn still has a probability
	}
	last := noCandidate // the least likely token that top-k and top-p keep
	if p.hasTopP() {
		last = s.lastInNucleus(&d, s.filter(&d, p, p.Floor()), p)
	} else if p.hasTopK(len(x)) {
		field := topK(s.candidates, x, p.TopK)
		last = field[len(field)-1]
	}

	for token, logit := range x {
		s.adjusted[token] = arith.NegInf
		if d.score(logit) >= floor && newCandidate(token, logit) <= last {
			s.adjusted[token] = logit * d.scale
		}
	}
	return s.adjusted
}

// lastInNucleus returns the least likely candidate that passes top-p. It is a quickselect by mass, and reorders field.
func (s *Sampler) lastInNucleus(d *draw, field []candidate, p *Params) candidate {
	missing := s.nucleusMass(d, field, p)
	for round := uint64(0); len(field) > 1; round++ {
		// The result does not depend on the pivots. Random ones keep any order of the logits from being slow.
		pivot := field[d.noise.bits(round)%uint64(len(field))]
		likelier := 0
		for i, c := range field {
			if c < pivot {
				field[i], field[likelier] = field[likelier], c
				likelier++
			}
		}
		if mass := s.mass(field[:likelier]); mass >= missing {
			field = field[:likelier]
		} else {
			missing -= mass
			field = field[likelier:]
		}
	}
	return field[0]
}
