package server

import (
	"sync"
	"time"
)

// A keepAliveTimer writes a keep-alive whenever a stream has been silent for Options.KeepAlive: in the queue,
// in a long prefill, after a preemption, or while a parser holds text back. Proxies cut a silent connection.
type keepAliveTimer struct {
	x *exchange

	// mu is held by whoever uses the exchange or the dialect's state: the timer, or the handler in emit.
	mu      sync.Mutex
	timer   *time.Timer
	stopped bool
}

// startKeepAlive sends keep-alives until stop is called, if the reply is a stream. The first one commits the reply
// to status 200, so the request must have passed every check. Until stop returns, the handler may write
// to the exchange only from within guarded, which calls emit.
func (x *exchange) startKeepAlive(emit func(*delta) error) (guarded func(*delta) error, stop func()) {
	if x.queueKeepAlive == nil || x.server.options.KeepAlive <= 0 {
		return emit, func() {}
	}
	k := &keepAliveTimer{x: x}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.timer = time.AfterFunc(k.untilDue(), k.fire)
	guarded = func(d *delta) error {
		k.mu.Lock()
		defer k.mu.Unlock()
		return emit(d)
	}
	return guarded, k.stop
}

func (k *keepAliveTimer) untilDue() time.Duration {
	return k.x.server.options.KeepAlive - time.Since(k.x.silentSince)
}

// fire checks for itself whether the stream has been silent, so that tokens need not reset the timer.
func (k *keepAliveTimer) fire() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.stopped {
		return
	}
	if k.untilDue() <= 0 {
		k.x.queueKeepAlive()
		if k.x.flush() != nil {
			return // net/http cancels the request when a write fails
		}
	}
	k.timer.Reset(k.untilDue())
}

func (k *keepAliveTimer) stop() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.stopped = true
	k.timer.Stop()
}

// queueComment adds the keep-alive that vLLM sends. The blank line matters: `vllm bench serve` splits a
// stream at blank lines and skips a part that starts with a colon, so it would lose the next token.
func (x *exchange) queueComment() {
	x.beginStream()
	x.out.WriteString(": keep-alive\n\n")
}

// keepAlive queues a ping, which Anthropic's SDKs skip wherever it stands. message_start has to wait for the
// first token, because it reports the cached tokens.
func (c *anthropicCall) keepAlive() { c.send("ping", object{}) }

// keepAlive queues events while the response is empty, because Codex's idle timeout does not count comments.
// Later it queues comments: a client may take response.in_progress for the whole response so far, and
// c.output lacks the text of the open item.
func (c *responsesCall) keepAlive() {
	switch {
	case c.events == 0:
		c.begin(usage{})
	case len(c.output) == 0:
		c.send("in_progress", object{"response": c.fields})
	default:
		c.x.queueComment()
	}
}
