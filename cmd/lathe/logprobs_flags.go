package main

import (
	"errors"

	"lathe/internal/frontend"
	"lathe/internal/sample"
)

type logprobsFlags struct {
	LogprobsMode              string `default:"raw_logprobs" enum:"raw_logprobs,processed_logprobs,raw_logits,processed_logits" help:"One of ${enum}; processed means after penalties, temperature, top-k and top-p."`
	MaxLogprobs               int    `default:"20" help:"Max alternatives that a request may ask for at each token; -1, or more than 1024, means 1024."`
	ReturnTokensAsTokenIDs    bool   `name:"return-tokens-as-token-ids" help:"Name the tokens in logprobs as token_id:N, unless a request says otherwise."`
	EnableReturnRoutedExperts bool   `help:"Return the experts that an MoE model chose for each token, in unstreamed replies."`
}

var logprobsModes = map[string]sample.LogprobsMode{
	"raw_logprobs":       0,
	"processed_logprobs": sample.Processed,
	"raw_logits":         sample.Logits,
	"processed_logits":   sample.Processed | sample.Logits,
}

func (f *logprobsFlags) checkLogprobs() error {
	if f.MaxLogprobs < -1 {
		return errors.New("--max-logprobs must be at least 0, or -1 for as many as possible")
	}
	return nil
}

func (f *logprobsFlags) logprobsConfig() frontend.LogprobsConfig {
	limit := min(f.MaxLogprobs, sample.MaxTopLogprobs)
	if limit == -1 {
		limit = sample.MaxTopLogprobs
	}
	return frontend.LogprobsConfig{Mode: logprobsModes[f.LogprobsMode], Max: &limit,
		TokensAsIDs: f.ReturnTokensAsTokenIDs}
}

// replySettings returns the settings that enter the fingerprint. --max-logprobs only refuses requests, so it is left
// out. The routed experts enter it as part of the model's program.
func (f *logprobsFlags) replySettings() any {
	settings := f.logprobsConfig()
	settings.Max = nil
	if settings == (frontend.LogprobsConfig{}) {
		return nil // so that the defaults add nothing to the fingerprint
	}
	return settings
}
