#include "happens_before.h"

#include <algorithm>

namespace {

// An access to some of the bytes of a granule.
struct Record {
  uint32_t time;
  uint16_t agent, bytes;
};
constexpr size_t GRANULE = 16;
// A granule keeps the last write to each byte, and the reads since then.
struct Granule {
  std::vector<Record> writes, reads;
} granules[MAX_SHARED / GRANULE];

struct Agent {
  AgentKind kind;
  int thread;  // that first used it
} agents[MAX_AGENTS];
int agent_count;
uint32_t now;

Clock clocks[MAX_THREADS];
struct WarpClock {
  Clock clock;
  bool current;
} warp_clocks[MAX_WARPS];

struct Copies {
  AsyncAgent agent;
  std::vector<Event> commits;  // the last copy before each
} copies[MAX_THREADS];

// Starts a new event of a thread, so that its later accesses are not among those that it has released or fenced.
void advance(int thread) { clocks[thread].known[thread] = ++now; }

void copy_clock(Clock& to, const Clock& from) {
  std::copy_n(from.known, agent_count, to.known);
  std::copy_n(from.fenced, agent_count, to.fenced);
}

bool uses_async_proxy(int agent) {
  return agents[agent].kind == AgentKind::TMA || agents[agent].kind == AgentKind::WGMMA;
}

[[noreturn, gnu::noinline]] void report(const char* what, Record earlier, const Granule& granule, void* caller) {
  static const char* const names[] = {"another thread", "cp.async", "TMA", "wgmma"};
  const Agent& agent = agents[earlier.agent];
  const size_t at = (&granule - granules) * GRANULE + __builtin_ctz(earlier.bytes);
  fail(std::string(what) + " by " + names[int(agent.kind)] + " (thread " + std::to_string(agent.thread) +
           ", byte " + std::to_string(at) + " of shared memory)",
       caller);
}

void drop_empty(std::vector<Record>& records) {
  records.erase(std::remove_if(records.begin(), records.end(), [](Record r) { return !r.bytes; }), records.end());
}

// Keeps only each agent's last read of each byte. It leaves at least half of the vector free, so that it runs rarely.
[[gnu::noinline]] void compact(std::vector<Record>& reads) {
  static uint16_t read_later[MAX_AGENTS];
  for (const Record& read : reads) read_later[read.agent] = 0;
  for (auto read = reads.rbegin(); read != reads.rend(); ++read) {
    read->bytes &= ~read_later[read->agent];
    read_later[read->agent] |= read->bytes;
  }
  drop_empty(reads);
  reads.reserve(2 * reads.size());
}

void access_granule(Granule& granule, Record mine, bool write, const Clock& clock, void* caller) {
  for (const Record& earlier : granule.writes) {
    if (!(earlier.bytes & mine.bytes)) continue;
    const Event event = {earlier.agent, earlier.time};
    if (!clock.follows(event)) report("race with a write", earlier, granule, caller);
    if (uses_async_proxy(mine.agent) && !uses_async_proxy(earlier.agent) && !clock.follows_fence_after(event))
      report("no proxy fence after a write", earlier, granule, caller);
  }
  if (!write) {
    if (granule.reads.size() == granule.reads.capacity()) compact(granule.reads);
    return granule.reads.push_back(mine);
  }
  for (Record& earlier : granule.reads) {
    if (earlier.bytes & mine.bytes && !clock.follows({earlier.agent, earlier.time}))
      report("race with a read", earlier, granule, caller);
    earlier.bytes &= ~mine.bytes;
  }
  for (Record& earlier : granule.writes) earlier.bytes &= ~mine.bytes;
  drop_empty(granule.reads);
  drop_empty(granule.writes);
  granule.writes.push_back(mine);
}

}  // namespace

void Clock::join(const Clock& other) {
  const int count = agent_count;
  for (int a = 0; a < count; a++) known[a] = std::max(known[a], other.known[a]);
  for (int a = 0; a < count; a++) fenced[a] = std::max(fenced[a], other.fenced[a]);
}

