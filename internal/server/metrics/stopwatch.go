package metrics

import (
	"time"

	"lathe/internal/engine"
	"lathe/internal/frontend"
)

// Stopwatch records the latencies and the sizes of one choice.
type Stopwatch struct {
	metrics              *Metrics
	arrived, first, last time.Time
}

// NewStopwatch returns a stopwatch for a choice of a request that arrived at the given time.
func (m *Metrics) NewStopwatch(arrived time.Time) Stopwatch {
	return Stopwatch{metrics: m, arrived: arrived}
}

// Observe records the choice's next delta.
func (w *Stopwatch) Observe(d *frontend.Delta) {
	m, now := w.metrics, time.Now()
	if d.First {
		w.first = now
		m.promptTokens.Add(int64(d.Usage.Prompt))
		m.cachedTokens.Add(int64(d.Usage.Cached))
		m.reusedTokens.Add(float64(d.Usage.Cached))
		m.computedTokens.Add(float64(d.Usage.Prompt - d.Usage.Cached))
	}
	if len(d.Tokens) > 0 {
		m.replyTokens.Add(int64(len(d.Tokens)))
		if d.First {
			m.firstToken.Observe(now.Sub(w.arrived).Seconds())
		} else {
			m.interToken.Observe(now.Sub(w.last).Seconds())
			m.oldInterToken.Observe(now.Sub(w.last).Seconds())
		}
		w.last = now
	}
	if d.Finish == engine.Unfinished {
		return
	}
	m.CountEnded(d.FinishReason(), 1)
	m.promptSize.Observe(float64(d.Usage.Prompt))
	m.computedSize.Observe(float64(d.Usage.Prompt - d.Usage.Cached))
	m.replySize.Observe(float64(d.Usage.Completion))
	m.total.Observe(now.Sub(w.arrived).Seconds())
	if !d.Started.IsZero() {
		m.queue.Observe(d.Started.Sub(d.Queued).Seconds())
		m.prefill.Observe(w.first.Sub(d.Started).Seconds())
		m.inference.Observe(now.Sub(d.Started).Seconds())
	}
	decode := now.Sub(w.first).Seconds()
	m.decode.Observe(decode)
	if d.Usage.Completion > 1 {
		m.perToken.Observe(decode / float64(d.Usage.Completion-1))
	}
}
