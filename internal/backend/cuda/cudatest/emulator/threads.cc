// Runs a launch, one block at a time. Each GPU thread is a fiber that runs until it must wait for others. The last lane
// to reach a warp-wide instruction carries it out for the whole warp.
#include <unistd.h>

#include <algorithm>
#include <random>

#include "fragments.h"
#include "hopper.h"

Running running;
alignas(64) char stacks[MAX_THREADS][STACK];
Thread threads[MAX_THREADS];
Warp warps[MAX_WARPS];
void* scheduler;
const char* kernel_error;

// glibc's ucontext would cost a system call. This ends in a jump because the CPU would mispredict a return.
asm(R"(.text
.globl switch_stack
.hidden switch_stack
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax; jmp *%rax)");

namespace {

Index block;
bool awaited;
bool votes, any_vote;  // of __syncthreads_or, at the next barrier and at the last one
void* error_at;
std::string composed_error;  // holds kernel_error, if that is not a constant

void start() {
  running.what->kernel->run(running.what->args.data());
  if (!self().copies.empty()) fail("exit with asynchronous copies in flight", self().caller);
  if (running.sm90 && is_wgmma_in_flight()) fail("exit with a wgmma in flight", self().caller);
  self().state = Thread::DONE;
  yield();
}

// These carry out an instruction for the whole warp, and return the running lane's result.

template <bool TRANSPOSED>
[[gnu::noinline]] Words load_matrices() {
  const Warp& warp = own_warp();
  Thread* lanes = own_lanes();
  for (int lane = 0; lane < 32; lane++) {
    uint16_t numbers[8];
    for (int i = 0; i < 8; i++)
      numbers[i] = warp.rows[in_rows(lane, i, TRANSPOSED).row][in_rows(lane, i, TRANSPOSED).column];
    memcpy(&lanes[lane].result, numbers, sizeof numbers);
  }
  return self().result;
}

[[gnu::noinline]] Words multiply(bool f16) {
  MMA& mma = own_warp().mma;
  Thread* lanes = own_lanes();
  emulator_tensor_core(mma, f16, running.capability);
  for (int lane = 0; lane < 32; lane++) {
    const auto sum = [&](int i) { return __builtin_bit_cast(unsigned, mma.c[in_c(lane, i).column][in_c(lane, i).row]); };
    lanes[lane].result = Words{sum(0), sum(1), sum(2), sum(3)};
  }
  return self().result;
}

// Returns the source lines of an address in a kernel, innermost first, leaving out the emulator's headers.
std::string source_of(const Kernel& kernel, void* address) {
  char line[512];
  snprintf(line, sizeof line, "addr2line -i -s -e %s %tx", kernel.path.c_str(),
           static_cast<char*>(address) - 1 - kernel.image);
  std::string places;
  FILE* out = popen(line, "r");
  while (out && fgets(line, sizeof line, out))
    if (!strstr(line, "ptx.cuh") && strncmp(line, "sm90.cuh", 8))
      places += " " + std::string(line, strcspn(line, " \n"));
  if (out) pclose(out);
  return places;
}

void reset_hopper() {
  reset_happens_before();
  reset_mbarriers();
  reset_tma();
  reset_warpgroups();
  reset_wgmma();
}

void end_hopper_block() {
  land_tma_stores();
  running.thread = 0;
  error_at = self().caller;
  if (is_tma_load_in_flight()) kernel_error = "exit with a TMA load in flight";
  if (!have_warpgroups_agreed()) kernel_error = "only some warps of a warpgroup issue an instruction";
}

// Reports whether a thread has been woken. If none has, it resumes one to complete the work that the thread waits for.
bool can_resume_a_waiter(int count) {
  if (std::any_of(threads, threads + count, [](const Thread& t) { return t.state == Thread::READY; })) return true;
  for (int t = 0; t < count; t++) {
    if (threads[t].state != Thread::IN_QUEUE || !threads[t].queue->has_work()) continue;
    std::vector<int>& waiters = threads[t].queue->waiters;
    waiters.erase(std::find(waiters.begin(), waiters.end(), t));
    threads[t].state = Thread::READY;
    return true;
  }
  return false;
}

// Reports whether any thread is left in a WaitQueue. The error then names every such queue, since any may be the cause.
bool report_deadlock_in_queues(int count) {
  std::vector<const WaitQueue*> named;
  composed_error = "deadlock:";
  for (int t = 0; t < count; t++) {
    const Thread& thread = threads[t];
    if (thread.state != Thread::IN_QUEUE || std::count(named.begin(), named.end(), thread.queue)) continue;
    composed_error += (named.empty() ? " thread " : "; thread ") + std::to_string(t) + ", at" +
                      source_of(*running.what->kernel, thread.caller) + ", waits for " + thread.queue->describe();
    named.push_back(thread.queue);
    running.thread = t;
    error_at = thread.caller;
    kernel_error = composed_error.c_str();
  }
  return !named.empty();
}

void run_block(int count) {
  running.block = running.barrier = ++running.now;
  memset(shared_bytes, 0xff, running.what->kernel->shared);
  for (Warp& warp : warps) warp.arrived = 0;
  start_block_order();
  running.peer_write = running.peer_acquire = running.failed_polls = 0;
  votes = false;
  if (running.sm90) reset_hopper();
  for (int t = 0; t < count; t++) {
    void** top = reinterpret_cast<void**>(stacks[t] + STACK);
    top[-2] = reinterpret_cast<void*>(start);
    threads[t].stack = top - 8;
    threads[t].state = Thread::READY;
    threads[t].commits = 0;
    threads[t].landed = 0;
    running.early[t] = running.what->overlap;
  }
  for (;;) {
    for (int t = 0; t < count; t++) {
      if (threads[t].state != Thread::READY) continue;
      running.thread = t;
      switch_stack(&scheduler, threads[t].stack, threads[t].result);
      if (kernel_error) return;
      t = t / 32 * 32 - 1;  // the warp goes on for as long as it can
    }
    if (running.sm90 && can_resume_a_waiter(count)) continue;
    if (running.sm90 && report_deadlock_in_queues(count)) return;
    const Thread* first = nullptr;
    for (running.thread = 0; int(running.thread) < count; running.thread++) {
      Thread& thread = self();
      if (thread.state == Thread::DONE) continue;
      if (!first) first = &thread;
      if (thread.state == Thread::AT_WARP || thread.waits_for != first->waits_for) {
        kernel_error = "deadlock: not every thread reaches this instruction";
        error_at = thread.caller;
        return;
      }
      thread.state = Thread::READY;
    }
    if (!first && running.sm90) end_hopper_block();
    if (!first) return;
    if (running.sm90) order_threads(0, count);
    running.barrier = ++running.now;
    pass_barrier_order();
    any_vote = votes;
    votes = false;
  }
}

}  // namespace

