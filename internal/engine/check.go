package engine

import (
	"errors"
	"fmt"

	"lathe/internal/sample"
)

// check refuses any request that would break the step loop, and with it every other request.
func (r *Request) check(c *Config) error {
	switch {
	case len(r.Prompt) == 0:
		return errors.New("the prompt is empty")
	case r.MaxTokens < 0 || r.MaxTokens > c.MaxLen-len(r.Prompt):
		return fmt.Errorf("a prompt of %d tokens and a reply of %d do not fit the context of %d tokens",
			len(r.Prompt), r.MaxTokens, c.MaxLen)
	case r.TopLogprobs < 0 || r.TopLogprobs > sample.MaxTopLogprobs:
		return fmt.Errorf("%d top logprobs were asked for; the limit is %d", r.TopLogprobs, sample.MaxTopLogprobs)
	case len(r.LogprobTokens) > r.TopLogprobs:
		return fmt.Errorf("%d logprob tokens do not fit in %d top logprobs", len(r.LogprobTokens), r.TopLogprobs)
	case r.Experts && c.Experts == nil:
		return errors.New("the engine does not report routed experts")
	case r.ExpertsStart < 0:
		return errors.New("the routed experts cannot start before the prompt")
	case r.ScoreStart < 0 || r.ScoreStart >= len(r.Prompt):
		return fmt.Errorf("scoring cannot start at token %d of a prompt of %d", r.ScoreStart, len(r.Prompt))
	}
	if err := r.checkTokenIDs(c.Program.Vocab()); err != nil {
		return err
	}
	if err := r.Sampling.Check(); err != nil {
		return err
	}
	return r.checkImages(c.Vision)
}

func (r *Request) checkTokenIDs(vocab int) error {
	biased := make([]int32, len(r.Sampling.Bias))
	for i, b := range r.Sampling.Bias {
		biased[i] = b.Token
	}
	for _, ids := range [][]int32{r.Prompt, r.Allowed, r.LogprobTokens, r.Sampling.StopTokens, biased} {
		for _, id := range ids {
			if id < 0 || int(id) >= vocab {
				return fmt.Errorf("token id %d is outside the vocabulary of %d", id, vocab)
			}
		}
	}
	return nil
}

func (r *Request) checkImages(v *Vision) error {
	if len(r.Images) == 0 {
		return nil
	}
	if v == nil {
		return errors.New("the model takes no images")
	}
	// The tower's context is counted in patches, and a token is a square of patches.
	maxTokens := v.Limits.Context / v.Program.Tower.Side / v.Program.Tower.Side
	previousEnd := 0
	for i, image := range r.Images {
		rows, columns := image.Grid()
		if rows < 1 || columns < 1 || rows > maxTokens/columns {
			return fmt.Errorf("image %d has %d by %d tokens; it must have from 1 to %d in all",
				i+1, rows, columns, maxTokens)
		}
		if image.At < previousEnd || image.At > len(r.Prompt)-rows*columns {
			return fmt.Errorf("image %d overlaps another, or lies outside the prompt", i+1)
		}
		previousEnd = image.At + rows*columns
	}
	return nil
}
