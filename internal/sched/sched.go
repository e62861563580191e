package sched

import (
	"math"
	"slices"

	"lathe/internal/graph"
	"lathe/internal/kvcache"
	"lathe/internal/spec"
)

// Counts are totals over the scheduler's life.
type Counts struct {
	// Queried counts the prompt tokens that were looked up in the prefix cache, and Hits the tokens that were found.
	Queried, Hits int64
	// HostHits and DiskHits are the parts of Hits that had to be restored from those tiers.
	HostHits, DiskHits int64
	// Restored counts the tokens that came back from host memory or disk.
	Restored    int64
	Preemptions int64
}

// Scheduler decides which sequences run in each step. It is not safe for concurrent use.
type Scheduler struct {
	Counts

	config    Config
	cache     *kvcache.Cache
	tiers     *kvcache.Tiers // nil if nothing is offloaded
	waiting   queue
	running   []*Seq // the admitted sequences, sorted by order
	freeSlots []int
	pins      pins
	workflows workflows
	rotation  rotation
	pace      pace
	replies   replyLengths

	now    float64
	serial int // the number of sequences added so far
	steps  int // the number of the step being planned

	stepsInFlight     int  // planned and not yet committed
	guidedInFlight    bool // a step in flight samples a token on which a mask that cannot be deferred depends
	snapshotsInFlight int  // being saved by the steps in flight
	borrowingInFlight int  // steps, the one being planned included, whose prefill chunks have borrowed window pages

	// forcedUntil is the step up to which more text that a grammar forces is expected.
	forcedUntil int

	// unfit is the front of the queue if it did not fit the KV cache. It is not tried again until something that
	// could help it, such as freed memory, sets unfit to nil.
	unfit *Seq
	// shortfall is how many pages unfit lacks.
	shortfall int
	// preemptionTried and backfillTried keep those searches from being repeated for unfit in every step.
	preemptionTried, backfillTried bool
	// diskDeadline is the earliest time at which a sequence will stop waiting for the disk, as of the last Plan.
	diskDeadline float64

	prefills []*Seq        // during Plan, the admitted sequences that are not decoding yet
	growths  []replyGrowth // scratch
	asks     []spec.Ask    // scratch
}

// New returns a scheduler with an empty KV cache.
func New(c Config) *Scheduler {
	s := &Scheduler{
		config:       c,
		waiting:      newQueue(),
		workflows:    newWorkflows(),
		pace:         pace{lightStep: math.Inf(1)},
		replies:      replyLengths{usual: initialReplyLength},
		diskDeadline: math.Inf(1),
	}
	pool := kvcache.Config{
		Pages:         c.Limits.Pages,
		StatePages:    c.StatePages,
		Groups:        c.Groups,
		PrefixCaching: c.PrefixCaching,
		WholePages:    !s.uses(TokenReuse),
		Watcher:       c.Watcher,
	}
	if s.uses(Worth) {
		pool.Worth = s.worth
	}
	if c.PrefixCaching && c.Limits.HostPages > 0 {
		s.tiers = kvcache.NewTiers(c.Limits.HostPages, c.Disk)
		pool.Tiers = s.tiers
	}
	s.cache = kvcache.New(pool)
	for slot := c.Limits.Slots - 1; slot >= 0; slot-- {
		s.freeSlots = append(s.freeSlots, slot)
	}
	return s
}

// Load returns the numbers of running and waiting sequences, and the number of pages that a new sequence could not
// have. Those pages include the contexts that are held for conversations. While a sequence is waiting for memory, all
// pages count.
func (s *Scheduler) Load() (running, waiting, pages int) {
	pages = s.cache.Size() - s.cache.Available()
	if s.waiting.Len() > 0 && s.waiting.front() == s.unfit {
		pages = s.cache.Size()
	}
	return len(s.running), s.waiting.Len(), pages
}

// NextRelease returns the earliest time at which Plan may release a held context, which changes the Load.
func (s *Scheduler) NextRelease() float64 { return s.pins.expiry }

// NextWake returns when to call Plan again after it found no work, if no request arrives and the disk finishes nothing
// before then. It is infinite if only those events can make work.
func (s *Scheduler) NextWake() float64 {
	wake := s.diskDeadline
	if s.tiers.AwaitsMemory() {
		wake = min(wake, s.now+memoryPollSeconds)
	}
	if s.waiting.Len() == 0 {
		return wake
	}
	return min(wake, s.pins.expiry, s.waiting.overdueAt())
}

