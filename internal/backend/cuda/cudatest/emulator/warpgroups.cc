// What some of a block's warps do together: warpgroup-wide instructions, setmaxnreg and named barriers. The emulator
// runs each warp on its own, and compares the sequences of warpgroup-wide instructions that the four warps issue.
#include "hopper.h"

namespace {

// The instructions that any warp of each warpgroup has issued, and how many of them each warp has.
std::vector<std::pair<Instruction, uint64_t>> sequences[MAX_WARPS / 4];
size_t issued[MAX_WARPS];

int registers[MAX_WARPS];  // of each thread

// The registers that a block got at its launch and that no warp holds now, counted for one lane. Warp w takes them from
// pool w % 4, as an SM has four register files.
struct Pool : WaitQueue {
  int spare;

  std::string describe() const override {
    return "registers in setmaxnreg_inc, with " + std::to_string(spare) + " a thread to spare";
  }
} pools[4];

struct NamedBarrier : WaitQueue {
  int threads;
  Clock arrived, completed;

  std::string describe() const override {
    return "a named barrier, which lacks " + std::to_string(threads - waiters.size()) + " threads";
  }
};
std::map<int, NamedBarrier> named_barriers;

}  // namespace

void reset_warpgroups() {
  for (auto& sequence : sequences) sequence.clear();
  for (Pool& pool : pools) pool = {};
  named_barriers.clear();
  std::fill_n(issued, MAX_WARPS, 0);
  // The block starts with as many of the SM's 65,536 registers as divide evenly, at best.
  std::fill_n(registers, MAX_WARPS, std::min(256, 65536 / running.what->kernel->threads / 8 * 8));
}

void check_warpgroup_agrees(Instruction instruction, uint64_t operands, void* caller) {
  auto& sequence = sequences[running.thread / 128];
  const size_t position = issued[running.thread / 32]++;
  if (position == sequence.size()) sequence.emplace_back(instruction, operands);
  if (sequence[position] != std::pair(instruction, operands))
    fail("the warps of a warpgroup issue different instructions", caller);
}

bool have_warpgroups_agreed() {
  for (int warp = 0; warp < MAX_WARPS; warp++)
    if (issued[warp] != sequences[warp / 4].size()) return false;
  return true;
}

void emulator_setmaxnreg(int count, bool increase) {
  void* const caller = CALLER;
  with_warp(SETMAXNREG, count, caller, [&](int**) { check_warpgroup_agrees(SETMAXNREG, count, caller); });
  if (running.thread % 32 == 0) {
    int& held = registers[running.thread / 32];
    Pool& pool = pools[running.thread / 32 % 4];
    if (count % 8 || count < 24 || count > 256) fail("setmaxnreg takes a multiple of 8 from 24 to 256", caller);
    if (increase ? count < held : count > held) fail("setmaxnreg changes the count in the wrong direction", caller);
    while (count - held > pool.spare) pool.wait(caller);
    pool.spare -= count - held;
    held = count;
    pool.wake_all();
  }
  with_warp(SETMAXNREG, count, caller, [](int**) {});
}

void emulator_sync_named(int number, int count) {
  NamedBarrier& barrier = named_barriers[number];
  if (!barrier.waiters.empty() && barrier.threads != count) fail("threads disagree on a named barrier's size", CALLER);
  barrier.threads = count;
  release_into(barrier.arrived);
  if (int(barrier.waiters.size()) + 1 < count) {
    barrier.wait(CALLER);
  } else {
    barrier.completed.join(barrier.arrived);
    barrier.wake_all();
  }
  acquire_from(barrier.completed);
}
