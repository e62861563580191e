package frontend

import (
	"cmp"
	"slices"

	"lathe/internal/frontend/apierror"
	"lathe/internal/frontend/wire"
	"lathe/internal/sample"
)

// maxLogprobTokens bounds logprob_token_ids, as in vLLM. --max-logprobs does not apply to that field.
const maxLogprobTokens = 256

// LogprobsConfig holds the server's settings for log-probabilities. The zero value has the defaults.
type LogprobsConfig struct {
	Mode sample.LogprobsMode
	// Max, if set, is the most alternatives that a request may ask for, in place of sample.UsualTopLogprobs.
	Max *int
	// TokensAsIDs is the default of a request's return_tokens_as_token_ids.
	TokensAsIDs bool
}

// CheckTopLogprobs checks the field param, which asks for a number of alternatives. count is nil if the field is
// absent.
func (fe *Frontend) CheckTopLogprobs(param string, count *wire.Int) error {
	limit := wire.ValueOr(fe.Logprobs.Max, sample.UsualTopLogprobs)
	if n := wire.ValueOr(count, 0); n < 0 || n > wire.Int(limit) {
		return apierror.Invalid(param, "must be between 0 and %d, which is the server's --max-logprobs", limit)
	}
	return nil
}

// WantLogprobs asks for the replies' log-probabilities, each with some alternatives. Those are the tokens in ids, which
// is the field logprob_token_ids, or else the top likeliest tokens. It returns the number of alternatives.
func (req *Request) WantLogprobs(top int, ids []int32) (alternatives int, err error) {
	const param = "logprob_token_ids"
	if len(ids) > maxLogprobTokens {
		return 0, apierror.Invalid(param, "may hold at most %d token ids", maxLogprobTokens)
	}
	r := &req.EngineRequest
	for _, id := range ids {
		if !slices.Contains(r.LogprobTokens, id) {
			r.LogprobTokens = append(r.LogprobTokens, id)
		}
	}
	alternatives = cmp.Or(len(r.LogprobTokens), top)
	r.Logprobs = true
	r.TopLogprobs = max(r.TopLogprobs, top, alternatives)
	return alternatives, req.Frontend.CheckTokenIDs(param, ids)
}
