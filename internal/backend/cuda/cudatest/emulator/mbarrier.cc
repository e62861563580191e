// mbarriers, and the asynchronous copies that signal them. A copy completes as late as it may: when a thread waits for
// its barrier, and no other thread can run.
#include "hopper.h"

namespace {

constexpr int MAX_BARRIERS = 128, MAX_COUNT = (1 << 20) - 1;
// A barrier's eight bytes hold this number plus its index, so that a stray store to it is noticed.
constexpr uint64_t TAG = 0x6d62617272696572;

// A TMA load, or the arrival that follows a thread's cp.async copies.
struct Signal {
  Event event;
  int bytes, arrivals;
  std::function<void()> land;
};

struct Barrier : WaitQueue {
  unsigned address, phase;
  int arrivals;  // in each phase
  int missing_arrivals, missing_bytes;
  Event init;
  AsyncAgent tma;
  std::deque<Signal> in_flight;
  Clock arrived, completed;      // `completed` is the value of `arrived` when the last phase completed
  std::vector<Event> observers;  // the successful waits since then

  bool has_work() const override { return !in_flight.empty(); }

  std::string describe() const override {
    std::string lack = std::to_string(missing_arrivals) + " of its " + std::to_string(arrivals) + " arrivals";
    if (missing_bytes > 0) lack += " and " + std::to_string(missing_bytes) + " bytes";
    if (missing_bytes < 0) lack += " and has had " + std::to_string(-missing_bytes) + " bytes more than it expects";
    return "phase " + std::to_string(phase) + " of the mbarrier at byte " + std::to_string(address) +
           ", which lacks " + lack;
  }

  // A wait sees only the parity. So a warp hangs if two phases can complete while it is not looking. One lane stands
  // for its warp, because warp-wide instructions keep the lanes together without ordering their accesses.
  void check_no_warp_is_lapped(void* caller) {
    uint32_t waited = 0, ordered = 0;
    for (const Event& wait : observers) {
      waited |= 1u << wait.agent / 32;
      ordered |= uint32_t(arrived.follows(wait)) << wait.agent / 32;
    }
    if (waited != ordered)
      fail("the mbarrier at byte " + std::to_string(address) + " may complete another phase before warp " +
               std::to_string(__builtin_ctz(waited & ~ordered)) + " has seen the last one",
           caller);
    observers.clear();
  }

  void count(int new_arrivals, int new_bytes, void* caller) {
    missing_arrivals -= new_arrivals;
    missing_bytes -= new_bytes;
    if (missing_arrivals < 0) fail("more arrivals than an mbarrier's phase takes", caller);
    if (std::abs(missing_bytes) > MAX_COUNT) fail("an mbarrier's count of bytes overflows", caller);
    if (missing_arrivals || missing_bytes) return;
    if (running.checked) {
      check_no_warp_is_lapped(caller);
      completed.join(arrived);
    }
    phase++;
    missing_arrivals = arrivals;
    wake_all();
  }

  void land_oldest(void* caller) {
    const Signal signal = std::move(in_flight.front());
    in_flight.pop_front();
    signal.land();
    if (signal.event.agent >= 0) arrived.learn(signal.event);
    count(signal.arrivals, signal.bytes, caller);
  }
};

Barrier barriers[MAX_BARRIERS];
unsigned barrier_count;

uint64_t& tag_at(unsigned address, void* caller) {
  return *reinterpret_cast<uint64_t*>(shared_at(address, 8, 8, caller));
}

Barrier& barrier_at(unsigned address, void* caller) {
  const uint64_t index = tag_at(address, caller) - TAG;
  if (index >= barrier_count || barriers[index].address != address)
    fail("use of an mbarrier that is not initialized, or was overwritten", caller);
  if (running.checked && !own_clock().follows(barriers[index].init)) fail("race with mbarrier_init", caller);
  return barriers[index];
}

}  // namespace

void reset_mbarriers() { barrier_count = 0; }

bool is_tma_load_in_flight() {
  for (unsigned b = 0; b < barrier_count; b++)
    for (const Signal& signal : barriers[b].in_flight)
      if (signal.bytes) return true;
  return false;
}

Event start_tma_load(unsigned address, int bytes, std::function<void()> land, void* caller) {
  Barrier& barrier = barrier_at(address, caller);
  if (running.checked && !own_clock().follows_fence_after(barrier.init))
    fail("no proxy fence between mbarrier_init and TMA", caller);
  const Event event = barrier.tma.issue(AgentKind::TMA, caller);
  barrier.in_flight.push_back({event, bytes, 0, std::move(land)});
  return event;
}

void emulator_mbarrier_init(unsigned address, int arrivals) {
  uint64_t& tag = tag_at(address, CALLER);
  check(&tag, 8, 8, WRITE, CALLER);
  if (arrivals < 1 || arrivals > MAX_COUNT) fail("an mbarrier's count of arrivals is out of range", CALLER);
  if (barrier_count == MAX_BARRIERS) fail("the emulator cannot follow so many mbarriers", CALLER);
  tag = TAG + barrier_count;
  Barrier& barrier = barriers[barrier_count++];
  reset_in_place(barrier);
  barrier.address = address;
  barrier.arrivals = barrier.missing_arrivals = arrivals;
  barrier.init = own_event();
}

void emulator_mbarrier_arrive(unsigned address) {
  Barrier& barrier = barrier_at(address, CALLER);
  release_into(barrier.arrived);
  barrier.count(1, 0, CALLER);
}

void emulator_mbarrier_expect_tx(unsigned address, int bytes) { barrier_at(address, CALLER).count(0, -bytes, CALLER); }

void emulator_cp_async_mbarrier_arrive(unsigned address) {
  Barrier& barrier = barrier_at(address, CALLER);
  Thread& thread = self();
  const unsigned issued = thread.landed + thread.copies.size();
  barrier.missing_arrivals++;
  barrier.in_flight.push_back({last_copy(), 0, 1, [&thread, issued] {
                                 while (thread.landed < issued) land_copy(thread, nullptr);
                               }});
}

bool emulator_mbarrier_try_wait(unsigned address, unsigned parity) {
  Barrier& barrier = barrier_at(address, CALLER);
  if (parity > 1) fail("an mbarrier's parity is neither 0 nor 1", CALLER);
  while (barrier.phase % 2 == parity) {
    const bool woken = barrier.wait(CALLER);
    while (!woken && barrier.phase % 2 == parity && barrier.has_work()) barrier.land_oldest(CALLER);
  }
  acquire_from(barrier.completed);
  if (running.checked) barrier.observers.push_back(own_event());
  return true;
}
