package sample

import (
	"errors"
	"math"

	"lathe/internal/arith"
)

// Params are a sequence's sampling parameters. The zero value is greedy, and the zero value of each field turns that
// field off. The fields apply in the order in which they are listed.
type Params struct {
	// Bias is the request's logit_bias.
	Bias []Bias
	// RepetitionPenalty applies to tokens that occur in the prompt or the reply. It divides a positive logit and
	// multiplies a negative logit.
	RepetitionPenalty float32
	// FrequencyPenalty is subtracted from a token's logit once for each time that the token occurs in the reply.
	FrequencyPenalty float32
	// PresencePenalty is subtracted from the logit of every token that occurs in the reply.
	PresencePenalty float32
	// StopTokens are the tokens that end the reply. They cannot be sampled until the reply has MinTokens tokens.
	StopTokens []int32
	MinTokens  int

	// Temperature divides the logits. Zero means greedy sampling.
	Temperature float32
	// MinP (min-p) drops the tokens whose probability is less than this fraction of the likeliest token's.
	MinP float32
	// TopK (top-k) keeps this many of the likeliest tokens. A tie goes to the lower token id.
	TopK int
	// TopP (top-p, or nucleus sampling) keeps the fewest likeliest tokens that hold this fraction of the probability
	// left after min-p and top-k.
	TopP float32

	// Seed and Choice, together with the position and the token, determine the noise. Choice is the index of the reply
	// among a request's n replies.
	Seed   uint64
	Choice uint32
}

// Scale returns the inverse temperature, or zero for greedy sampling. A token's score is its logit, less the best
// logit, times Scale.
func (p *Params) Scale() float32 {
	if p.Temperature == 0 {
		return 0
	}
	return min(1/p.Temperature, math.MaxFloat32)
}

// Floor returns the lowest score with which a token can be sampled. This is how min-p is applied.
func (p *Params) Floor() float32 {
	if p.MinP > 0 {
		return max(MinWinningScore, float32(arith.Log(float64(p.MinP))))
	}
	return MinWinningScore
}

func (p *Params) hasTopK(vocab int) bool { return p.TopK > 0 && p.TopK < vocab }

func (p *Params) hasTopP() bool { return p.TopP != 0 && p.TopP < 1 }

// Bias is a value to add to one token's logit.
type Bias struct {
	Token int32
	Value float32
}

// Check returns an error if a parameter is outside the range in which sampling is defined.
func (p *Params) Check() error {
	between := func(v, low, high float32) bool { return v >= low && v <= high } // false for NaN
	const huge = math.MaxFloat32
	switch {
	case !between(p.Temperature, 0, huge) || !between(p.RepetitionPenalty, 0, huge):
		return errors.New("temperature and repetition_penalty must be finite and not negative")
	case !between(p.TopP, 0, 1) || !between(p.MinP, 0, 1):
		return errors.New("top_p and min_p must be from 0 to 1")
	case !between(p.FrequencyPenalty, -huge, huge) || !between(p.PresencePenalty, -huge, huge):
		return errors.New("frequency_penalty and presence_penalty must be finite")
	}
	return nil
}
