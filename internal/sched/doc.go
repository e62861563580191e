// Package sched is the scheduler: it does continuous batching with chunked prefill, admission and preemption. It works
// on token, page and slot numbers alone and is told the time, so it runs unchanged in tests and in simulations. One
// goroutine calls Add, Cancel, Plan and Commit.
//
// # The life of a request
//
// Each reply is a Seq, and passes through these stages:
//
//  1. Waiting. Add puts the sequence in the queue (queue.go), which is sorted by its order: its priority, and then the
//     age of its conversation. If it continues an earlier conversation (workflow.go), its cached context is pinned.
//  2. Admitted. It gets a slot once the KV cache has room for its prompt and for the expected growth of all running
//     replies (admit.go). Small sequences may pass one that does not fit (backfill.go), and a sequence with a better
//     priority preempts running ones (priority.go). Its cached prefix is pinned, but it has no pages of its own yet.
//  3. Opened. It first waits for any of its prefix that is being restored from host memory or disk (restore.go), or
//     that another sequence, its leader, is computing. It then takes a lease on the longest cached prefix (open.go).
//  4. Prefill. The rest of its prompt is computed in chunks (plan.go), which are sized to keep steps short (pace.go).
//  5. Decode. Each step gives it one row, and one more for each draft token to verify (draft.go). Under a grammar,
//     each row also needs a mask (masks.go).
//  6. Ended. Commit sees its last token (commit.go). Its pages stay in the prefix cache, and may be pinned until its
//     conversation returns (pin.go).
//
// Preemption sends a sequence from any of stages 2 to 5 back to the queue. Its pages stay in the prefix cache, so it
// recomputes only what is evicted while it waits.
//
// # Invariants
//
//   - Scheduling never changes a reply. It decides only when each row is computed.
//   - A step may be planned while earlier steps are in flight. The device runs steps in order, so a page or slot that
//     is released while a step still uses it can safely go to a later step. It must not go to another sequence in the
//     same step, so a sequence that is part of the step being planned is never preempted.
//   - For an opened sequence, computed <= planned, and its leases cover the planned tokens. Layers with a
//     sliding window hold pages only from the window of the committed tokens on (window.go).
//   - A sequence's epoch changes whenever it leaves its slot. Commit ignores the results of an earlier epoch.
//   - When the KV cache runs out, idle pages are evicted first, then pins are broken, and only then is a sequence
//     preempted. Pins and sequences are given up from the last in the order.
//   - Every sequence fits the KV cache alone, and the longest-waiting one is promoted after maxWaitSeconds. So no wait
//     is unbounded.
//   - A step that only decodes allocates no memory.
package sched
