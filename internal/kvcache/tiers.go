package kvcache

import (
	"container/list"

	"lathe/internal/graph"
)

// Disk is the tier behind host memory. Read and Write return at once, and each later yields one Outcome. Until then,
// nothing else may write to the host page.
type Disk interface {
	Has(Key) bool
	// Touch is like Has, and also makes the page the most recently used.
	Touch(Key) bool
	Read(key Key, hostPage int32)
	Write(key Key, hostPage int32)
	// Outcomes appends the outcomes that are new since the last call.
	Outcomes([]Outcome) []Outcome
	// ReadSeconds returns how long reading a page has recently taken.
	ReadSeconds() float64
	// Pages returns about how many pages the disk has room for.
	Pages() int
}

// Outcome is the end of a Read or a Write.
type Outcome struct {
	HostPage int32
	// Lost says that a read failed, and that the disk no longer has the page.
	Lost bool
}

// Tiers tracks the pages that have been offloaded to host memory and to disk. A page's copy stays when the page is
// restored to the device, so that evicting the page again costs nothing. Tiers is not safe for concurrent use.
type Tiers struct {
	pages []hostPage
	index map[Key]*hostPage
	// spare lists the host pages that may be overwritten, least recently used first.
	spare list.List
	disk  Disk
	// retained counts the Retains of each key. The pages of these keys are not spare.
	retained map[Key]int
	inUse    int // how many host pages have users

	// Reserve, if set, is called before each host page's first use. While that page's memory is pending, no page is
	// offloaded or fetched. The tier ends at the first page that is neither reserved nor pending.
	Reserve  func(hostPage int32) (reserved, pending bool)
	reserved int  // how many pages Reserve has granted
	pending  bool // the batch being planned went without a page whose memory was pending

	batch      *graph.Batch // the batch being planned
	copyBudget int          // how many more copies may run while that batch computes
	diskJobs   int          // reads and writes that have no outcome yet
	outcomes   []Outcome    // scratch
}

type hostPage struct {
	number  int32
	key     Key
	filled  bool          // the contents of key's page have arrived
	fetched bool          // it was read from the disk, and has not been loaded since
	users   int           // the copies and disk jobs that are using it
	element *list.Element // in the spare list, or nil
}

// NewTiers returns empty tiers. disk may be nil.
func NewTiers(hostPages int, disk Disk) *Tiers {
	t := &Tiers{pages: make([]hostPage, hostPages), index: map[Key]*hostPage{}, retained: map[Key]int{}, disk: disk}
	for i := range t.pages {
		t.pages[i] = hostPage{number: int32(i), element: t.spare.PushBack(&t.pages[i])}
	}
	return t
}

func (t *Tiers) hasDisk() bool { return t != nil && t.disk != nil }

// diskHasRoom reports whether the disk may start another job. However slow the disk is, half of the host's pages are
// left for other uses.
func (t *Tiers) diskHasRoom() bool { return 2*t.diskJobs < len(t.pages) }

// Begin takes in the disk's outcomes, and starts a batch to which copies will be added. copyBudget is how many pages
// can be copied while the batch computes.
func (t *Tiers) Begin(b *graph.Batch, copyBudget int) {
	t.batch = b
	t.copyBudget = copyBudget
	t.pending = false
	if t.diskJobs == 0 {
		return
	}
	t.outcomes = t.disk.Outcomes(t.outcomes[:0])
	for _, o := range t.outcomes {
		t.diskJobs--
		p := &t.pages[o.HostPage]
		p.filled = !o.Lost
		if o.Lost {
			delete(t.index, p.key)
		}
		t.dropUser(p)
	}
}

// End records that a batch's copies have run. The pages that it offloaded go on to the disk.
func (t *Tiers) End(b *graph.Batch) {
	for _, offloaded := range [][]graph.Copy{b.Evictions, b.Saves} {
		for _, c := range offloaded {
			p := &t.pages[c.To]
			p.filled = true
			if t.disk != nil && !t.disk.Touch(p.key) {
				t.write(p)
			}
			t.dropUser(p)
		}
	}
	for _, c := range b.Loads {
		t.dropUser(&t.pages[c.From])
	}
}

// write starts to write a host page to the disk, unless the disk is too busy.
func (t *Tiers) write(p *hostPage) bool {
	if !t.diskHasRoom() {
		return false
	}
	t.addUser(p)
	t.diskJobs++
	t.disk.Write(p.key, p.number)
	return true
}

