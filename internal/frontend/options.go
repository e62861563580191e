package frontend

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"strings"
	"sync/atomic"

	"lathe/internal/engine"
	"lathe/internal/frontend/apierror"
	"lathe/internal/frontend/wire"
	"lathe/internal/sample"
)

// RequestOptions are the sampling and serving fields that every dialect takes, under OpenAI's and vLLM's names. A field
// is a pointer if its default is not its zero value.
type RequestOptions struct {
	Model     string    `json:"model"`
	N         *wire.Int `json:"n"`
	MaxTokens *wire.Int `json:"max_tokens"`
	// MaxCompletionTokens overrides MaxTokens.
	MaxCompletionTokens *wire.Int `json:"max_completion_tokens"`
	MinTokens           wire.Int  `json:"min_tokens"`

	Temperature       *float64          `json:"temperature"`
	TopK              *wire.Int         `json:"top_k"`
	TopP              *float64          `json:"top_p"`
	MinP              *float64          `json:"min_p"`
	RepetitionPenalty *float64          `json:"repetition_penalty"`
	FrequencyPenalty  float64           `json:"frequency_penalty"`
	PresencePenalty   float64           `json:"presence_penalty"`
	LogitBias         map[int32]float64 `json:"logit_bias"`
	AllowedTokenIDs   wire.TokenIDs     `json:"allowed_token_ids"`
	BadWords          []string          `json:"bad_words"`
	Seed              *wire.Int         `json:"seed"`
	FormatFields

	Truncate       *wire.Int `json:"truncate_prompt_tokens"`
	TruncationSide string    `json:"truncation_side"`

	Stop         StopList      `json:"stop"`
	StopTokenIDs wire.TokenIDs `json:"stop_token_ids"`
	IgnoreEOS    bool          `json:"ignore_eos"`
	IncludeStop  bool          `json:"include_stop_str_in_output"`
	SkipSpecial  *bool         `json:"skip_special_tokens"`

	Echo            bool          `json:"echo"`
	PromptLogprobs  *wire.Int     `json:"prompt_logprobs"`
	ScoreStart      *wire.Int     `json:"prompt_logprob_start"`
	LogprobTokenIDs wire.TokenIDs `json:"logprob_token_ids"`
	ExpertsStart    wire.Int      `json:"routed_experts_prompt_start"`
	ReturnTokenIDs  bool          `json:"return_token_ids"`
	TokensAsIDs     *bool         `json:"return_tokens_as_token_ids"`
	CacheSalt       string        `json:"cache_salt"`
	PromptCacheKey  string        `json:"prompt_cache_key"`
	Priority        wire.Int      `json:"priority"`
	RequestID       string        `json:"request_id"`

	Stream        bool `json:"stream"`
	StreamOptions struct {
		IncludeUsage    bool `json:"include_usage"`
		ContinuousUsage bool `json:"continuous_usage_stats"`
	} `json:"stream_options"`
}

// A StopList is the stop field, which is one string or an array of strings.
type StopList []string

// Forms lists the accepted JSON forms, for error messages.
func (StopList) Forms() string { return "a string or an array of strings" }

// UnmarshalJSON implements json.Unmarshaler.
func (s *StopList) UnmarshalJSON(data []byte) error {
	if data[0] == '"' {
		*s = make(StopList, 1)
		return wire.DecodeAs[StopList](data, &(*s)[0])
	}
	return wire.DecodeAs[StopList](data, (*[]string)(s))
}

// Check holds the stop strings from the field param to their limits.
func (s StopList) Check(param string) error {
	switch {
	case len(s) > maxStops:
		return apierror.Invalid(param, "may hold at most %d strings", maxStops)
	case slices.ContainsFunc(s, func(stop string) bool { return stop == "" || len(stop) > maxStopBytes }):
		return apierror.Invalid(param, "must hold strings of 1 to %d bytes", maxStopBytes)
	}
	return nil
}

