package cuda

import (
	"fmt"

	"lathe/internal/backend/cuda/driver"
)

const (
	// The host tier is pinned in blocks, a few ahead of their use and off the engine's goroutine.
	// Pinning it all at once would add many seconds to the start.
	hostBlockBytes = 64 << 20
	blocksAhead    = 8
)

type hostTier struct {
	pageBytes, blockPages int
	blocks                map[int]driver.Pinned
	err                   error

	stream *driver.Stream // the pinning goroutine's, until it closes fresh
	fresh  chan hostBlock
	stop   chan struct{}
}

type hostBlock struct {
	memory driver.Pinned
	err    error
}

func newHostTier(card *driver.Device, pages, pageBytes int) *hostTier {
	each := max(1, min(pages, hostBlockBytes/max(pageBytes, 1)))
	h := &hostTier{pageBytes: pageBytes, blockPages: each, blocks: map[int]driver.Pinned{},
		stream: card.NewStream(), fresh: make(chan hostBlock, blocksAhead), stop: make(chan struct{})}
	go func() {
		defer close(h.fresh)
		for range ceilDiv(pages, each) {
			memory := h.stream.Pin(each * pageBytes)
			select {
			case h.fresh <- hostBlock{memory, h.stream.Err()}:
			case <-h.stop:
				return
			}
		}
	}()
	return h
}

// HostPage implements backend.Executor.
func (e *Executor) HostPage(n int32) [][]byte { return [][]byte{e.hostPage(n)} }

func (e *Executor) hostPage(n int32) []byte {
	h := e.host
	block := int(n) / h.blockPages
	if h.blocks[block] == nil {
		next := <-h.fresh
		if h.blocks[block] = next.memory; next.err != nil {
			h.err = fmt.Errorf("pinning host memory for the cache: %w; lower --kv-offloading-size", next.err)
		}
	}
	return h.blocks[block][int(n)%h.blockPages*h.pageBytes:][:h.pageBytes]
}

func (h *hostTier) close() {
	close(h.stop)
	for more := true; more; {
		_, more = <-h.fresh
	}
	h.stream.Close()
}
