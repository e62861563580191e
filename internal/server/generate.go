package server

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"strings"
	"time"

	"lathe/internal/engine"
)

// job asks for n replies to each of its prompts. Every dialect translates its request to one.
type job struct {
	prompts []prompt
	n       int
	// request is what all choices share: everything but Prompt, MaxTokens and Sampling.Choice.
	request engine.Request

	stops       []stopString
	stopTokens  []int32 // those of request's Ends that the client named
	includeStop bool    // keep the stop string or token in the text
	skipSpecial bool
}

func (j *job) choices() int { return len(j.prompts) * j.n }

func (j *job) prompt(choice int) prompt { return j.prompts[choice/j.n] }

var errCutShort = errors.New("the engine ended a reply without finishing it")

// generate runs j, and calls emit with each delta from the caller's goroutine. The delta is valid
// only during the call. Every choice is queued before the first call, and one error ends them all.
func (m *served) generate(request context.Context, j *job, arrived time.Time, emit func(*delta) error) (total usage, err error) {
	ctx, cancel := context.WithCancel(request)
	defer cancel()
	type run struct {
		choice
		watch  stopwatch
		cancel context.CancelFunc
	}
	runs := make([]run, j.choices())
	streams := make([]iter.Seq2[engine.Update, error], len(runs))
	for i := range runs {
		r, p := j.request, j.prompt(i)
		r.Prompt, r.MaxTokens, r.Sampling.Choice = p.ids, p.maxTokens, uint32(i%j.n)
		ctx, cancel := context.WithCancel(ctx)
		runs[i] = run{newChoice(j, i, m.Tokenizer), m.metrics.start(arrived), cancel}
		if streams[i], err = m.Engine.Submit(ctx, r); err != nil {
			return usage{}, err
		}
	}

	open := len(runs)
	defer func() { m.metrics.abandon(open, request.Err() != nil || errors.Is(err, errGone)) }()
	for u, err := range merge(streams, cancel) {
		r := &runs[u.stream]
		if r.finished() {
			continue // what the engine had made before it heard of a stop string
		}
		if err != nil {
			return usage{}, err
		}
		d := r.advance(u.Update)
		r.watch.observe(u.Started, d)
		if d == nil {
			continue
		}
		if r.finished() {
			r.cancel()
			open--
			total.reply += d.usage.reply
			// A prompt counts once, however many replies it has.
			if d.choice%j.n == 0 {
				total.prompt += d.usage.prompt
				total.cached += d.usage.cached
			}
		}
		if err := emit(d); err != nil {
			return usage{}, err
		}
		if open == 0 {
			return total, nil
		}
	}
	return usage{}, cmp.Or(request.Err(), errCutShort)
}

// collect runs j, and returns each choice's deltas joined into one.
func (m *served) collect(ctx context.Context, j *job, arrived time.Time) ([]delta, usage, error) {
	whole := make([]delta, j.choices())
	texts := make([]strings.Builder, len(whole))
	total, err := m.generate(ctx, j, arrived, func(d *delta) error {
		w := &whole[d.choice]
		if d.first {
			w.choice, w.first, w.scores = d.choice, true, d.scores
		}
		texts[d.choice].WriteString(d.text)
		w.text = texts[d.choice].String()
		w.tokens = append(w.tokens, d.tokens...)
		w.offsets = append(w.offsets, d.offsets...)
		w.finish, w.stop, w.usage = d.finish, d.stop, d.usage
		return nil
	})
	return whole, total, err
}
