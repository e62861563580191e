package cpu

import (
	"sync/atomic"
	"unsafe"

	"lathe/internal/backend"
	"lathe/internal/graph"
)

// The KV cache takes memory only as its pages are first used, and the lowest pages are used first. In a virtual machine
// those page faults can take 7% of a prefill. So an idle executor faults in what the next requests are likely to need:
// as much again as has been used so far.

const (
	// mostPrefaulted bounds the memory that is resident but has never been used.
	mostPrefaulted = 1 << 30
	// prefaultStep is one huge page, and smallPage the least that any system maps at once.
	prefaultStep, smallPage = 2 << 20, 4 << 10
)

// A prefaulter has two offsets in the KV cache: the end of the highest page used, and the end of the resident memory.
type prefaulter struct{ used, resident int }

// note takes the pages of keys and values that a batch adds.
func (p *prefaulter) note(seqs []graph.Seq, pageBytes int) {
	for i := range seqs {
		for _, page := range seqs[i].Pages {
			p.used = max(p.used, int(page+1)*pageBytes)
		}
	}
	p.resident = max(p.resident, p.used)
}

var _ backend.Prefaulter = (*executor)(nil)

// Prefault implements backend.Prefaulter.
func (e *executor) Prefault() (done bool) {
	p := &e.prefaulter
	goal := min(p.used+min(p.used, mostPrefaulted), e.limits.Pages*e.pageBytes)
	for end := min(p.resident+prefaultStep, goal); p.resident < end; p.resident += smallPage {
		// Adding zero is a write that changes nothing, and that the compiler keeps.
		atomic.AddUint32((*uint32)(unsafe.Pointer(&e.cache[p.resident])), 0)
	}
	return p.resident >= goal
}
