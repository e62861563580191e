package sched

import (
	"cmp"
	"slices"

	"lathe/internal/graph"
	"lathe/internal/kvcache"
)

// Recurrent state can be reused only from a token at which a snapshot of it was saved, and a snapshot is as large as
// the KV of thousands of tokens. So snapshots are saved only where requests are likely to diverge or resume:
//
//   - where a prompt diverges from the cached prompts, or from a sequence that is waiting to reuse it;
//   - where the chat template will rewrite the history;
//   - before the prompt's last token, unless the previous point is less than a page away;
//   - where the sequence leaves its slot. The state's own pages then become the snapshot, with no copy.

// A snapshotPoint is a length at which a prefill chunk must end, so that the recurrent state can be saved.
type snapshotPoint struct {
	tokens int
	// own says that the sequence's own conversation may resume there. Other points are for other requests.
	own bool
}

func (q *Seq) addSnapshotPoint(point snapshotPoint) {
	i, found := slices.BinarySearchFunc(q.snapshotPoints, point, func(a, b snapshotPoint) int {
		return cmp.Compare(a.tokens, b.tokens)
	})
	if !found {
		q.snapshotPoints = slices.Insert(q.snapshotPoints, i, point)
	} else if point.own {
		q.snapshotPoints[i].own = true
	}
}

// resumeLengths returns the lengths within the prompt from which a sequence's conversation may resume. Prefixes
// shorter than a page get no snapshot.
func (s *Scheduler) resumeLengths(q *Seq) (lengths []int) {
	if !s.config.PrefixCaching {
		return nil
	}
	last := q.PromptLen - 1
	previous := 0
	if stable := min(q.StablePrefixLen, last); stable >= graph.PageTokens {
		lengths = append(lengths, stable)
		previous = stable
	}
	if last-previous >= graph.PageTokens {
		lengths = append(lengths, last)
	}
	return lengths
}

// usualStates returns how many recurrent states a sequence needs room for: its own, and usually one snapshot.
func (s *Scheduler) usualStates(q *Seq) int {
	if s.config.PrefixCaching && q.PromptLen > graph.PageTokens {
		return 2
	}
	return 1
}

// snapshotCost returns how many available pages it would take to hold a whole snapshot on the device.
func (s *Scheduler) snapshotCost(snapshot kvcache.Snapshot) int {
	m, _ := s.cache.FindSnapshot(snapshot)
	return m.Cost(len(s.cache.SnapshotTokens(snapshot)))
}

// openState gives an opening sequence its recurrent state, copied from the pinned snapshot if there is one, and chooses
// its snapshot points. The prompt has its first matched tokens in common with some cached prompt.
func (s *Scheduler) openState(step *Step, q *Seq, snapshot []kvcache.Lease, matched int) {
	s.cache.Grow(&q.state, s.config.StatePages*graph.PageTokens)
	for i := range snapshot {
		step.Batch.Copies = kvcache.CopyFromSnapshot(step.Batch.Copies, &snapshot[i], &q.state, &q.lease, q.planned)
	}
	s.releaseAll(snapshot, s.useNow(q.flow))

	q.snapshotPoints = slices.DeleteFunc(q.snapshotPoints, func(p snapshotPoint) bool { return p.tokens <= q.planned })
	q.resumePoints = nil
	for _, length := range s.resumeLengths(q) {
		if length > q.planned {
			q.addSnapshotPoint(snapshotPoint{tokens: length, own: true})
		} else {
			q.resumePoints = append(q.resumePoints, s.cache.NameSnapshot(&q.lease, q.tokensForCache()[:length]))
		}
	}
	s.pinResumePoints(q)

	if s.config.PrefixCaching && !q.started && matched >= q.planned+graph.PageTokens {
		// A turn that diverges only from its own conversation's last reply has found no prefix that others share.
		withinOwnReply := q.flow.turns > 0 && matched >= q.flow.promptLen-firstBackoff
		if !withinOwnReply {
			q.addSnapshotPoint(snapshotPoint{tokens: matched})
		}
	}
}

