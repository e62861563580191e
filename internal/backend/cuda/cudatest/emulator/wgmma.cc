// wgmma, which each warp carries out for its own 16 rows. It completes as late as it may, which is at the wgmma_wait
// that covers it.
//
// A kernel's registers are variables on its fiber's stack. Those that a wgmma uses have had their address taken, so the
// compiler reports each access to them, as it does for memory.
#include "descriptors.h"
#include "fragments.h"
#include "hopper.h"

namespace {

// Registers are numbered by their word on the stack, which is the same in every lane.
constexpr int REGISTERS = STACK / 4, NO_REGISTER = -1;

struct Operands {
  int n, d;
  int a_registers;  // NO_REGISTER if A is in shared memory
  uint64_t a, b;
  bool transpose_b, accumulate;

  auto tied() const { return std::tie(n, d, a_registers, a, b, transpose_b, accumulate); }
};

struct InFlight : Operands {
  int group;
  Event event;
  uint16_t a_values[16][16];  // as in MMA, if A is in registers
};

struct Register {
  uint16_t accumulating, multiplying;  // how many wgmmas in flight have it in D, and in A
  uint32_t written_after;              // the number of wgmma_fences before its last ordinary write
};

struct Queue {
  std::deque<InFlight> in_flight;
  AsyncAgent agent;
  int commits;
  uint32_t fences;
  bool fenced;  // since the last wait
  Register registers[REGISTERS];
} queues[MAX_WARPS];

Queue& own_queue() { return queues[running.thread / 32]; }

int register_of(const void* p, int count, void* caller) {
  const size_t offset = static_cast<const char*>(p) - stacks[running.thread];
  if (offset >= STACK || offset + 4 * count > STACK) fail("an operand of wgmma is not in registers", caller);
  return offset / 4;
}

template <class T>
T* lane_registers(int lane, int first) {
  return reinterpret_cast<T*>(stacks[running.thread / 32 * 32 + lane]) + first;
}

// Calls visit(address, mn, k) for each chunk of 8 numbers, among 8 rows of an operand from row `first` on. The chunk
// runs along M or N if the operand is transposed, and otherwise along K.
template <class F>
void for_each_chunk(Descriptor matrix, bool transposed, int first, F visit) {
  for (int i = 0; i < 16; i++)
    if (transposed) visit(matrix.mn_major(first, i), 0, i);
    else visit(matrix.k_major(first + i / 2, i % 2 * 8), i / 2, i % 2 * 8);
}

int first_row() { return running.thread / 32 % 4 * 16; }

void check_matrix(uint64_t bits, bool transposed, int first, int rows, Event event, void* caller) {
  if (bits & ~Descriptor::KNOWN_BITS) fail("a matrix descriptor has a base offset or reserved bits", caller);
  if (!running.checked) return;
  const Clock& clock = warp_clock();
  for (int row = first; row < first + rows; row += 8)
    for_each_chunk(Descriptor(bits), transposed, row, [&](unsigned address, int, int) {
      shared_at(address, 16, 16, caller);
      access_shared(address, 16, false, event, clock, caller);
    });
}

// Marks a wgmma's registers as in use, or with a change of -1 as free.
void hold_registers(const Operands& op, int change) {
  Register* registers = own_queue().registers;
  for (int i = 0; i < op.n / 2; i++) registers[op.d + i].accumulating += change;
  for (int i = 0; i < 4 && op.a_registers != NO_REGISTER; i++) registers[op.a_registers + i].multiplying += change;
}

void check_registers(const Operands& op, void* caller) {
  const Queue& queue = own_queue();
  if (!queue.fenced) fail("no wgmma_fence before a wgmma", caller);
  const auto check_fenced = [&](int first, int count) {
    for (int i = first; i < first + count; i++)
      if (queue.registers[i].written_after == queue.fences)
        fail("no wgmma_fence between a write to a register and the wgmma that uses it", caller);
  };
  check_fenced(op.d, op.n / 2);
  if (op.a_registers != NO_REGISTER) check_fenced(op.a_registers, 4);
  for (const InFlight& earlier : queue.in_flight) {
    const bool overlap = earlier.d < op.d + op.n / 2 && op.d < earlier.d + earlier.n / 2;
    if (overlap && (earlier.d != op.d || earlier.n != op.n))
      fail("wgmmas of different shapes share accumulators without a wait", caller);
  }
}

void issue(const Operands& op, void* caller) {
  constexpr uint64_t ODD = 0x9e3779b97f4a7c15;
  const uint64_t hash = ((op.a * ODD + op.b) * ODD + op.n) * 4 + op.transpose_b * 2 + op.accumulate;
  check_warpgroup_agrees(WGMMA, hash, caller);
  check_registers(op, caller);
  hold_registers(op, 1);
  Queue& queue = own_queue();
  const Event event = queue.agent.issue(AgentKind::WGMMA, caller);
  InFlight& started = queue.in_flight.emplace_back(InFlight{op, queue.commits, event, {}});
  check_matrix(op.b, op.transpose_b, 0, op.n, event, caller);
  if (op.a_registers == NO_REGISTER) return check_matrix(op.a, false, first_row(), 16, event, caller);
  for (int lane = 0; lane < 32; lane++)
    for (int i = 0; i < 8; i++) {
      const Place place = in_a(lane, i);
      started.a_values[place.column][place.row] = lane_registers<uint16_t>(lane, 2 * op.a_registers)[i];
    }
}

// A warp's accumulators, as [n][m]. They stay here throughout a chain of wgmmas.
alignas(64) float sums[256][16];

template <bool TO_REGISTERS>
void move_sums(const Operands& op) {
  for (int lane = 0; lane < 32; lane++) {
    float* d = lane_registers<float>(lane, op.d);
    for (int i = 0; i < op.n / 2; i++) {
      float& sum = sums[in_d(lane, i).column][in_d(lane, i).row];
      if (TO_REGISTERS) d[i] = sum;
      else sum = d[i];
    }
  }
}

// A launch that is not checked may have a wrong descriptor, which must not crash the emulator.
const uint16_t* chunk_at(unsigned address) {
  return reinterpret_cast<const uint16_t*>(shared_bytes + std::min<unsigned>(address, MAX_SHARED - 16));
}

void multiply(const InFlight& op) {
  alignas(64) static MMA mma;
  memcpy(mma.a, op.a_values, sizeof mma.a);
  for (int half = 0; half < 16 && op.a_registers == NO_REGISTER; half += 8)
    for_each_chunk(Descriptor(op.a), false, first_row() + half, [&](unsigned address, int m, int k) {
      for (int i = 0; i < 8; i++) mma.a[k + i][half + m] = chunk_at(address)[i];
    });
  if (!op.accumulate) memset(sums, 0, op.n * sizeof sums[0]);
  for (int first = 0; first < op.n; first += 8) {
    for_each_chunk(Descriptor(op.b), op.transpose_b, first, [&](unsigned address, int n, int k) {
      if (!op.transpose_b) return void(memcpy(&mma.b[n][k], chunk_at(address), 16));
      for (int i = 0; i < 8; i++) mma.b[i][k] = chunk_at(address)[i];
    });
    memcpy(mma.c, sums[first], sizeof mma.c);
    emulator_tensor_core(mma, false, running.capability);
    memcpy(sums[first], mma.c, sizeof mma.c);
  }
}

void complete_groups_before(int group) {
  std::deque<InFlight>& in_flight = own_queue().in_flight;
  const auto is_due = [&] { return !in_flight.empty() && in_flight.front().group < group; };
  while (is_due()) {
    const Operands chain = in_flight.front();
    Event last = {};
    move_sums<false>(chain);
    for (; is_due() && in_flight.front().d == chain.d; in_flight.pop_front()) {
      multiply(in_flight.front());
      hold_registers(in_flight.front(), -1);
      last = in_flight.front().event;
    }
    move_sums<true>(chain);
    for (int lane = 0; lane < 32; lane++) learn_of_completion(running.thread / 32 * 32 + lane, last);
  }
}

// Carries out an instruction that has at most one operand, once for the warp.
template <class F>
void once_for_warp(Instruction instruction, int operand, void* caller, F execute) {
  with_warp(instruction, operand, caller, [&](int**) {
    check_warpgroup_agrees(instruction, operand, caller);
    execute(own_queue());
  });
}

}  // namespace

