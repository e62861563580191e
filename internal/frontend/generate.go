package frontend

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"time"

	"lathe/internal/engine"
	"lathe/internal/frontend/wire"
)

var errUnfinished = errors.New("the engine ended a reply without finishing it")

// A Generation is a request whose choices are all queued in the engine.
type Generation struct {
	request *Request
	choices []choice
	streams []iter.Seq2[engine.Update, error] // the engine's updates for each choice
	cancels []context.CancelFunc              // each ends one choice

	clientCtx context.Context
	// ctx ends when clientCtx does, or when abort is called.
	ctx   context.Context
	abort context.CancelCauseFunc

	queued, firstToken, ended time.Time // see Outcome
}

// Submit compiles an admitted request's grammar and queues all its choices in the engine. After an error nothing is
// left in the queue. Otherwise the caller must call Stream once, or cancel ctx.
func (req *Request) Submit(ctx context.Context) (*Generation, error) {
	guided, err := req.compileConstraints(ctx)
	if err != nil {
		return nil, err
	}
	if req.grammarSource != nil {
		if err := req.memory.HoldGrammar(req.constraints.Grammar, req.grammarSource.param); err != nil {
			return nil, err
		}
	}
	queued := time.Now() // a wait for the end of a pause or a reload counts as time in the queue
	if enter := req.Frontend.Enter; enter != nil {
		leave, err := enter(ctx)
		if err != nil {
			return nil, err
		}
		defer leave()
	}
	g := &Generation{request: req, clientCtx: ctx, queued: queued, choices: make([]choice, 0, req.NumChoices())}
	g.ctx, g.abort = context.WithCancelCause(ctx)
	// Tokens pile up in the engine while a client is slow to read them.
	req.EngineRequest.Backlog = func(bytes int) {
		if err := req.memory.Use(bytes); err != nil {
			g.abort(err)
		}
	}
	scores := newPromptScores(req)
	for i := range req.NumChoices() {
		if err := g.submitChoice(i, guided, scores[i/req.N]); err != nil {
			g.cancel()
			return nil, err
		}
	}
	return g, nil
}

func (g *Generation) submitChoice(index int, guided bool, scores *promptScores) error {
	req := g.request
	fe := req.Frontend
	r := req.EngineRequest
	r.Prompt = req.PromptOf(index).IDs
	r.MaxTokens = req.PromptOf(index).maxTokens
	r.Sampling.Choice = uint32(index % req.N)
	r.Salt = wire.ValueOr(fe.epoch.Load(), "") + r.Salt
	r.ScorePrompt = r.ScorePrompt && req.isFirstChoice(index)
	if guided {
		r.Guide = fe.guides.NewGuide(&req.constraints)
	}
	ctx, cancel := context.WithCancel(g.ctx)
	g.cancels = append(g.cancels, cancel)
	g.choices = append(g.choices, newChoice(req, index, scores, g.queued))
	updates, err := fe.Engine.Submit(ctx, r)
	if err != nil {
		return err
	}
	if req.EngineRequest.ScorePrompt && !req.isFirstChoice(index) {
		updates = scores.before(ctx, updates)
	}
	g.streams = append(g.streams, updates)
	return nil
}

func (g *Generation) cancel() { g.abort(nil) }

// Stream calls emit with each delta, from the caller's goroutine, and returns the usage of all choices together.
// A delta is valid only during the call. One error ends all choices. When Stream returns, the engine does no more
// work for the request.
func (g *Generation) Stream(emit func(*Delta) error) (Usage, error) {
	defer g.cancel()
	defer func() { g.ended = time.Now() }()
	req := g.request
	unfinished := len(g.choices)
	for u, err := range merge(g.streams, g.cancel) {
		c := &g.choices[u.stream]
		if c.finished() {
			continue // the engine generated these tokens before it learned that a stop string had ended the choice
		}
		c.noteStart(u.Update)
		if errors.Is(err, context.Canceled) && g.clientCtx.Err() == nil {
			err = cmp.Or(context.Cause(g.ctx), err) // the unread tokens have exceeded the memory budget
		}
		if err != nil {
			return Usage{}, err
		}
		if err := req.noteFingerprint(u.Fingerprint); err != nil {
			return Usage{}, err
		}
		if err := req.memory.Use(len(u.Prompt) * engine.TokenBytes(req.EngineRequest.TopLogprobs)); err != nil {
			return Usage{}, err
		}
		d := c.advance(u.Update)
		if d == nil {
			continue
		}
		if g.firstToken.IsZero() {
			g.firstToken = time.Now()
		}
		if c.finished() {
			g.cancels[u.stream]()
			unfinished--
		}
		if err := emit(d); err != nil {
			return Usage{}, err
		}
		if unfinished == 0 {
			return g.usage(), nil
		}
	}
	return Usage{}, cmp.Or(g.clientCtx.Err(), errUnfinished)
}
