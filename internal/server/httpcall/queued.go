package httpcall

import "context"

type queuedHookKey struct{}

// WithQueuedHook returns a context for a request that calls hook once the request is in an engine's queue. A caller in
// the same process can then queue its requests in order, without waiting for their replies.
func WithQueuedHook(ctx context.Context, hook func()) context.Context {
	return context.WithValue(ctx, queuedHookKey{}, hook)
}

func (hc *Call) callQueuedHook() {
	if hook, ok := hc.Context().Value(queuedHookKey{}).(func()); ok {
		hook()
	}
}
