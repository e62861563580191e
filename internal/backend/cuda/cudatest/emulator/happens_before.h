// Finds races on shared memory in Hopper's kernels, which order their accesses by mbarriers and not by __syncthreads.
//
// An agent is anything that makes accesses in sequence: a thread, a thread's cp.async copies, a warp's wgmmas, and so
// on. Asynchronous work is recorded when it is issued. A thread learns of it only by waiting for it, so the findings do
// not depend on the order in which the emulator runs the threads.
#pragma once
#include "threads.h"

enum class AgentKind { THREAD, CP_ASYNC, TMA, WGMMA };

// One moment of one agent. All agents take their times from one counter, so the times that an earlier block left in a
// clock are harmless.
struct Event {
  int agent;
  uint32_t time;
};

constexpr int MAX_AGENTS = 2 * MAX_THREADS + 256;

// A vector clock. It holds each agent's last event that happens before the present.
struct Clock {
  alignas(64) uint32_t known[MAX_AGENTS];
  // The same, but only along paths that have a proxy fence.
  alignas(64) uint32_t fenced[MAX_AGENTS];

  bool follows(Event e) const { return known[e.agent] >= e.time; }
  bool follows_fence_after(Event e) const { return fenced[e.agent] >= e.time; }
  void learn(Event e) { known[e.agent] = std::max(known[e.agent], e.time); }
  void join(const Clock& other);
};

// The asynchronous operations of one kind, of one owner. They complete in order.
struct AsyncAgent {
  Event last = {-1, 0};  // the agent is created by its first operation

  Event issue(AgentKind kind, void* caller);
};

void reset_happens_before();

const Clock& own_clock();
Event own_event();
// What every lane of the running warp knows.
const Clock& warp_clock();

// These synchronize the running thread. They do nothing in a launch that is not checked.
void release_into(Clock& clock);
void acquire_from(const Clock& clock);
void learn_of_completion(int thread, Event last);
void order_threads(int first, int count);  // as a barrier between them does

// Checks and records an access by `event`, which was issued at `clock`.
void access_shared(size_t at, size_t size, bool write, Event event, const Clock& clock, void* caller);

// These follow the running thread's cp.async copies.
Event last_copy();
void commit_copy_order();
void await_copy_order(int pending);
