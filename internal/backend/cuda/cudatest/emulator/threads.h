// The fibers that threads.cc runs, for the files that implement instructions which wait for other threads.
#pragma once
#include <deque>

#include "emulator.h"

// Saves this fiber's stack pointer and resumes another fiber, whose own call of switch_stack then returns `result`.
extern "C" Words switch_stack(void** from, void* to, Words result);

// Something that threads wait for, other than __syncthreads and a warp-wide instruction.
struct WaitQueue {
  std::vector<int> waiters;

  // Reports whether asynchronous work is in flight that could end the wait.
  virtual bool has_work() const { return false; }
  // Says what the waiters lack, for the report of a deadlock.
  virtual std::string describe() const = 0;

  // Blocks the running thread until wake_all, and then returns true. If no thread can run and has_work is true, it
  // returns false instead, and the caller must complete some of that work.
  bool wait(void* caller);
  void wake_all();
};

// A cp.async in flight.
struct Copy {
  void* to;
  char data[16];
  int size, group;
};
struct Thread {
  void* stack;
  enum { READY, AT_WARP, AT_BARRIER, IN_QUEUE, DONE } state;
  int waits_for;  // a barrier's line
  void* operands;
  Words result;  // of a warp's instruction
  void* caller;
  std::deque<Copy> copies;
  int commits;
  unsigned landed;   // how many of its copies are complete
  WaitQueue* queue;  // null once wake_all has been called
};
// The lanes that have reached a warp's next instruction, and their operands.
struct Warp {
  int arrived, instruction;
  MMA mma;
  const uint16_t* rows[32];
  unsigned long long shuffled[32];
};

constexpr int MAX_THREADS = 1024, MAX_WARPS = MAX_THREADS / 32;
constexpr int STACK = (32 << 10) + 320;  // the odd size spreads the stacks over the cache
extern char stacks[MAX_THREADS][STACK];
extern Thread threads[MAX_THREADS];
extern Warp warps[MAX_WARPS];
extern void* scheduler;
extern const char* kernel_error;

inline Thread& self() { return threads[running.thread]; }
inline Warp& own_warp() { return warps[running.thread / 32]; }
inline Thread* own_lanes() { return threads + running.thread / 32 * 32; }

// Completes a thread's oldest cp.async.
void land_copy(Thread& thread, void* caller);

// Switches to the next lane that can run, or else to the scheduler. It returns this thread's result. The frequent
// instructions end in a tail call of yield, so that a lane resumes directly in its kernel.
[[gnu::always_inline]] inline Words yield() {
  Thread& from = self();
  Thread& next = (&from)[running.thread % 32 < 31];
  const bool pass = !kernel_error && &next != &from && next.state == Thread::READY;
  running.thread += pass;
  return switch_stack(&from.stack, pass ? next.stack : scheduler, next.result);
}

enum Instruction {
  SYNC,
  SHUFFLE,
  SHUFFLE_FROM,
  BALLOT,
  LOAD,
  MULTIPLY,
  SETMAXNREG,
  WGMMA,
  WGMMA_FENCE,
  WGMMA_COMMIT,
  WGMMA_WAIT,
};

// Reports whether the running lane is the last to reach an instruction. It must then carry it out, or else yield.
[[gnu::always_inline]] inline bool arrives_last(Instruction instruction, void* caller) {
  Warp& warp = own_warp();
  if (warp.arrived && warp.instruction != instruction) fail("lanes of a warp are at different instructions", caller);
  warp.instruction = instruction;
  self().state = Thread::AT_WARP;
  self().caller = caller;
  if (++warp.arrived < 32) return false;
  warp.arrived = 0;
  Thread* lanes = own_lanes();
  for (int lane = 0; lane < 32; lane++) lanes[lane].state = Thread::READY;
  return true;
}

// Carries out an instruction whose operands and results are on the lanes' stacks. That is simpler, and slower.
template <class Operands, class F>
void with_warp(Instruction instruction, Operands& mine, void* caller, F execute) {
  self().operands = &mine;
  if (!arrives_last(instruction, caller)) return void(yield());
  Operands* all[32];
  for (int lane = 0; lane < 32; lane++) all[lane] = static_cast<Operands*>(own_lanes()[lane].operands);
  execute(all);
}
