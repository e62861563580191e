package engine

import (
	"errors"
	"fmt"
	"slices"

	"lathe/internal/sample"
)

// check refuses whatever would break the step loop, and with it every other request.
func (r *Request) check(vocab, maxLen int) error {
	switch {
	case len(r.Prompt) == 0:
		return errors.New("the prompt is empty")
	case r.MaxTokens < 0 || r.MaxTokens > maxLen-len(r.Prompt):
		return fmt.Errorf("a prompt of %d tokens and a reply of %d do not fit the context of %d", len(r.Prompt), r.MaxTokens, maxLen)
	case r.Top < 0 || r.Top > sample.MaxTop:
		return fmt.Errorf("%d alternatives were asked for; the limit is %d", r.Top, sample.MaxTop)
	}
	biased := make([]int32, len(r.Sampling.Bias))
	for i, b := range r.Sampling.Bias {
		biased[i] = b.Token
	}
	for _, ids := range [][]int32{r.Prompt, r.Allowed, r.Sampling.Ends, biased} {
		if i := slices.IndexFunc(ids, func(id int32) bool { return id < 0 || int(id) >= vocab }); i >= 0 {
			return fmt.Errorf("token id %d is outside the vocabulary of %d", ids[i], vocab)
		}
	}
	return r.Sampling.Check()
}