// NewRequest checks the options and returns a request that has no prompts yet. own is the response format from a field
// that only this dialect has, or nil.
func (o *RequestOptions) NewRequest(fe *Frontend, own *ResponseFormat) (req *Request, err error) {
	if err := o.check(fe); err != nil {
		return nil, err
	}
	req = &Request{
		Frontend: fe, ID: o.RequestID, N: int(wire.ValueOr(o.N, 1)), fingerprint: new(atomic.Pointer[string]),
		truncation: truncation{int(wire.ValueOr(o.Truncate, 0)), o.TruncationSide == "right"},
		EngineRequest: engine.Request{
			Sampling:     o.sampling(fe),
			Allowed:      sortedSet(o.AllowedTokenIDs),
			ScorePrompt:  o.PromptLogprobs != nil,
			TopLogprobs:  int(wire.ValueOr(o.PromptLogprobs, 0)),
			ScoreStart:   int(wire.ValueOr(o.ScoreStart, 0)),
			LogprobsMode: fe.Logprobs.Mode,
			Salt:         o.CacheSalt,
			Priority:     int(o.Priority),
			CacheKey:     o.PromptCacheKey,
		},
		stopTokens:  sortedSet(o.StopTokenIDs),
		includeStop: o.IncludeStop,
		skipSpecial: wire.ValueOr(o.SkipSpecial, true),
	}
	for _, stop := range o.Stop {
		req.stops = append(req.stops, newStopString(stop))
	}
	r := &req.EngineRequest
	continues := func(id int32) bool {
		_, ends := slices.BinarySearch(r.Sampling.StopTokens, id)
		return !ends
	}
	if o.MinTokens > 0 && len(r.Allowed) > 0 && !slices.ContainsFunc(r.Allowed, continues) {
		return nil, apierror.Invalid("min_tokens", "cannot be met: every one of allowed_token_ids ends the reply")
	}
	req.constraints.BadWords, err = fe.tokenizeBadWords(o.BadWords)
	if err != nil {
		return nil, err
	}
	req.ResponseFormat, err = o.responseFormat(own)
	return req, err
}

// NewSingleChoiceRequest is NewRequest for a dialect whose reply has one choice, with no echo or prompt
// log-probabilities.
func (o *RequestOptions) NewSingleChoiceRequest(fe *Frontend, own *ResponseFormat) (*Request, error) {
	switch {
	case wire.ValueOr(o.N, 1) != 1:
		return nil, apierror.Unsupported("n", "must be 1 on this route")
	case o.Echo:
		return nil, apierror.Unsupported("echo", "is not supported on this route")
	case o.PromptLogprobs != nil:
		return nil, apierror.Unsupported("prompt_logprobs", "is not supported on this route")
	case len(o.LogprobTokenIDs) > 0:
		return nil, apierror.Unsupported("logprob_token_ids", "is not supported on this route")
	}
	return o.NewRequest(fe, own)
}

func (o *RequestOptions) check(fe *Frontend) error {
	err := cmp.Or(
		fe.CheckModelName(o.Model),
		wire.CheckRange("n", o.N, 1, maxN),
		wire.CheckRange("min_tokens", &o.MinTokens, 0, wire.Int(fe.MaxLen)),
		wire.CheckRange("priority", &o.Priority, -math.MaxInt, math.MaxInt),
		wire.CheckRange("temperature", o.Temperature, 0, 2),
		wire.CheckRange("top_k", o.TopK, -1, math.MaxInt),
		wire.CheckRange("top_p", o.TopP, 0, 1),
		wire.CheckRange("min_p", o.MinP, 0, 1),
		// Far outside these bounds, a penalized logit would overflow.
		wire.CheckRange("repetition_penalty", o.RepetitionPenalty, 0.001, 1000),
		wire.CheckRange("frequency_penalty", &o.FrequencyPenalty, -2, 2),
		wire.CheckRange("presence_penalty", &o.PresencePenalty, -2, 2),
		fe.CheckTopLogprobs("prompt_logprobs", o.PromptLogprobs),
		wire.CheckRange("prompt_logprob_start", o.ScoreStart, 0, wire.Int(fe.MaxLen)),
		wire.CheckRange("truncate_prompt_tokens", o.Truncate, -1, wire.Int(fe.MaxLen)),
		fe.CheckTokenIDs("logit_bias", slices.Collect(maps.Keys(o.LogitBias))),
		fe.CheckTokenIDs("allowed_token_ids", o.AllowedTokenIDs),
		fe.CheckTokenIDs("stop_token_ids", o.StopTokenIDs),
		o.Stop.Check("stop"),
	)
	switch {
	case err != nil:
		return err
	case o.AllowedTokenIDs != nil && len(o.AllowedTokenIDs) == 0:
		return apierror.Invalid("allowed_token_ids", "must not be empty")
	case len(o.CacheSalt) > maxSaltBytes:
		return apierror.Invalid("cache_salt", "may have at most %d bytes", maxSaltBytes)
	case len(o.PromptCacheKey) > maxSaltBytes:
		return apierror.Invalid("prompt_cache_key", "may have at most %d bytes", maxSaltBytes)
	case !ValidRequestID(o.RequestID):
		return apierror.Invalid("request_id",
			"may have at most %d printable ASCII characters, and no spaces", maxIDBytes)
	case wire.ValueOr(o.Truncate, 1) == 0:
		return apierror.Invalid("truncate_prompt_tokens", "must be at least 1, or -1 for as many as fit")
	case !slices.Contains([]string{"", "left", "right"}, o.TruncationSide):
		return apierror.Invalid("truncation_side", "must be left or right")
	case o.Stream && o.PromptLogprobs != nil:
		return apierror.Invalid("prompt_logprobs", "cannot be streamed")
	}
	return nil
}

