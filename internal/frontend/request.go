package frontend

import (
	"slices"
	"sync/atomic"

	"lathe/internal/chat/reply"
	"lathe/internal/engine"
	"lathe/internal/frontend/apierror"
	"lathe/internal/frontend/membudget"
	"lathe/internal/grammar/guide"
)

// A Request asks for N choices for each of its prompts. Every dialect translates its own request to a Request.
type Request struct {
	Frontend     *Frontend
	ID           string // the request_id field, if the client set it
	Prompts      []Prompt
	N            int
	PromptTokens int // summed over all choices
	truncation   truncation
	// EngineRequest holds what all choices share: everything but Prompt, MaxTokens, Guide and Sampling.Choice.
	EngineRequest engine.Request
	// images are the conversation's images, until DecodeImages moves them to EngineRequest.
	images []*image

	stops       []stopString
	stopTokens  []int32 // the client's stop_token_ids, sorted
	includeStop bool    // keep the stop string or token in the text
	skipSpecial bool

	// constraints have no grammar until Submit compiles grammarSource, which is nil if the replies need no grammar.
	constraints   guide.Rules
	grammarSource *grammarSource
	// ResponseFormat is the structured output that the client asked for, or nil.
	ResponseFormat *ResponseFormat
	// plan makes the parsers for a chat's replies. markerIDs are the special tokens that those parsers must see.
	plan      *reply.Plan
	markerIDs []int32

	// These three are for Replay and PartID. A keep-alive reads the fingerprint on another goroutine.
	fingerprint  *atomic.Pointer[string]
	templateDate string
	promptsHash  []byte

	// RetainedBytes is memory that the dialect holds until the reply is sent, such as echoed prompts. Set it before
	// Admit.
	RetainedBytes int
	// imageBytes is the size of the image files, which EngineRequest.Images keep in memory.
	imageBytes int
	// toolBytes is the size of the tools' definitions, of which plan keeps a copy.
	toolBytes int
	// memory is nil until Admit is called.
	memory *membudget.Reservation
}

// NumChoices returns the number of choices for all prompts together.
func (req *Request) NumChoices() int { return len(req.Prompts) * req.N }

// PromptOf returns the prompt that a choice continues.
func (req *Request) PromptOf(choice int) Prompt { return req.Prompts[choice/req.N] }

// isFirstChoice reports whether a choice is the first for its prompt.
func (req *Request) isFirstChoice(choice int) bool { return choice%req.N == 0 }

// AddText tokenizes a prompt and adds it.
func (req *Request) AddText(param, text string, addSpecial bool, limit ReplyLimit) error {
	ids, err := req.encode(param, text, addSpecial)
	if err != nil {
		return err
	}
	return req.AddPrompt(param, ids, limit)
}

func (req *Request) encode(param, text string, addSpecial bool) ([]int32, error) {
	if err := req.checkTextSize(param, text); err != nil {
		return nil, err
	}
	return req.Frontend.memo.Encode(text, req.EngineRequest.Salt, addSpecial), nil
}

// checkTextSize refuses a prompt whose size in bytes shows that it cannot fit, without tokenizing it.
func (req *Request) checkTextSize(param, text string) error {
	fe := req.Frontend
	if minTokens := len(text) / fe.Tokenizer.MaxTokenBytes(); minTokens > fe.MaxLen && !req.Truncates() {
		return fe.overflowError(param, minTokens, "the prompt has more than %d", fe.MaxLen)
	}
	return nil
}

// addLayout adds a prompt that may have images.
func (req *Request) addLayout(param string, l *promptLayout, limit ReplyLimit) error {
	fe := req.Frontend
	if keep := req.truncation.maxTokens(fe.MaxLen, limit); keep > 0 && l.tokens() > keep {
		l.truncate(keep, req.truncation.keepFirst)
	}
	if tokens := l.tokens(); tokens > fe.MaxLen && len(l.images) > 0 {
		return fe.overflowError(param, tokens, "the prompt has %d, of which images take %d", tokens,
			tokens-len(l.ids)+len(l.images))
	}
	if err := req.AddPrompt(param, l.expand(), limit); err != nil {
		return err
	}
	req.images = l.images
	for _, im := range l.images {
		req.imageBytes += len(im.file)
	}
	return nil
}

// AddPrompt checks the token ids from the field param, and adds them as a prompt.
func (req *Request) AddPrompt(param string, ids []int32, limit ReplyLimit) error {
	p, err := req.Frontend.fitPrompt(param, req.truncation.apply(ids, req.Frontend.MaxLen, limit), limit)
	if err != nil {
		return err
	}
	// The ids were built by appending, and their spare capacity would stay in memory as long as the request.
	if cap(p.IDs) > len(p.IDs)+len(p.IDs)/16 {
		p.IDs = slices.Clone(p.IDs)
	}
	req.Prompts = append(req.Prompts, p)
	req.PromptTokens += req.N * len(p.IDs)
	switch r := &req.EngineRequest; {
	case r.Sampling.MinTokens > p.maxTokens:
		return apierror.Invalid("min_tokens", "exceeds the reply's limit of %d tokens", p.maxTokens)
	case req.PromptTokens > maxRequestTokens:
		return apierror.Invalid(param, "is too long: its tokens times n may be at most %d", maxRequestTokens)
	case r.ExpertsStart > len(p.IDs):
		return apierror.Invalid("routed_experts_prompt_start", "exceeds the prompt's %d tokens", len(p.IDs))
	case r.ScoreStart > 0 && !r.ScorePrompt:
		return apierror.Invalid("prompt_logprob_start", "needs prompt_logprobs, or echo and logprobs in a completion")
	case r.ScoreStart > 0 && r.ScoreStart >= len(p.IDs)-1:
		return apierror.Invalid("prompt_logprob_start",
			"must be less than %d, so that a token of this %d-token prompt is scored", len(p.IDs)-1, len(p.IDs))
	case r.ScorePrompt && (req.PromptTokens-req.NumChoices()*r.ScoreStart)*(r.TopLogprobs+1) > maxScores:
		return apierror.Invalid(param,
			"is too long to score: tokens times n times (alternatives + 1) may be at most %d", maxScores)
	}
	return nil
}

// EnforceResponseFormat constrains the replies of a request without a conversation to its response format, if it has
// one. For a conversation, AddChat does this.
func (req *Request) EnforceResponseFormat() error {
	if req.ResponseFormat == nil {
		return nil
	}
	return req.setGrammar(req.ResponseFormat.param, req.ResponseFormat.expr)
}

// Truncates reports whether the client has set truncate_prompt_tokens.
func (req *Request) Truncates() bool { return req.truncation.tokens != 0 }
