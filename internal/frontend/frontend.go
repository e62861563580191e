// Package frontend prepares and runs requests, without HTTP. It owns everything between a dialect and the engine:
// sampling options, the chat template, images, structured output, stop strings, detokenizing, and parsing reasoning and
// tool calls. A dialect is one API's form of requests and replies, such as OpenAI's chat completions.
//
// A caller takes a request through these steps:
//  1. RequestOptions.NewRequest checks the options.
//  2. Request.AddText or Request.AddPrompt adds a prompt, or Request.AddChat adds the conversation in a ChatInput.
//  3. Request.DecodeImages decodes the images, and Request.Admit reserves the request's memory.
//  4. Request.Submit compiles the grammar and queues the choices in the engine.
//  5. Generation.Stream yields the reply as deltas. A Collector joins them, and a BlockSplitter cuts them into blocks.
//
// These always hold:
//   - A request has passed every check when Submit returns, before any output.
//   - The joined deltas do not depend on how the engine groups tokens into updates.
//   - The text of a user message or a tool result never becomes a control token.
//   - An error that a request causes is an *apierror.Error, or one that apierror.Classify translates.
package frontend

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"iter"
	"sync/atomic"
	"time"

	"lathe/internal/chat"
	"lathe/internal/chat/reply"
	"lathe/internal/engine"
	"lathe/internal/frontend/membudget"
	"lathe/internal/grammar/guide"
	"lathe/internal/sample"
	"lathe/internal/tokenizer"
)

// Engine generates tokens.
type Engine interface {
	// Submit checks and queues r before it returns. An error that wraps engine.ErrInvalid means a bad request. The
	// sequence yields updates until one has Finish set, or yields one error. Cancelling ctx or leaving the loop cancels
	// the request. The engine never blocks on a slow reader.
	Submit(ctx context.Context, r engine.Request) (iter.Seq2[engine.Update, error], error)
	Stats() engine.Stats
	// Err is non-nil once the engine has failed or stopped.
	Err() error
}

// Model describes a loaded model to the front end.
type Model struct {
	Names      []string // the names that requests may use; replies report the first
	Root       string   // where the checkpoint came from
	MaxLen     int      // max tokens of prompt and reply together
	Vocab      int      // the model's vocabulary size, which may exceed the tokenizer's
	PageTokens int
	CacheDtype string // as vLLM's kv_cache_dtype: auto or fp8
	// WantsStablePrefix says that the model has recurrent state or a sliding window. The engine then keeps a prefix
	// for the next turn only if it was told in advance where the prefix ends.
	WantsStablePrefix bool

	// Identity describes the weights that are being served now. It may be nil.
	Identity func() Identity

	Engine Engine
	// Enter, if set, waits until the engine takes requests. The weights then stay the same until leave is called.
	Enter     func(ctx context.Context) (leave func(), _ error)
	Tokenizer *tokenizer.Tokenizer
	Template  *chat.Template // nil if the checkpoint has none
	// Format is how the model writes reasoning and tool calls.
	Format reply.Format
	// Variables are the defaults for a request's chat_template_kwargs.
	Variables map[string]json.RawMessage

	// Vision is nil if the model takes no images. NoVision then says why, or is empty for a text model.
	Vision   *Vision
	NoVision string

	// Defaults holds the checkpoint's Temperature, TopK, TopP, MinP and RepetitionPenalty, and its end-of-sequence
	// tokens in StopTokens.
	Defaults sample.Params
	// Logprobs is how log-probabilities are reported.
	Logprobs LogprobsConfig
	// Routing is zero unless replies have their routed experts.
	Routing engine.Routing
	// MaxNewTokens is the checkpoint's default reply limit. Zero means none.
	MaxNewTokens int
	// MemoryBudget bounds the bytes of queued requests and unsent replies. Zero means 1 GiB. Stored responses may take
	// a quarter of this in addition.
	MemoryBudget int
}

// Frontend prepares and runs the requests of one model. It is safe for concurrent use.
type Frontend struct {
	Model
	// ReadyAt is when the model became ready.
	ReadyAt time.Time
	// Memory is the budget that all requests share.
	Memory *membudget.Budget

	memo   *tokenizer.Memo
	guides *guide.Library
	// promptEncoder is nil if there is no chat template.
	promptEncoder *tokenizer.PromptEncoder
	// epoch starts every cache salt, so that a new epoch finds nothing in the prefix cache.
	epoch atomic.Pointer[string]
}

// New returns the front end of a model that has been loaded.
func New(model Model) *Frontend {
	model.CacheDtype = cmp.Or(model.CacheDtype, "auto")
	if model.Identity == nil {
		model.Identity = func() Identity { return Identity{} }
	}
	fe := &Frontend{
		Model:   model,
		ReadyAt: time.Now(),
		Memory:  membudget.New(cmp.Or(model.MemoryBudget, defaultMemoryBudget)),
		memo:    model.Tokenizer.NewMemo(memoBytes),
		guides:  guide.NewLibrary(model.Tokenizer, model.Vocab, model.markerIDs(model.Format)),
	}
	fe.guardControlTokens()
	return fe
}

// ResetPrefixCache hides all cached prefixes from later requests. Their pages are evicted like any unused pages.
func (fe *Frontend) ResetPrefixCache() { fe.epoch.Store(new(rand.Text())) }
