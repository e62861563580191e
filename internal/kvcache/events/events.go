// Package events publishes KV cache events, in vLLM's format over ZeroMQ, so that a router knows which prefixes are
// cached.
//
// The step loop only appends events to a list. A subscriber that falls behind loses events, and never delays a step.
package events

import (
	"context"
	"encoding/binary"
	"fmt"
	"sync"
	"time"

	"github.com/go-zeromq/zmq4"
	"github.com/vmihailenco/msgpack/v5"

	"lathe/internal/graph"
	"lathe/internal/kvcache"
)

// Publisher implements kvcache.Watcher. Any number of KV caches may share it.
type Publisher struct {
	socket
	topic []byte
	stop  context.CancelFunc

	mu      sync.Mutex
	pending []any
	// holders counts the KV caches that have each page.
	holders map[uint64]int32
}

type stored struct {
	Type   string   `msgpack:"type"`
	Hashes []uint64 `msgpack:"block_hashes"`
	Parent *uint64  `msgpack:"parent_block_hash"`
	Tokens []int32  `msgpack:"token_ids"`
	Size   int      `msgpack:"block_size"`
	Medium string   `msgpack:"medium"`
	// vLLM's event type requires these fields, which are always null here.
	LoraID   *int    `msgpack:"lora_id"`
	LoraName *string `msgpack:"lora_name"`
}

type removed struct {
	Type   string   `msgpack:"type"`
	Hashes []uint64 `msgpack:"block_hashes"`
	Medium string   `msgpack:"medium"`
}

type cleared struct {
	Type string `msgpack:"type"`
}

const (
	medium = "GPU" // what routers call the device's own tier, even on a CPU
	// sendInterval is how often the pending events are sent, as one batch.
	sendInterval = 10 * time.Millisecond
)

// Start starts a publisher. It listens on the endpoint if that is an ipc address or contains a wildcard. Otherwise it
// connects to the endpoint, and reconnects whenever it must.
func Start(endpoint, topic string) (*Publisher, error) {
	ctx, stop := context.WithCancel(context.Background())
	p := &Publisher{topic: []byte(topic), stop: stop, holders: map[uint64]int32{}}
	if err := p.open(ctx, endpoint); err != nil {
		stop()
		return nil, fmt.Errorf("publishing KV cache events: %w", err)
	}
	p.tasks.Go(func() { p.run(ctx) })
	return p, nil
}

func hash(key kvcache.Key) uint64 { return binary.BigEndian.Uint64(key[:]) }

// last returns the latest event if its type is T, and otherwise nil.
func last[T any](events []any) (event *T) {
	if len(events) > 0 {
		event, _ = events[len(events)-1].(*T)
	}
	return event
}

// Stored implements kvcache.Watcher.
func (p *Publisher) Stored(key kvcache.Key, parent *kvcache.Key, tokens []int32) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.holders[hash(key)]++
	if p.holders[hash(key)] > 1 {
		return
	}
	e := last[stored](p.pending)
	continuesLast := e != nil && parent != nil && e.Hashes[len(e.Hashes)-1] == hash(*parent)
	if !continuesLast {
		e = &stored{Type: "BlockStored", Size: graph.PageTokens, Medium: medium}
		p.pending = append(p.pending, e)
		if parent != nil {
			e.Parent = new(hash(*parent))
		}
	}
	e.Hashes = append(e.Hashes, hash(key))
	e.Tokens = append(e.Tokens, tokens...)
}

// Removed implements kvcache.Watcher.
func (p *Publisher) Removed(key kvcache.Key) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.holders[hash(key)]--
	if p.holders[hash(key)] > 0 {
		return
	}
	delete(p.holders, hash(key))
	e := last[removed](p.pending)
	if e == nil {
		e = &removed{Type: "BlockRemoved", Medium: medium}
		p.pending = append(p.pending, e)
	}
	e.Hashes = append(e.Hashes, hash(key))
}

// Cleared says that all the KV caches have been emptied. None of them may be in use during the call.
func (p *Publisher) Cleared() {
	p.mu.Lock()
	defer p.mu.Unlock()
	clear(p.holders)
	p.pending = append(p.pending, &cleared{Type: "AllBlocksCleared"})
}

func (p *Publisher) run(ctx context.Context) {
	ticker := time.NewTicker(sendInterval)
	defer ticker.Stop()
	for sequence := uint64(0); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		p.mu.Lock()
		events := p.pending
		p.pending = nil
		p.mu.Unlock()
		if len(events) == 0 {
			continue
		}
		timestamp := float64(time.Now().UnixMicro()) / 1e6
		batch, _ := msgpack.Marshal([]any{timestamp, events}) // these types always encode
		p.send(zmq4.NewMsgFrom(p.topic, binary.BigEndian.AppendUint64(nil, sequence), batch))
		sequence++
	}
}

// Close stops the publisher, and drops the events that have not been sent.
func (p *Publisher) Close() {
	p.stop()
	p.tasks.Wait()
}
