package server

import (
	"fmt"
	"net/http"
	"sync"

	"github.com/dustin/go-humanize"
)

// A memoryBudget bounds the bytes that requests hold from when they are queued until their replies are sent.
//
// Most requests allow a far longer reply than they get, so reserving for the longest would leave the
// budget idle. A request reserves what it holds in the queue and enough for a short reply, and reserves
// more as its reply grows. New requests leave the last quarter of the budget for that growth.
type memoryBudget struct {
	limit int

	mu       sync.Mutex
	reserved int
}

var errMemoryFull = &failure{
	status: http.StatusTooManyRequests, code: "rate_limit_exceeded",
	message: "queued requests and unsent replies fill the server's memory budget; try again later",
}

// codeOverBudget marks a request that would exceed the budget even on an idle server, so that a retry is useless.
const codeOverBudget = "memory_budget_exceeded"

// A reservation is one request's part of a memoryBudget. Any goroutine may use it.
type reservation struct {
	budget *memoryBudget

	mu       sync.Mutex
	reserved int
	used     int // of reserved
	released bool
}

// admit reserves memory for a new request, whose caller must release it.
func (b *memoryBudget) admit(f footprint) (*reservation, error) {
	size := f.total()
	if size > b.limit {
		largest := f.largest()
		return nil, b.tooSmall(largest.param, "the request needs %s, of which %s for %s", sizeText(size), sizeText(largest.bytes), largest.what)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.reserved > 0 && b.reserved+size > b.limit-b.limit/4 {
		return nil, errMemoryFull
	}
	b.reserved += size
	return &reservation{budget: b, reserved: size, used: f.queued()}, nil
}

// grow reserves more for a request that has been admitted, and reports whether there was room.
func (b *memoryBudget) grow(bytes int) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.reserved+bytes > b.limit {
		return false
	}
	b.reserved += bytes
	return true
}

func (b *memoryBudget) tooSmall(param, cause string, args ...any) error {
	return &failure{
		status: http.StatusBadRequest, param: param, code: codeOverBudget,
		message: fmt.Sprintf("this server's memory budget for all requests is %s, but %s", sizeText(b.limit), fmt.Sprintf(cause, args...)),
	}
}

// use records that the request holds more bytes, or fewer if bytes is negative. After an error the request must end.
func (r *reservation) use(bytes int) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.used += bytes
	switch {
	case r.released || bytes <= 0 || r.used <= r.reserved:
		return nil
	case r.used > r.budget.limit:
		return r.budget.tooSmall("max_tokens", "the unsent reply has outgrown it; lower max_tokens, n or the number of logprobs, or stream the reply and read it promptly")
	case !r.budget.grow(r.used - r.reserved):
		return errMemoryFull
	}
	r.reserved = r.used
	return nil
}

// release returns the reservation to the budget. The engine may still call use until it sees the cancellation.
func (r *reservation) release() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.budget.grow(-r.reserved)
	r.reserved = 0
	r.released = true
}

func sizeText(bytes int) string { return humanize.IBytes(uint64(bytes)) }
