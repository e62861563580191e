package server

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"strings"

	"lathe/internal/engine"
)

var errCutShort = errors.New("the engine ended a reply without finishing it")

// generate runs j, and calls emit with each delta from the caller's goroutine. The delta is valid
// only during the call. Every choice is queued before the first call, and one error ends them all.
func (x *exchange) generate(j *job, emit func(*delta) error) (total usage, err error) {
	m, request := j.model, x.r.Context()
	x.server.load.Add(1)
	defer x.server.load.Add(-1)
	guided, err := j.completeRules(request)
	if err != nil {
		return usage{}, err
	}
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
		if r.Salt = valueOr(m.epoch.Load(), "") + r.Salt; guided {
			r.Guide = m.guides.NewGuide(&j.rules)
		}
		ctx, cancel := context.WithCancel(ctx)
		runs[i] = run{newChoice(j, i), m.metrics.start(x.arrived), cancel}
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
			total.reply, total.reasoning = total.reply+d.usage.reply, total.reasoning+d.usage.reasoning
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
			x.usage = total
			return total, nil
		}
	}
	return usage{}, cmp.Or(request.Err(), errCutShort)
}

// collect runs j, and returns each choice's deltas joined into one.
func (x *exchange) collect(j *job) ([]delta, usage, error) {
	whole := make([]delta, j.choices())
	texts := make([]strings.Builder, len(whole))
	total, err := x.generate(j, func(d *delta) error {
		w := &whole[d.choice]
		if d.first {
			w.choice, w.first, w.scores = d.choice, true, d.scores
		}
		texts[d.choice].WriteString(d.text)
		w.text = texts[d.choice].String()
		w.tokens = append(w.tokens, d.tokens...)
		w.offsets = append(w.offsets, d.offsets...)
		w.events = append(w.events, d.events...)
		w.finish, w.stop, w.usage, w.calls, w.inCall = d.finish, d.stop, d.usage, d.calls, d.inCall
		return nil
	})
	return whole, total, err
}
