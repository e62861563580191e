package engine

import (
	"encoding/binary"

	"lathe/internal/backend"
	"lathe/internal/graph"
	"lathe/internal/sched"
)

// Routing is the shape of the routed experts in an Update.
type Routing graph.Routing

// ExpertBytes returns the size of an expert's number, which is little-endian. It is as narrow as in vLLM.
func (r Routing) ExpertBytes() int {
	if r.Experts <= 1<<8 {
		return 1
	}
	return 2
}

// TokenBytes returns the size of one token's routed experts.
func (r Routing) TokenBytes() int { return r.Layers * r.TopK * r.ExpertBytes() }

// An ExpertCache keeps the routed experts of every token in the KV cache, in host memory. It has a page for each page
// of the KV cache, and follows each batch as the device does. So a prefix's experts are shared, offloaded, restored and
// dropped together with its keys and values, and the scheduler knows nothing of them.
type ExpertCache struct {
	routing      Routing
	device, host []byte // the pages, which take memory only from their first use
	slots        []expertSlot
}

// An expertSlot mirrors a slot on the device.
type expertSlot struct {
	pages    []int32 // the main page table
	computed int
}

// NewExpertCache returns nil if the program does not report its routing.
func NewExpertCache(p *graph.Program, limits backend.Limits) *ExpertCache {
	routing := Routing(p.Routing())
	if routing.Layers == 0 {
		return nil
	}
	pageBytes := graph.PageTokens * routing.TokenBytes()
	return &ExpertCache{
		routing: routing,
		device:  make([]byte, limits.Pages*pageBytes),
		host:    make([]byte, limits.HostPages*pageBytes),
		slots:   make([]expertSlot, limits.Slots),
	}
}

// HostPage returns the experts that belong with backend.Executor.HostPage(n). The same rules of access apply.
func (c *ExpertCache) HostPage(n int32) []byte { return c.page(c.host, n) }

func (c *ExpertCache) page(tier []byte, n int32) []byte {
	size := graph.PageTokens * c.routing.TokenBytes()
	return tier[int(n)*size:][:size]
}

// token returns the experts of the token at an index of a slot's sequence.
func (c *ExpertCache) token(slot *expertSlot, index int) []byte {
	size := c.routing.TokenBytes()
	return c.page(c.device, slot.pages[index/graph.PageTokens])[index%graph.PageTokens*size:][:size]
}

// follow repeats a finished batch's page copies, and stores the experts of its accepted rows.
func (c *ExpertCache) follow(b *graph.Batch, result *graph.BatchResult) {
	c.copyPages(b.Evictions, c.host, c.device)
	c.copyPages(b.Copies, c.device, c.device)
	c.copyPages(b.Saves, c.host, c.device)
	c.copyPages(b.Loads, c.device, c.host)

	width := c.routing.Layers * c.routing.TopK
	for i := range b.Seqs {
		seq := &b.Seqs[i]
		slot := &c.slots[seq.Slot]
		if seq.Opens() {
			slot.computed = seq.Open.Computed
		}
		slot.pages = append(slot.pages[:seq.PagesFrom], seq.Pages...)
		for row := range seq.Rows - seq.Outputs + len(result.Seqs[i].Accepted) {
			c.encode(c.token(slot, slot.computed), result.Seqs[i].Experts[row*width:][:width])
			slot.computed++
		}
	}
}

func (c *ExpertCache) copyPages(copies []graph.Copy, to, from []byte) {
	for _, page := range copies {
		copy(c.page(to, page.To), c.page(from, page.From))
	}
}

func (c *ExpertCache) encode(to []byte, experts []uint16) {
	for i, expert := range experts {
		if c.routing.ExpertBytes() == 1 {
			to[i] = byte(expert)
		} else {
			binary.LittleEndian.PutUint16(to[2*i:], expert)
		}
	}
}

// send gives a stream the experts of the computed tokens that it has not had yet. They are read with the results that
// stream.send adds next.
func (c *ExpertCache) send(s *stream, p sched.Progress) {
	s.backlog(max(0, p.Computed-s.nextExperts) * c.routing.TokenBytes())
	s.mu.Lock()
	defer s.mu.Unlock()
	for ; s.nextExperts < p.Computed; s.nextExperts++ {
		s.unreadExperts = append(s.unreadExperts, c.token(&c.slots[p.Slot], s.nextExperts)...)
	}
}