// HostUsage returns how many host pages hold a page or are about to, and how many there are.
func (t *Tiers) HostUsage() (filled, size int) { return len(t.index), len(t.pages) }

// Busy reports whether a copy or the disk is using any host page.
func (t *Tiers) Busy() bool { return t.inUse > 0 }

func (t *Tiers) addUser(p *hostPage) {
	p.users++
	if p.users == 1 {
		t.inUse++
	}
	if p.element != nil {
		t.unlistSpare(p)
	}
}

func (t *Tiers) dropUser(p *hostPage) {
	p.users--
	if p.users == 0 {
		t.inUse--
	}
	t.listIfSpare(p)
}

// listIfSpare makes a page the most recently used of the spare pages, unless it is in use or retained.
func (t *Tiers) listIfSpare(p *hostPage) {
	retained := p.filled && t.retained[p.key] > 0
	if p.users == 0 && !retained {
		p.element = t.spare.PushBack(p)
	}
}

func (t *Tiers) unlistSpare(p *hostPage) {
	t.spare.Remove(p.element)
	p.element = nil
}

// allocate returns a host page, with one user, for a key that the host lacks. It returns nil if no page is spare, or
// if the next page's memory is pending.
func (t *Tiers) allocate(key Key) *hostPage {
	t.reserveNext()
	if t.pending || t.spare.Len() == 0 {
		return nil
	}
	p := t.spare.Front().Value.(*hostPage)
	if t.index[p.key] == p {
		delete(t.index, p.key)
	}
	p.key = key
	p.filled = false
	p.fetched = false
	t.index[key] = p
	t.addUser(p)
	return p
}

// offload copies a device page to the host, and reports whether the host has the page or will have it. An evicted page
// is copied before the batch computes. Any other is copied while it computes, within the copy budget.
//
// A context's last pages leave the device before its first, so they are the first to leave the host too.
func (t *Tiers) offload(key Key, page int32, evicted bool) bool {
	if p := t.index[key]; p != nil {
		if evicted && p.element != nil {
			t.spare.MoveToBack(p.element)
		}
		if evicted && t.disk != nil {
			t.disk.Touch(key)
		}
		return true
	}
	if !evicted && t.copyBudget <= 0 {
		return false
	}
	p := t.allocate(key)
	switch {
	case p == nil:
		return false
	case evicted:
		t.batch.Evictions = append(t.batch.Evictions, graph.Copy{From: page, To: p.number})
	default:
		t.copyBudget--
		t.batch.Saves = append(t.batch.Saves, graph.Copy{From: page, To: p.number})
	}
	return true
}

// flush sends a device page towards the disk. It reports false if the page must be offered again later.
func (t *Tiers) flush(key Key, page int32) bool {
	switch p := t.index[key]; {
	case len(t.pages) == 0: // the page can never get to the disk, so nothing should wait for it
		return true
	case t.disk.Has(key) || p != nil && p.users > 0:
		return true
	case p != nil:
		return t.write(p)
	}
	return 2*t.inUse < len(t.pages) && t.offload(key, page, false)
}

// Location is the nearest tier that has a page.
type Location uint8

// The locations, from the furthest.
const (
	Nowhere Location = iota
	OnDisk
	InTransit // on its way to the host
	OnHost
)

// Find looks for a page in the tiers.
func (t *Tiers) Find(key Key) Location {
	switch p := t.index[key]; {
	case p != nil && p.filled:
		return OnHost
	case p != nil:
		return InTransit
	case t.disk != nil && len(t.pages) > 0 && t.disk.Has(key): // reading needs a host page
		return OnDisk
	}
	return Nowhere
}

// Fetch starts to read a page that is OnDisk into the host, unless the disk is too busy.
func (t *Tiers) Fetch(key Key) {
	if !t.diskHasRoom() {
		return
	}
	if p := t.allocate(key); p != nil {
		p.fetched = true
		t.diskJobs++
		t.disk.Read(key, p.number)
	}
}

// CanLoad reports whether the batch's copy budget allows another Load.
func (t *Tiers) CanLoad() bool { return t.copyBudget > 0 }

// Load restores a page that is OnHost to a device page. The contents are there once the batch has run. It reports
// whether the page had to be read from the disk for this.
func (t *Tiers) Load(key Key, page int32) (fromDisk bool) {
	p := t.index[key]
	fromDisk = p.fetched
	p.fetched = false
	t.addUser(p)
	t.copyBudget--
	t.batch.Loads = append(t.batch.Loads, graph.Copy{From: p.number, To: page})
	return fromDisk
}