Event AsyncAgent::issue(AgentKind kind, void* caller) {
  if (last.agent < 0) {
    if (agent_count == MAX_AGENTS) fail("the emulator cannot follow so many kinds of asynchronous work", caller);
    last.agent = agent_count++;
    agents[last.agent] = {kind, int(running.thread)};
  }
  last.time = ++now;
  return last;
}

void reset_happens_before() {
  const Kernel& kernel = *running.what->kernel;
  if (now > 1u << 31) {
    now = 0;
    memset(clocks, 0, sizeof clocks);
    memset(warp_clocks, 0, sizeof warp_clocks);
  }
  agent_count = kernel.threads;
  for (int t = 0; t < kernel.threads; t++) {
    agents[t] = {AgentKind::THREAD, t};
    copies[t] = {};
    advance(t);
  }
  for (WarpClock& warp : warp_clocks) warp.current = false;
  for (size_t g = 0; g * GRANULE < size_t(kernel.shared); g++) {
    granules[g].writes.clear();
    granules[g].reads.clear();
  }
}

const Clock& own_clock() { return clocks[running.thread]; }

Event own_event() { return {int(running.thread), own_clock().known[running.thread]}; }

const Clock& warp_clock() {
  auto& [common, current] = warp_clocks[running.thread / 32];
  if (current) return common;
  current = true;
  const Clock* lanes = clocks + running.thread / 32 * 32;
  const int count = agent_count;
  copy_clock(common, lanes[0]);
  for (int lane = 1; lane < 32; lane++) {
    for (int a = 0; a < count; a++) common.known[a] = std::min(common.known[a], lanes[lane].known[a]);
    for (int a = 0; a < count; a++) common.fenced[a] = std::min(common.fenced[a], lanes[lane].fenced[a]);
  }
  return common;
}

void release_into(Clock& clock) {
  if (!running.checked) return;
  clock.join(own_clock());
  advance(running.thread);
}

void acquire_from(const Clock& clock) {
  if (!running.checked) return;
  clocks[running.thread].join(clock);
  warp_clocks[running.thread / 32].current = false;
}

void learn_of_completion(int thread, Event last) {
  if (last.agent < 0) return;
  clocks[thread].learn(last);
  warp_clocks[thread / 32].current = false;
}

void order_threads(int first, int count) {
  if (!running.checked) return;
  static Clock all;
  std::fill_n(all.known, agent_count, 0);
  std::fill_n(all.fenced, agent_count, 0);
  for (int t = first; t < first + count; t++) all.join(clocks[t]);
  for (int t = first; t < first + count; t++) {
    copy_clock(clocks[t], all);
    advance(t);
    warp_clocks[t / 32].current = false;
  }
}

void emulator_fence_proxy_async() {
  if (!running.checked) return;
  Clock& clock = clocks[running.thread];
  std::copy_n(clock.known, agent_count, clock.fenced);
  advance(running.thread);
  warp_clocks[running.thread / 32].current = false;
}

void access_shared(size_t at, size_t size, bool write, Event event, const Clock& clock, void* caller) {
  for (const size_t end = at + size; at < end; at += GRANULE - at % GRANULE) {
    const size_t count = std::min(end - at, GRANULE - at % GRANULE);
    const uint16_t bytes = ((1u << count) - 1) << at % GRANULE;
    access_granule(granules[at / GRANULE], {event.time, uint16_t(event.agent), bytes}, write, clock, caller);
  }
}

void check_happens_before(size_t at, size_t size, Access access, void* caller) {
  if (access == END_COPY) return;
  const Event event =
      access == START_COPY ? copies[running.thread].agent.issue(AgentKind::CP_ASYNC, caller) : own_event();
  access_shared(at, size, access != READ, event, own_clock(), caller);
}

Event last_copy() { return copies[running.thread].agent.last; }

void commit_copy_order() { copies[running.thread].commits.push_back(last_copy()); }

void await_copy_order(int pending) {
  const std::vector<Event>& commits = copies[running.thread].commits;
  if (int(commits.size()) > pending) learn_of_completion(running.thread, commits.end()[-1 - pending]);
}
