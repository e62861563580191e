package engine

import (
	"context"
	"errors"
	"time"

	"lathe/internal/sample"
	"lathe/internal/sched"
)

// Request asks for one reply. The engine keeps the request's slices until the reply ends, and never modifies them.
type Request struct {
	Prompt []int32
	// Images are in the order in which they occur in the prompt.
	Images []PromptImage
	// MaxTokens bounds the reply. Zero generates nothing, which is useful with ScorePrompt.
	MaxTokens int
	Sampling  sample.Params
	// Allowed, if not empty, lists the only tokens that may be sampled.
	Allowed []int32
	// Guide, if set, supplies a mask for each position, in place of Allowed. Requests cannot share a Guide.
	Guide Guide
	// Logprobs asks for each reply token's log-probability, and for those of the TopLogprobs likeliest tokens there.
	Logprobs    bool
	TopLogprobs int
	// LogprobTokens, if not empty, replace the likeliest tokens in the reply. There may be at most TopLogprobs of them.
	LogprobTokens []int32
	LogprobsMode  sample.LogprobsMode
	// ScorePrompt asks for prompt logprobs: the same figures for every token after Prompt[ScoreStart]. It implies
	// Logprobs. The tokens before that one may come from the prefix cache.
	ScorePrompt bool
	ScoreStart  int
	// Experts asks for the routed experts of every token from Prompt[ExpertsStart] on. It needs Config.Experts.
	Experts      bool
	ExpertsStart int
	// Salt is the cache salt. Only requests with the same salt share cached prefixes, images and suffix drafts.
	Salt string
	// Priority orders the queue, lowest first.
	Priority int
	// CacheKey, if set, is a hint that requests with the same key are turns of one conversation.
	CacheKey string
	// StablePrefixLen, if not zero, is how many of the prompt's tokens the next turn's prompt will start with.
	StablePrefixLen int
	// Backlog, if set, is called with each change in the memory, in bytes, of the results that the reader has not
	// finished with. The step loop calls Backlog, so it must not block.
	Backlog func(bytes int)
}

// scoredTokens returns how many of the prompt's tokens get prompt logprobs.
func (r *Request) scoredTokens() int {
	if !r.ScorePrompt {
		return 0
	}
	return len(r.Prompt) - 1 - r.ScoreStart
}

// A PromptImage is an image with its position in a prompt. The image's embeddings replace those of the placeholder
// tokens from At on, one for each cell of its grid.
type PromptImage struct {
	At int
	Image
}

// An Image is an input for a vision tower. It never changes, so requests may share it.
type Image interface {
	// Digest differs between any two images whose grids or patches differ.
	Digest() [32]byte
	// Grid returns the image's size in tokens.
	Grid() (rows, columns int)
	// Open preprocesses the image. It may be slow, and fails only if ctx ends. The function that it returns writes the
	// tower's input for patch n. The patches of one token are consecutive, in row-major order.
	Open(ctx context.Context) (patch func(dst []float32, n int), err error)
}

// A Guide gives the mask for each position of a reply, as structured output needs. After Start, only the step loop
// calls it.
type Guide interface {
	sched.Guide
	// Start is called before any other method. If the guide reports that a mask is not ready, it must call wake
	// when the mask is ready. It may do so from any goroutine, until ctx ends.
	Start(ctx context.Context, wake func())
	// Err says why the guide allowed no token, or is nil.
	Err() error
}

// Token is one position of a prompt or a reply. Logprob and Top are set only if the request asked for them.
type Token struct {
	ID      int32
	Logprob float32
	Top     []sample.Scored // likeliest first, or in the order of Request.LogprobTokens
}

// Finish says why a reply ended.
type Finish uint8

// The ways in which a reply ends.
const (
	Unfinished   Finish = iota
	FinishStop          // the last token is one of Sampling.StopTokens
	FinishLength        // the reply has MaxTokens tokens
	FinishAbort         // Abort ended the reply
)

// Update is a request's output since its previous update. The caller owns the slices. The update that comes with an
// error has only Cached and Started.
type Update struct {
	// Prompt continues the prompt logprobs, which start at Request.Prompt[ScoreStart+1]. All of them arrive before
	// the reply's first token, or with it.
	Prompt []Token
	Tokens []Token
	// Experts continues the routed experts, at least to the token before the update's last. See Routing.
	Experts []byte
	Finish  Finish
	// Cached counts the prompt tokens that came from the prefix cache.
	Cached int
	// Started is when the request left the queue.
	Started time.Time
	// Fingerprint is what SetFingerprint had last been given when the request left the queue.
	Fingerprint string
}

// ErrInvalid marks an error that is the request's fault, and not the engine's.
var ErrInvalid = errors.New("invalid request")

// ErrBusy refuses a request when the engine already has Config.MaxRequests.
var ErrBusy = errors.New("too many requests are waiting; try again later")

// ErrHung is the error of every request while a step has run for longer than Config.StepTimeout.
var ErrHung = errors.New("the engine is not responding")

// ErrStopped is the error of every request once the engine has been shut down.
var ErrStopped = errors.New("the engine has stopped")

// ErrPaused marks the refusal of a request that arrives while the engines are paused or asleep.
var ErrPaused = errors.New("generation is paused")

// ErrAborted is the error of a request that Abort ended, if the output so far is of no use.
var ErrAborted = errors.New("the request was aborted, because generation was paused; send it again")

// errNoToken ends a request when the sampler finds no token for it.
var errNoToken = errors.New(
	"no token can be sampled: the request excludes every token, or the model's logits are not finite")
