// Device, pinned and shared memory. Shadow memory records which thread last read and wrote every two bytes. Kernels are
// compiled with -fsanitize=thread, and the hooks that they call are at the end of this file.
#include <sys/mman.h>

#include "emulator.h"

namespace {

struct Stamp {
  uint32_t time;
  uint16_t warp, lane;  // MANY means more than one
};
constexpr uint16_t MANY = 99;
constexpr uint32_t IN_FLIGHT = ~0u;
struct Cell {
  Stamp write, read;
};
struct Page {
  char* end;  // of its allocation
  bool pinned;
  short device;
  bool from_peer = false;  // another GPU has written to it
  size_t traffic[2] = {};  // the bytes that kernels have read and written
};

constexpr size_t ARENA = 32ull << 30, PAGE = 4096;
template <class T>
T* map(size_t n) {
  return static_cast<T*>(
      mmap(nullptr, n * sizeof(T), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}
// Addresses are never reused, and a page separates allocations.
char* const arena = map<char>(ARENA);
Page* const pages = map<Page>(ARENA / PAGE);
Cell* const cells = map<Cell>(ARENA / 2);
Cell shared_cells[MAX_SHARED / 2];
size_t top = PAGE, used[MAX_DEVICES];
std::map<void*, size_t> sizes;

size_t round_up(size_t size) { return (size + PAGE - 1) / PAGE * PAGE; }

void mark(char* p, size_t size, Page page) { std::fill_n(pages + (p - arena) / PAGE, round_up(size) / PAGE, page); }

// Reports whether an earlier access by this block has no barrier between it and the running thread's access.
[[gnu::always_inline]] inline bool races(Stamp earlier, Stamp mine) {
  return earlier.time >= running.barrier &&
         (earlier.warp != mine.warp || (earlier.lane != mine.lane && earlier.time >= running.warp_barrier[mine.warp]));
}

[[gnu::always_inline]] inline void touch(Cell& cell, Stamp mine, Access access, bool global, void* caller) {
  const auto other_block = [&](Stamp s) {
    return global && s.time >= running.launch && s.time < running.block && !is_acquired(s.time);
  };
  if (access == END_COPY) return void(cell.write = mine);
  if (cell.write.time >= running.chain) {
    if (cell.write.time == IN_FLIGHT)
      fail("access to shared memory that an asynchronous copy is still filling", caller);
    if (global && running.early[running.thread]) fail("read of an earlier kernel's result before await_inputs", caller);
    if (other_block(cell.write)) fail("race with a write by another block", caller);
    if (races(cell.write, mine)) fail("race with a write by another thread", caller);
  }
  if (access != READ) {
    if (other_block(cell.read)) fail("race with a read by another block", caller);
    if (races(cell.read, mine)) fail("race with a read by another thread", caller);
    cell.write = access == START_COPY ? Stamp{IN_FLIGHT, 0, 0} : mine;
  } else if (!other_block(cell.read)) {
    cell.read = races(cell.read, mine) ? Stamp{mine.time, cell.read.warp == mine.warp ? mine.warp : MANY, MANY} : mine;
  }
}

// GPUs only write to each other's memory. What a peer wrote may be read only after a flag and then a barrier.
[[gnu::noinline]] void check_peer_access(Page& page, Access access, void* caller) {
  if (page.device == running.device) {
    if (!running.peer_acquire || running.peer_acquire >= running.barrier)
      fail("access to a peer's message without a flag and a barrier", caller);
    return;
  }
  if (access != WRITE || !can_access(running.device, page.device)) fail("access to another device's memory", caller);
  page.from_peer = true;
  running.peer_write = running.now;
}

void touch_each(Cell* first, size_t count, Stamp mine, Access access, bool global, void* caller) {
  for (size_t i = 0; i < count; i++) touch(first[i], mine, access, global, caller);
}

}  // namespace

alignas(1024) char shared_bytes[MAX_SHARED];

void* allocate(size_t size, bool pinned, bool poison) {
  if (top + size + 2 * PAGE > ARENA) return nullptr;
  char* p = arena + top;
  top += round_up(size) + PAGE;
  used[current_device()] += pinned ? 0 : size;
  mark(p, sizes[p] = size, {p + size, pinned, short(current_device())});
  return poison ? memset(p, 0xff, size) : p;  // NaN as a float, and -1 as an integer
}

bool release(void* address, bool pinned) {
  char* p = static_cast<char*>(address);
  if (!sizes.count(p) || !holds(p, 1, pinned)) return false;
  const size_t size = sizes.extract(p).mapped();
  used[current_device()] -= pinned ? 0 : size;
  mark(p, size, {});
  madvise(p, round_up(size), MADV_DONTNEED);
  madvise(cells + (p - arena) / 2, round_up(size) / 2 * sizeof(Cell), MADV_DONTNEED);
  return true;
}

int device_of(const void* p) {
  const size_t at = static_cast<const char*>(p) - arena;
  return at < ARENA && p < pages[at / PAGE].end ? pages[at / PAGE].device : -1;
}

size_t device_bytes(int device) { return used[device]; }

bool holds(const void* p, size_t size, bool pinned) {
  const size_t at = static_cast<const char*>(p) - arena;
  return at < ARENA && arena + at + size <= pages[at / PAGE].end && pages[at / PAGE].pinned == pinned &&
         pages[at / PAGE].device == current_device();
}

// This is inlined wherever the size is a constant, which unrolls its loops.
[[gnu::always_inline]] static inline void check_access(const void* address, size_t size, size_t alignment,
                                                       Access access, void* caller) {
  const char* p = static_cast<const char*>(address);
  const Kernel& kernel = *running.what->kernel;
  const size_t at = p - arena, in_shared = p - shared_bytes;
  const bool global = at < ARENA;
  if (global) {
    if (p + size > pages[at / PAGE].end) fail("access out of the bounds of global memory", caller);
    if (pages[at / PAGE].device != running.device || pages[at / PAGE].from_peer)
      check_peer_access(pages[at / PAGE], access, caller);
    if (access != READ && running.early[running.thread]) fail("write before await_inputs", caller);
    pages[at / PAGE].traffic[access != READ] += size;
  } else if (in_shared < MAX_SHARED) {
    if (in_shared + size > size_t(kernel.shared)) fail("access out of the bounds of shared memory", caller);
  } else if (access == READ && p >= kernel.image && p < kernel.image_end) {
    return;  // a constant
  } else {
    fail("access to an address that is not the device's", caller);
  }
  if (uintptr_t(p) & (alignment - 1)) fail("misaligned access", caller);
  if (!global && running.sm90) return check_happens_before(in_shared, size, access, caller);
  // Another thread may write the even byte, whose record covers both.
  if (size == 1 && access != READ && uintptr_t(p) & 1) return;

  Cell* cell = global ? cells + at / 2 : shared_cells + in_shared / 2;
  const Stamp mine = {running.now, uint16_t(running.thread / 32), uint16_t(running.thread % 32)};
  // Adjacent cells nearly always have the same history, and then need only one check.
  const auto bits = [](Stamp stamp) { return __builtin_bit_cast(uint64_t, stamp); };
  uint64_t differences = 0;
  for (size_t i = 1; i < size / 2; i++)
    differences |= (bits(cell[i].write) ^ bits(cell->write)) | (bits(cell[i].read) ^ bits(cell->read));
  if (differences) return touch_each(cell, size / 2, mine, access, global, caller);
  Cell after = *cell;
  touch(after, mine, access, global, caller);
  for (size_t i = 0; i < (size + 1) / 2; i++)
    if (access == READ) cell[i].read = after.read;
    else cell[i].write = after.write;
}

static bool on_stack(const void* p) { return p >= running.stacks && p < running.stacks_end; }

template <size_t SIZE, Access ACCESS>
[[gnu::noinline]] static void check_aligned(const void* p, void* caller) {
  check_access(p, SIZE, SIZE, ACCESS, caller);
}

void check(const void* p, size_t size, size_t alignment, Access access, void* caller) {
  if (!running.checked) return;
  if (on_stack(p)) return running.sm90 ? check_register_access(p, size, access, caller) : void();
  if (size != 16 || alignment != 16) return check_access(p, size, alignment, access, caller);
  switch (access) {
    case READ: return check_aligned<16, READ>(p, caller);
    case WRITE: return check_aligned<16, WRITE>(p, caller);
    case START_COPY: return check_aligned<16, START_COPY>(p, caller);
    case END_COPY: return check_aligned<16, END_COPY>(p, caller);
  }
}

EXPORT size_t emulator_traffic(const char* p, size_t size, bool written) {
  LOCK;
  size_t bytes = 0;
  for (size_t page = (p - arena) / PAGE; page < round_up(p + size - arena) / PAGE; page++)
    bytes += pages[page].traffic[written];
  return bytes;
}

#define HOOK(name, size, access)                                           \
  EXPORT void name(void* p) {                                              \
    if (!running.checked) return;                                          \
    if (!on_stack(p)) check_aligned<size, access>(p, CALLER);              \
    else if (running.sm90) check_register_access(p, size, access, CALLER); \
  }
#define HOOKS(n) HOOK(__tsan_read##n, n, READ) HOOK(__tsan_write##n, n, WRITE)
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)

EXPORT void __tsan_read_range(void* p, size_t n) { check(p, n, 2, READ, CALLER); }
EXPORT void __tsan_write_range(void* p, size_t n) { check(p, n, 2, WRITE, CALLER); }
EXPORT void __tsan_init() {}
EXPORT void __ubsan_handle_out_of_bounds(void*, void*) { fail("index out of the bounds of an array", CALLER); }
