package frontend

import (
	"context"
	"iter"

	"lathe/internal/engine"
)

// promptScores are the log-probabilities of one prompt, which its n choices share. The engine scores the
// prompt only for the first choice, so the other choices can also use the prefix cache.
type promptScores struct {
	tokens   []engine.Token // the prompt tokens after the one at ScoreStart
	complete chan struct{}  // closed when tokens is complete
}

// newPromptScores returns empty scores for each of a request's prompts. They are all nil if the request wants no
// scores.
func newPromptScores(req *Request) []*promptScores {
	all := make([]*promptScores, len(req.Prompts))
	if !req.EngineRequest.ScorePrompt {
		return all
	}
	for i, p := range req.Prompts {
		scored := len(p.IDs) - 1 - req.EngineRequest.ScoreStart
		all[i] = &promptScores{make([]engine.Token, 0, scored), make(chan struct{})}
	}
	return all
}

// before holds back the updates of a choice other than the first until the scores are complete, because each choice's
// first delta carries the scores. The engine buffers the updates meanwhile.
func (s *promptScores) before(ctx context.Context,
	updates iter.Seq2[engine.Update, error]) iter.Seq2[engine.Update, error] {
	return func(yield func(engine.Update, error) bool) {
		select {
		case <-s.complete:
			updates(yield)
		case <-ctx.Done():
			yield(engine.Update{}, ctx.Err())
		}
	}
}
