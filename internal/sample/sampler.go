// Package sample picks a token from a row of logits. It implements logit bias, penalties, masks, temperature, min-p,
// top-k, top-p and log-probabilities. The CUDA sampler must give the same bits.
//
// Sampling uses the Gumbel-max trick: the sampled token is the argmax of score plus Gumbel noise. The noise is a pure
// function of the seed, the choice's index, the position and the token. There is no generator state, so a reply does
// not depend on what else was sampled, or on how often a position was computed.
//
// For the same reason, speculative decoding needs no rejection sampling. A draft is accepted if it equals the token
// that Choose gives for the target model's logits. A drafter samples with the same noise, so the two usually agree.
package sample

import (
	"math"
	"slices"
)

// None is the token for a row in which the best allowed logit is not finite.
const None = -1

// Vector is implemented by arith.Vector, and by faster kernels that give the same bits.
type Vector interface {
	Max(x []float32) float32
	ExpSum(dst, x []float32, shift, scale float32) float32
}

// Context is what sampling depends on besides the logits and Params.
type Context struct {
	Tokens []int32 // all the tokens before the position being sampled
	Prompt int     // how many of Tokens are the prompt
	Mask   Mask    // the tokens that may be sampled, or nil for all
}

// Sampler holds the working memory of one thread. It allocates nothing after New.
type Sampler struct {
	vector     Vector
	adjusted   []float32 // logits after bias, penalties and masks
	weights    []float32 // unnormalized probabilities
	counts     []int32   // occurrences of each token; all zero between calls
	candidates []candidate
}

// BytesPerToken is the memory that a Sampler needs for each token of the vocabulary.
const BytesPerToken = 20

// New returns a sampler for rows of vocab logits.
func New(vocab int, vector Vector) *Sampler {
	return &Sampler{
		vector:     vector,
		adjusted:   make([]float32, vocab),
		weights:    make([]float32, vocab),
		counts:     make([]int32, vocab),
		candidates: make([]candidate, vocab),
	}
}

// Choose samples the next token, or returns None.
func (s *Sampler) Choose(logits []float32, p *Params, at Context) int32 {
	x := s.adjust(logits, p, at)
	best := s.vector.Max(x)
	if math.IsInf(float64(best), 0) {
		return None
	}
	if p.Temperature == 0 {
		return int32(slices.Index(x, best))
	}

	d := newDraw(x, best, p, len(at.Tokens))
	if !p.hasTopK(len(x)) && !p.hasTopP() {
		field := d.appendContenders(s.candidates[:0], p.Floor())
		winner, _ := d.winner(field, noCandidate)
		return winner.token()
	}
	field := s.filter(&d, p, p.Floor())
	return s.pickTopP(&d, field, p)
}

// DraftFloor is the lowest score that a drafter considers. The tokens that score less would be most of the work, and
// are seldom sampled.
const DraftFloor = -9

// Draft is Choose for a drafter. It never returns None. margin is the token's lead over the runner-up, in logits and
// after the noise, or zero if top-p removed the leader. A draft with a larger margin is more likely to be accepted.
func (s *Sampler) Draft(logits []float32, p *Params, at Context) (token int32, margin float32) {
	x := s.adjust(logits, p, at)
	best := s.vector.Max(x)
	if math.IsInf(float64(best), 0) {
		return 0, 0
	}
	if p.Temperature == 0 {
		i := slices.Index(x, best)
		runnerUp := max(s.vector.Max(x[:i]), s.vector.Max(x[i+1:]))
		return int32(i), best - runnerUp
	}

	d := newDraw(x, best, p, len(at.Tokens))
	field := s.filter(&d, p, max(p.Floor(), DraftFloor))
	leader, top := d.winner(field, noCandidate)
	_, runnerUp := d.winner(field, leader)
	token = s.pickTopP(&d, field, p)
	if token == leader.token() {
		margin = (top - runnerUp) * p.Temperature
	}
	return token, margin
}

// filter returns the candidates that pass top-k and score at least floor. Each test keeps some number of the likeliest
// tokens, so the two can be applied in either order.
func (s *Sampler) filter(d *draw, p *Params, floor float32) []candidate {
	if p.hasTopK(len(d.logits)) {
		field := topK(s.candidates, d.logits, p.TopK)
		return slices.DeleteFunc(field, func(c candidate) bool { return d.score(d.logits[c.token()]) < floor })
	}
	field := s.candidates[:0]
	for token, logit := range d.logits {
		if d.score(logit) >= floor {
			field = append(field, newCandidate(token, logit))
		}
	}
	return field
}

// pickTopP returns the winner among the candidates that pass top-p. It overwrites field.
//
// It avoids a sort by rejection. A winner is in the nucleus if the likelier candidates hold less than the nucleus's
// mass, and it is then the nucleus's winner too. Otherwise the nucleus lies among those likelier candidates, and the
// search repeats on them alone.
func (s *Sampler) pickTopP(d *draw, field []candidate, p *Params) int32 {
	if !p.hasTopP() {
		winner, _ := d.winner(field, noCandidate)
		return winner.token()
	}

	nucleusMass := s.nucleusMass(d, field, p)
	for {
		winner, _ := d.winner(field, noCandidate)
		field = slices.DeleteFunc(field, func(c candidate) bool { return c >= winner })
		if s.mass(field) < nucleusMass {
			return winner.token()
		}
	}
}

// nucleusMass returns the mass that top-p keeps of the candidates. It fills s.weights, which mass reads.
func (s *Sampler) nucleusMass(d *draw, field []candidate, p *Params) int64 {
	s.vector.ExpSum(s.weights, d.logits, d.best, d.scale)
	return max(1, int64(float64(s.mass(field))*float64(p.TopP)))
}

// mass sums the candidates' weights. It uses fixed point, so that the sum is the same in any order.
func (s *Sampler) mass(field []candidate) int64 {
	var total int64
	for _, c := range field {
		total += int64(s.weights[c.token()] * 0x1p40)
	}
	return total
}
