// Warp specialization on Hopper. A block has one producer warpgroup, which only loads, and two consumer warpgroups,
// which multiply. They pass buffers to each other through pipelines.
#pragma once
#include "sm90.cuh"

constexpr int WARPGROUP = 128;
constexpr int CONSUMERS = 2 * WARPGROUP;
constexpr int THREADS = WARPGROUP + CONSUMERS;

// A failed wait sleeps for up to some microseconds, so this many take seconds. They are counted rather than timed,
// because the clock also runs while another process has the GPU.
constexpr int MAX_FAILED_WAITS = 1 << 24;

// Ends the kernel with an error if the phase never completes, where a plain loop would hang the GPU.
DEVICE void wait_for_phase(const u64& barrier, u32 parity) {
  for (int failed = 0; !mbarrier_try_wait(shared_address(&barrier), parity); failed++)
    if (failed == MAX_FAILED_WAITS) store_to_null();
}

// A thread's position in a ring of COUNT buffers. The parity flips each time round.
template <int COUNT>
struct Cursor {
  u32 stage = 0, parity = 0;

  DEVICE void advance() {
    stage = stage == COUNT - 1 ? 0 : stage + 1;
    parity ^= stage == 0;
  }
};

// The barriers of a ring of COUNT buffers. It lies in shared memory.
template <int COUNT>
struct Pipeline {
  u64 full[COUNT], empty[COUNT];

  // Each of the writing threads calls `publish` for every buffer, and each of the reading warps calls `release`.
  DEVICE void init(int writing_threads, int reading_warps) {
    for (int stage = 0; stage < COUNT; stage++) {
      mbarrier_init(shared_address(&full[stage]), writing_threads);
      mbarrier_init(shared_address(&empty[stage]), reading_warps);
    }
  }

  // Waits until a buffer may be written. A new barrier counts the phase before its first as complete.
  DEVICE void wait_until_empty(Cursor<COUNT> at) const { wait_for_phase(empty[at.stage], at.parity ^ 1); }

  // Hands over this thread's stores.
  DEVICE void publish(Cursor<COUNT> at) { mbarrier_arrive(shared_address(&full[at.stage])); }

  // Hands over this thread's stores and its asynchronous copies, without waiting for the copies.
  DEVICE void publish_with_copies(Cursor<COUNT> at) {
    cp_async_mbarrier_arrive(shared_address(&full[at.stage]));
    publish(at);
  }

  DEVICE void wait_until_full(Cursor<COUNT> at) const { wait_for_phase(full[at.stage], at.parity); }

  // Is wait_until_full for a buffer that wgmma reads.
  DEVICE void wait_for_operand(Cursor<COUNT> at) const {
    wait_until_full(at);
    fence_proxy_async();
  }

  // Gives a buffer back. The whole warp calls this, once its reads have finished.
  DEVICE void release(Cursor<COUNT> at) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) mbarrier_arrive(shared_address(&empty[at.stage]));
  }
};

// Keeps the compiler from touching the registers of a wgmma that may be in flight. It must follow each wgmma_wait, and
// precede each wgmma_fence.
template <class T, int N>
DEVICE void pin_registers(T (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) pin_register(registers[i]);
}

template <class T, int M, int N>
DEVICE void pin_registers(T (&registers)[M][N]) {
#pragma unroll
  for (int i = 0; i < M; i++) pin_registers(registers[i]);
}

// Starts a block, and runs each warpgroup's role. The producers keep PRODUCER_REGISTERS each, and give the rest to the
// consumers. Every thread waits for earlier kernels here, so that no later wait depends on how long those take.
template <int PRODUCER_REGISTERS, class Init, class Producer, class Consumer>
DEVICE void specialize_warps(Init init_pipelines, Producer produce, Consumer consume) {
  constexpr int CONSUMER_REGISTERS = (3 * 168 - PRODUCER_REGISTERS) / 2;
  static_assert(PRODUCER_REGISTERS % 8 == 0 && CONSUMER_REGISTERS % 8 == 0);
  if (threadIdx.x == 0) {
    if (shared_address(&shared_memory<char>()) % 1024) trap();  // the swizzle needs this alignment
    init_pipelines();
    fence_proxy_async();
  }
  __syncthreads();
  await_inputs();
  const int warpgroup = warp_uniform(threadIdx.x / WARPGROUP);
  if (warpgroup == 0) {
    setmaxnreg_dec<PRODUCER_REGISTERS>();
    produce();
    commit_copies();
    await_copies<0>();
  } else {
    setmaxnreg_inc<CONSUMER_REGISTERS>();
    consume(warpgroup - 1);
  }
}