void fail(const char* what, void* caller) {
  kernel_error = what;
  error_at = caller;
  yield();
  abort();
}

void fail(const std::string& what, void* caller) {
  composed_error = what;
  fail(composed_error.c_str(), caller);
}

bool WaitQueue::wait(void* caller) {
  waiters.push_back(running.thread);
  self().state = Thread::IN_QUEUE;
  self().queue = this;
  self().caller = caller;
  yield();
  return !self().queue;
}

void WaitQueue::wake_all() {
  for (const int t : waiters) {
    threads[t].state = Thread::READY;
    threads[t].queue = nullptr;
  }
  waiters.clear();
}

static void take_over_emulator(const Launch& launch) {
  running.what = &launch;
  running.launch = ++running.now;
  running.stacks = stacks[0];
  running.stacks_end = stacks[0] + sizeof stacks;
  running.device = current_device();
  running.capability = capability();
  running.sm90 = launch.kernel->sm90;
  kernel_error = nullptr;
  start_launch_order();
}

// There is one set of fibers. So a block that waits for another GPU gives way to it, and then runs again from its start.
static void run_block_until_peers_arrive(const Launch& launch, Index index) {
  for (;;) {
    block = index;
    run_block(launch.kernel->threads);
    if (kernel_error != WAITS_FOR_PEER) return;
    const uint32_t chain = running.chain;
    wait_for_peers();
    take_over_emulator(launch);
    running.chain = chain;
    if (has_kernel_error()) return void(kernel_error = "another GPU has failed");
  }
}

std::string run(const Launch& launch) {
  const Kernel& kernel = *launch.kernel;
  take_over_emulator(launch);
  if (!launch.overlap) {
    running.chain = running.launch;
    static std::minstd_rand random;
    running.checked = random() % setting("EMULATOR_CHECK_ONE_IN", 1) == 0;
  }
  awaited = !launch.overlap;
  const bool reverse = setting("EMULATOR_REVERSE_BLOCKS", 0);  // a GPU may run the blocks in any order
  for (unsigned y = 0; y < launch.grid.y; y++)
    for (unsigned x = 0; x < launch.grid.x; x++) {
      run_block_until_peers_arrive(launch, reverse ? Index{launch.grid.x - 1 - x, launch.grid.y - 1 - y} : Index{x, y});
      if (!kernel_error) continue;
      for (Thread& thread : threads)
        for (; !thread.copies.empty(); thread.copies.pop_front())
          check(thread.copies.front().to, thread.copies.front().size, 4, END_COPY, nullptr);
      return std::string(kernel_error) + " in " + kernel.name + ", thread " + std::to_string(running.thread) +
             " of block " + std::to_string(block.x) + "," + std::to_string(block.y) + ", at" +
             source_of(kernel, error_at);
    }
  return awaited ? "" : "no thread of " + kernel.name + " called await_inputs";
}

