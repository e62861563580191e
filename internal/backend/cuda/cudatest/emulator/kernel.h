// What a compiled kernel may ask of the emulator.
#pragma once

struct Index {
  unsigned x, y;
};
struct alignas(16) Argument {
  char bytes[16];
};
// Four registers of a GPU thread. They are passed by value, so that the kernel's own arrays need no checks.
using Words = unsigned __attribute__((vector_size(16)));
template <int...>
struct Indexes {};

inline unsigned round_bf16(float v) {
  const unsigned bits = __builtin_bit_cast(unsigned, v);
  return v != v ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
inline float widen_half(unsigned short bits, bool f16) {
  return f16 ? float(__builtin_bit_cast(_Float16, bits)) : __builtin_bit_cast(float, unsigned(bits) << 16);
}

#pragma GCC visibility push(default)
extern "C" {
[[gnu::const]] Index emulator_index(int thread_block_or_grid);
[[gnu::const]] void* emulator_shared_memory();
void emulator_sync_block(int line);
bool emulator_sync_block_or(int line, bool vote);
void emulator_fence();
unsigned emulator_increment(unsigned* counter, unsigned limit);
void emulator_store_release(unsigned* flag, unsigned value);
unsigned emulator_load_acquire(const unsigned* flag);
void emulator_back_off();
void emulator_trap();
unsigned emulator_ballot(bool vote);
void emulator_sync_warp();
void emulator_await_inputs();
void emulator_copy_async(void* shared, const void* global, int size, bool read);
void emulator_commit_copies();
void emulator_await_copies(int pending);
Words emulator_load_matrices(const void* row, bool transposed);
Words emulator_mma(Words c, Words a, unsigned b0, unsigned b1, bool f16);
Words emulator_shuffle(unsigned long long v, int lanes);
int emulator_shuffle_from(int value, int source_lane);
int emulator_atomic(int* p, int v, bool add);

// Hopper's instructions. Barriers and boxes are given by their shared_address.
void emulator_mbarrier_init(unsigned barrier, int arrivals);
void emulator_mbarrier_arrive(unsigned barrier);
void emulator_mbarrier_expect_tx(unsigned barrier, int bytes);
bool emulator_mbarrier_try_wait(unsigned barrier, unsigned parity);
void emulator_cp_async_mbarrier_arrive(unsigned barrier);
void emulator_fence_proxy_async();
void emulator_acquire_tensor_map(const void* map);
void emulator_tma_load(unsigned box, const void* map, int column, int row, unsigned barrier);
void emulator_setmaxnreg(int count, bool increase);
// The descriptor `a` is used if a_registers is null.
void emulator_wgmma(float* d, int n, const unsigned* a_registers, unsigned long long a, unsigned long long b,
                    bool transpose_b, bool accumulate);
void emulator_wgmma_fence();
void emulator_wgmma_commit();
void emulator_wgmma_wait(int pending);

// Only the outside kernel that tests the emulator uses these.
void emulator_sync_named(int barrier, int threads);
void emulator_tma_store(unsigned box, const void* map, int column, int row);
void emulator_commit_tma_stores();
void emulator_await_tma_stores();  // all that this thread has committed
}
#pragma GCC visibility pop