func (o *RequestOptions) sampling(fe *Frontend) sample.Params {
	d := fe.Defaults
	p := sample.Params{
		RepetitionPenalty: float32(wire.ValueOr(o.RepetitionPenalty, float64(d.RepetitionPenalty))),
		FrequencyPenalty:  float32(o.FrequencyPenalty),
		PresencePenalty:   float32(o.PresencePenalty),
		MinTokens:         int(o.MinTokens),
		Temperature:       float32(wire.ValueOr(o.Temperature, float64(d.Temperature))),
		MinP:              float32(wire.ValueOr(o.MinP, float64(d.MinP))),
		TopK:              min(max(int(wire.ValueOr(o.TopK, wire.Int(d.TopK))), 0), fe.Vocab),
		TopP:              float32(wire.ValueOr(o.TopP, float64(d.TopP))),
		Seed:              randomSeed(),
	}
	// Dividing by a lower temperature could overflow, and would almost always pick the most likely token anyway.
	if p.Temperature < 1e-5 {
		p.Temperature = 0
	}
	// A top_p of zero keeps one token, but the sampler reads zero as no filter.
	if o.TopP != nil && p.TopP == 0 {
		p.TopK = 1
	}
	// In vLLM and llama.cpp, and so for their clients, a seed of -1 means a random seed.
	if seed := wire.ValueOr(o.Seed, -1); seed != -1 {
		p.Seed = uint64(seed)
	}
	for _, id := range slices.Sorted(maps.Keys(o.LogitBias)) {
		p.Bias = append(p.Bias, sample.Bias{Token: id, Value: float32(min(max(o.LogitBias[id], -100), 100))})
	}
	if o.IgnoreEOS {
		d.StopTokens = nil
	}
	p.StopTokens = sortedSet(slices.Concat(d.StopTokens, o.StopTokenIDs))
	return p
}

// A LimitField is a request field that may limit the reply's length. Tokens is nil if the field is absent.
type LimitField struct {
	Param  string
	Tokens *wire.Int
}

// ReplyLimit returns the limit that the request sets on its reply, or else fallback. The dialect's own fields override
// the shared fields.
func (o *RequestOptions) ReplyLimit(fallback int, own ...LimitField) (ReplyLimit, error) {
	for _, f := range append(own, LimitField{"max_completion_tokens", o.MaxCompletionTokens},
		LimitField{"max_tokens", o.MaxTokens}) {
		switch {
		case f.Tokens == nil:
		case *f.Tokens < 0 || *f.Tokens == 0 && !o.Echo && o.PromptLogprobs == nil:
			return ReplyLimit{}, apierror.Invalid(f.Param,
				"must be at least 1, or 0 in a completion with echo or prompt_logprobs")
		default:
			return ReplyLimit{int(*f.Tokens), f.Param}, nil
		}
	}
	return ReplyLimit{Tokens: fallback}, nil
}

// sortedSet sorts ids in place and returns a copy without duplicates. The copy is no longer than the vocabulary, and
// does not keep the original's memory alive.
func sortedSet(ids []int32) []int32 {
	slices.Sort(ids)
	return slices.Clone(slices.Compact(ids))
}

// ValidRequestID reports whether a client's request id is safe to put in a header and in the log.
func ValidRequestID(id string) bool {
	return len(id) <= maxIDBytes && !strings.ContainsFunc(id, func(r rune) bool { return r <= ' ' || r > '~' })
}