// pinResumePoints moves a running sequence's pin to its resumePoints.
func (s *Scheduler) pinResumePoints(q *Seq) {
	leases := s.pinSnapshots(q.resumePoints...)
	s.pinPrefix(q, prefix{})
	q.pin.snapshots = leases
	s.listPin(&q.pin)
}

// A pendingSnapshot is a snapshot that a step's copies will fill. It enters the prefix cache only when the step is
// committed. Otherwise it could be offloaded while still empty, because a step's evictions run before its copies.
type pendingSnapshot struct {
	owner    seqRef
	snapshot kvcache.Snapshot
	lease    kvcache.Lease
	own      bool // as in snapshotPoint
}

// saveState has a step begin by saving a snapshot, if the sequence has reached a snapshot point and there is room.
func (s *Scheduler) saveState(step *Step, q *Seq) {
	if len(q.snapshotPoints) == 0 || q.snapshotPoints[0].tokens > q.planned {
		return
	}
	point := q.snapshotPoints[0]
	q.snapshotPoints = q.snapshotPoints[1:]

	// Steps in flight may still be computing these tokens, but any step that reuses them will run later.
	tokens := q.tokensForCache()[:q.planned]
	s.cache.Publish(&q.lease, tokens)
	pending := pendingSnapshot{owner: q.ref(), snapshot: s.cache.NameSnapshot(&q.lease, tokens), own: point.own}
	if !s.cache.Grow(&pending.lease, len(s.cache.SnapshotTokens(pending.snapshot))) {
		return
	}
	step.Batch.Copies = kvcache.CopyToSnapshot(step.Batch.Copies, &pending.lease, &q.state, &q.lease, q.planned)
	step.snapshots = append(step.snapshots, pending)
	q.lastStep = s.steps
	s.snapshotsInFlight++
}

// storeState puts a snapshot that a step has saved in the prefix cache.
func (s *Scheduler) storeState(pending *pendingSnapshot) {
	q := pending.owner.seq
	s.cache.StoreSnapshot(&pending.lease, pending.snapshot)
	s.cache.Release(&pending.lease, s.useNow(q.flow))
	s.snapshotsInFlight--
	s.unfit = nil
	if pending.own && pending.owner.valid() {
		q.resumePoints = append(q.resumePoints, pending.snapshot)
		s.pinResumePoints(q)
	}
}

// leaveState turns the recurrent state of a sequence that leaves its slot into a snapshot. The steps in flight will
// take the state through every planned row, so it is useless if the token of any such row is still unknown, or if
// such a row may have been withheld.
func (s *Scheduler) leaveState(q *Seq) {
	if len(q.state.Pages) == 0 {
		return
	}
	if q.maskLate && q.planned >= len(q.Tokens) {
		q.computed = len(q.Tokens) - 1
		return
	}
	if q.End == Stopped && q.stepsInFlight == 1 {
		q.planned = len(q.Tokens) // the device accepts no draft after a stop token
	}
	q.computed = min(q.planned, len(q.Tokens))
	if !s.config.PrefixCaching || q.planned > len(q.Tokens) || q.computed < graph.PageTokens {
		return
	}
	tokens := q.tokensForCache()[:q.computed]
	s.cache.Publish(&q.lease, tokens)
	snapshot := s.cache.NameSnapshot(&q.lease, tokens)
	q.resumePoints = append(q.resumePoints, snapshot)
	kvcache.MovePartialPage(&q.state, &q.lease, len(tokens))
	s.cache.StoreSnapshot(&q.state, snapshot)
}

// replaceSnapshots gives a conversation the snapshots of its latest turn. Its earlier snapshots become the first pages
// to be evicted, unless they may belong to another conversation.
func (s *Scheduler) replaceSnapshots(flow *workflow, snapshots []kvcache.Snapshot) {
	if !flow.unsure {
		obsolete := slices.DeleteFunc(flow.snapshots, func(old kvcache.Snapshot) bool {
			return slices.Contains(snapshots, old)
		})
		// Pinning and releasing them marks them as last used long ago.
		s.releaseAll(s.pinSnapshots(obsolete...), kvcache.Use{At: s.now - forgetAfterSeconds})
	}
	flow.snapshots = slices.Clone(snapshots)
}