// Interrupted tells the scheduler that other work has used the device, so the steps in flight must not be timed.
func (s *Scheduler) Interrupted() { s.pace.untimed = s.stepsInFlight }

// Copying reports whether any page is being offloaded or restored, or waits for host memory to pass through.
func (s *Scheduler) Copying() bool { return s.tiers != nil && s.tiers.Busy() || s.tiers.AwaitsMemory() }

// Add queues a sequence. The sequence must ask for at least one result, and must fit the KV cache alone.
func (s *Scheduler) Add(q *Seq, now float64) {
	q.PromptLen = len(q.Tokens)
	q.reported = q.PromptLen
	if q.ScorePrompt {
		q.reported = 1 + q.ScoreStart
	}
	if q.reported >= q.limit() {
		panic("sched: the sequence has nothing to compute")
	}
	if s.config.Groups.Pages(q.limit()-1)+s.config.StatePages > s.cache.Size() {
		panic("sched: the sequence cannot fit the KV cache")
	}
	s.Readmit(q, now)
}

// Readmit queues a sequence that Withdraw has returned.
func (s *Scheduler) Readmit(q *Seq, now float64) {
	s.now = now
	s.serial++
	q.Tokens = slices.Clip(q.Tokens) // appending the reply must not write to the caller's array
	q.order = order{priority: q.Priority, firstSerial: s.serial, serial: s.serial}
	s.holdImages(q)
	if s.config.PrefixCaching {
		s.arrive(q)
	}
	s.enqueue(q)
}

func (s *Scheduler) enqueue(q *Seq) {
	size := q.PromptLen + s.replies.expect(q)
	if !s.mayBackfill(q) {
		// Backfilling stops when it reaches this sequence, so the sequence must sort after every small one.
		size = max(size, s.maxSmallBlocks()*graph.PageTokens+s.replies.usual+1)
	}
	s.waiting.add(q, size, s.now)
	s.backfillTried = false
}

// Cancel ends a sequence at any stage. The tokens that it has computed stay in the prefix cache.
func (s *Scheduler) Cancel(q *Seq) {
	if q.End != Unfinished {
		return
	}
	q.End = Cancelled
	if q.admitted {
		s.vacate(q)
		return
	}
	s.waiting.remove(q, s.now)
	s.unpin(&q.pin, s.useNow(q.flow))
	s.unretain(q)
	s.dropImages(q)
}

// preempt sends the running sequence that is last in the order back to the queue, and returns it.
func (s *Scheduler) preempt() *Seq {
	q := s.running[len(s.running)-1]
	s.vacate(q)
	s.enqueue(q)
	s.Preemptions++
	return q
}

// vacate frees the slot and the pages of a sequence that has ended or is being preempted. The results of its steps in
// flight will be ignored.
func (s *Scheduler) vacate(q *Seq) {
	i, _ := slices.BinarySearchFunc(s.running, q, compareSeqs)
	s.running = slices.Delete(s.running, i, i+1)
	s.freeSlots = append(s.freeSlots, q.slot)
	s.unfit = nil

	ended := q.End != Unfinished
	if ended && s.config.Chooser != nil {
		q.Speculation.Tokens = q.Tokens
		s.config.Chooser.Finish(q.Speculation)
	}
	s.releasePages(q, ended)
	q.residency = residency{epoch: q.epoch + 1}
	for i := range q.Images {
		q.Images[i].Embeddings = nil
	}
	if ended {
		s.dropImages(q)
	}
}

// releasePages leaves everything that a departing sequence has computed in the prefix cache.
func (s *Scheduler) releasePages(q *Seq, ended bool) {
	use := s.useWanted()
	if ended {
		use = s.useNow(q.flow)
	}
	s.unpin(&q.pin, use)
	s.unretain(q)
	s.abandonRestore(q, use)
	s.leaveState(q)
	s.publish(q)
	s.cache.ConvertToPin(&q.lease, s.mainTokens(q.tokensForCache()[:q.computed]))
	s.cache.KeepPublished(&q.window.Lease)
	s.cache.Release(&q.state, use)
	if ended && q.opened {
		s.depart(q) // which may take over the main lease
	}
	s.cache.Release(&q.lease, use)
	s.cache.Release(&q.window.Lease, use)
}