Index emulator_index(int which) {
  return which == 0 ? Index{running.thread, 0} : which == 1 ? block : running.what->grid;
}

void* emulator_shared_memory() { return shared_bytes; }

void emulator_await_inputs() {
  running.early[running.thread] = false;
  awaited = true;
}

void emulator_sync_block(int line) {
  self().state = Thread::AT_BARRIER;
  self().waits_for = line;
  self().caller = CALLER;
  yield();
}

bool emulator_sync_block_or(int line, bool vote) {
  votes |= vote;
  self().state = Thread::AT_BARRIER;
  self().waits_for = line;
  self().caller = CALLER;
  yield();
  return any_vote;
}

unsigned emulator_ballot(bool vote) {
  unsigned mine = vote;
  with_warp(BALLOT, mine, CALLER, [](unsigned** all) {
    unsigned mask = 0;
    for (int lane = 0; lane < 32; lane++) mask |= *all[lane] << lane;
    for (int lane = 0; lane < 32; lane++) *all[lane] = mask;
  });
  return mine;
}

void emulator_sync_warp() {
  int nothing;
  with_warp(SYNC, nothing, CALLER, [](int**) {
    running.warp_barrier[running.thread / 32] = ++running.now;
    if (running.sm90) order_threads(running.thread / 32 * 32, 32);
  });
}

int emulator_shuffle_from(int value, int source) {
  struct Operands {
    int value, source, result;
  } mine = {value, source, 0};
  with_warp(SHUFFLE_FROM, mine, CALLER, [](Operands** all) {
    for (int lane = 0; lane < 32; lane++) all[lane]->result = all[all[lane]->source & 31]->value;
  });
  return mine.result;
}

Words emulator_shuffle(unsigned long long v, int lanes) {
  Warp& warp = own_warp();
  warp.shuffled[running.thread % 32] = v;
  if (!arrives_last(SHUFFLE, CALLER)) return yield();
  Thread* all = own_lanes();
  for (int lane = 0; lane < 32; lane++) {
    const unsigned long long other = warp.shuffled[lane ^ lanes];
    all[lane].result = Words{unsigned(other), unsigned(other >> 32)};
  }
  return self().result;
}

// Atomics count as reads: they race with plain writes, and not with each other.
int emulator_atomic(int* p, int v, bool add) {
  check(p, 4, 4, READ, CALLER);
  const int old = *p;
  *p = add ? old + v : v;
  return old;
}

void emulator_copy_async(void* shared, const void* global, int size, bool read) {
  Copy copy = {shared, {}, size, self().commits};
  if (read) {
    check(global, size, size, READ, CALLER);
    size == 16 ? memcpy(copy.data, global, 16) : memcpy(copy.data, global, 4);
  }
  check(shared, size, size, START_COPY, CALLER);
  self().copies.push_back(copy);
  self().caller = CALLER;
}

void emulator_commit_copies() {
  self().commits++;
  if (running.sm90) commit_copy_order();
}

void land_copy(Thread& thread, void* caller) {
  const Copy& copy = thread.copies.front();
  check(copy.to, copy.size, copy.size, END_COPY, caller);
  copy.size == 16 ? memcpy(copy.to, copy.data, 16) : memcpy(copy.to, copy.data, 4);
  thread.copies.pop_front();
  thread.landed++;
}

void emulator_await_copies(int pending) {
  Thread& thread = self();
  while (!thread.copies.empty() && thread.copies.front().group < thread.commits - pending) land_copy(thread, CALLER);
  if (running.sm90) await_copy_order(pending);
}

Words emulator_load_matrices(const void* row, bool transposed) {
  check(row, 16, 16, READ, CALLER);
  own_warp().rows[running.thread % 32] = static_cast<const uint16_t*>(row);
  if (!arrives_last(LOAD, CALLER)) return yield();
  return transposed ? load_matrices<true>() : load_matrices<false>();
}

Words emulator_mma(Words c, Words a, unsigned b0, unsigned b1, bool f16) {
  MMA& mma = own_warp().mma;
  const int lane = running.thread % 32;
  for (int i = 0; i < 8; i++) mma.a[in_a(lane, i).column][in_a(lane, i).row] = a[i / 2] >> i % 2 * 16;
  for (int i = 0; i < 4; i++) mma.b[in_b(lane, i).row][in_b(lane, i).column] = (i < 2 ? b0 : b1) >> i % 2 * 16;
  for (int i = 0; i < 4; i++) mma.c[in_c(lane, i).column][in_c(lane, i).row] = __builtin_bit_cast(float, c[i]);
  return arrives_last(MULTIPLY, CALLER) ? multiply(f16) : yield();
}