void reset_wgmma() {
  for (int warp = 0; warp < running.what->kernel->threads / 32; warp++) reset_in_place(queues[warp]);
}

bool is_wgmma_in_flight() { return !own_queue().in_flight.empty(); }

void check_register_access(const void* p, size_t size, Access access, void* caller) {
  Queue& queue = own_queue();
  if (!queue.fenced && queue.in_flight.empty()) return;
  const size_t offset = static_cast<const char*>(p) - stacks[running.thread];
  if (offset >= STACK || offset + size > STACK) fail("access to another thread's registers", caller);
  for (size_t i = offset / 4; i * 4 < offset + size; i++) {
    Register& accessed = queue.registers[i];
    if (accessed.accumulating) fail("access to the accumulators of a wgmma in flight", caller);
    if (access == READ) continue;
    if (accessed.multiplying) fail("write to the A registers of a wgmma in flight", caller);
    accessed.written_after = queue.fences;
  }
}

void emulator_wgmma(float* d, int n, const unsigned* a_registers, unsigned long long a, unsigned long long b,
                    bool transpose_b, bool accumulate) {
  void* const caller = CALLER;
  const int first_of_a = a_registers ? register_of(a_registers, 4, caller) : NO_REGISTER;
  Operands mine = {n, register_of(d, n / 2, caller), first_of_a, a, b, transpose_b, accumulate};
  with_warp(WGMMA, mine, caller, [&](Operands** all) {
    for (int lane = 0; lane < 32; lane++)
      if (all[lane]->tied() != mine.tied()) fail("the lanes of a warp give wgmma different operands", caller);
    issue(mine, caller);
  });
}

void emulator_wgmma_fence() {
  once_for_warp(WGMMA_FENCE, 0, CALLER, [](Queue& queue) {
    queue.fences++;
    queue.fenced = true;
  });
}

void emulator_wgmma_commit() {
  once_for_warp(WGMMA_COMMIT, 0, CALLER, [](Queue& queue) { queue.commits++; });
}

void emulator_wgmma_wait(int pending) {
  once_for_warp(WGMMA_WAIT, pending, CALLER, [&](Queue& queue) {
    complete_groups_before(queue.commits - pending);
    queue.fenced = false;
  });
}
