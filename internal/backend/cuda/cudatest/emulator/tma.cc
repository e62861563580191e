// Tensor maps, and TMA's copies between a matrix in global memory and a box in shared memory.
#include <algorithm>

#include "descriptors.h"
#include "hopper.h"

namespace {

// What the emulator keeps in a CUtensorMap. Lengths along a row are in bytes.
struct Map {
  static constexpr uint64_t TAG = 0x74656e736f726d70;
  uint64_t tag;
  char* data;
  int64_t rows, row_bytes, pitch;
  int element_bytes, box_rows, box_row_bytes, swizzle_span;
};
static_assert(sizeof(Map) <= sizeof(CUtensorMap));

// A box of a map, and its place in shared memory.
struct Box {
  Map map;
  unsigned shared;
  int64_t first_byte, first_row;

  int bytes() const { return map.box_rows * map.box_row_bytes; }

  // Calls visit(shared, global, size) for each chunk of 16 bytes. Only the first `size` bytes are inside the matrix.
  template <class F>
  void for_each_chunk(F visit) const {
    for (int r = 0; r < map.box_rows; r++)
      for (int b = 0; b < map.box_row_bytes; b += 16) {
        const int64_t row = first_row + r, byte = first_byte + b;
        const bool inside = row >= 0 && row < map.rows && byte >= 0 && byte < map.row_bytes;
        visit(swizzle(shared + r * map.box_row_bytes + b, map.swizzle_span), map.data + row * map.pitch + byte,
              inside ? std::min<int64_t>(16, map.row_bytes - byte) : 0);
      }
  }

  void check_accesses(bool load, Event event, void* caller) const {
    if (!running.checked) return;
    for_each_chunk([&](unsigned in_shared, char* global, size_t size) {
      if (size) check(global, size, 16, load ? READ : WRITE, caller);
      access_shared(in_shared, 16, load, event, own_clock(), caller);
    });
  }
};

// Each thread's first acquire_tensor_map of each map.
std::map<const void*, std::map<int, Event>> acquisitions;

// A thread's TMA stores in flight.
struct Stores {
  AsyncAgent agent;
  std::vector<Box> boxes;
  size_t committed = 0;
  Event last_committed = {-1, 0};

  void land(size_t count) {
    for (size_t i = 0; i < count; i++)
      boxes[i].for_each_chunk([](unsigned from, char* to, size_t size) { std::copy_n(shared_bytes + from, size, to); });
    boxes.erase(boxes.begin(), boxes.begin() + count);
    committed = 0;
  }
};
std::map<int, Stores> stores;

Box box_at(unsigned shared, const void* address, int column, int row, void* caller) {
  const auto& threads = acquisitions[address];
  const auto is_ordered = [](const auto& entry) { return !running.checked || own_clock().follows(entry.second); };
  if (std::none_of(threads.begin(), threads.end(), is_ordered))
    fail("use of a tensor map without acquire_tensor_map", caller);
  const Map& map = *static_cast<const Map*>(address);
  if (map.tag != Map::TAG) fail("use of a tensor map that cuTensorMapEncodeTiled did not make", caller);
  const Box box = {map, shared, int64_t(column) * map.element_bytes, row};
  if (box.first_byte % 16) fail("a TMA box does not start at a multiple of 16 bytes", caller);
  shared_at(shared, box.bytes(), 128, caller);
  return box;
}

// Returns zero for the packed types, which Hopper lacks.
int bytes_of(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8: return 1;
    case CU_TENSOR_MAP_DATA_TYPE_UINT16:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16: return 2;
    case CU_TENSOR_MAP_DATA_TYPE_UINT32:
    case CU_TENSOR_MAP_DATA_TYPE_INT32:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT32:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT32_FTZ:
    case CU_TENSOR_MAP_DATA_TYPE_TFLOAT32:
    case CU_TENSOR_MAP_DATA_TYPE_TFLOAT32_FTZ: return 4;
    case CU_TENSOR_MAP_DATA_TYPE_UINT64:
    case CU_TENSOR_MAP_DATA_TYPE_INT64:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT64: return 8;
    default: return 0;
  }
}

}  // namespace

// The rules are cuda.h's. A map that may be valid but that the emulator cannot follow is "not supported".
CUresult cuTensorMapEncodeTiled(CUtensorMap* encoded, CUtensorMapDataType type, cuuint32_t rank, void* data,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle mode,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  REQUIRE(capability() >= 90, NOT_SUPPORTED);
  const int element_bytes = bytes_of(type);
  REQUIRE(uintptr_t(encoded) % 64 == 0 && uintptr_t(data) % 16 == 0, INVALID_VALUE);
  REQUIRE(element_bytes && rank >= 1 && rank <= 5, INVALID_VALUE);
  REQUIRE(mode <= CU_TENSOR_MAP_SWIZZLE_128B && promotion <= CU_TENSOR_MAP_L2_PROMOTION_L2_256B, INVALID_VALUE);
  for (unsigned i = 0; i < rank; i++) {
    REQUIRE(sizes[i] >= 1 && sizes[i] <= 1ull << 32, INVALID_VALUE);
    REQUIRE(box[i] >= 1 && box[i] <= 256 && steps[i] >= 1 && steps[i] <= 8, INVALID_VALUE);
    REQUIRE(i == 0 || (strides[i - 1] % 16 == 0 && strides[i - 1] < 1ull << 40), INVALID_VALUE);
  }
  REQUIRE(rank == 2 && steps[1] == 1 && interleave == CU_TENSOR_MAP_INTERLEAVE_NONE &&
              fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
          NOT_SUPPORTED);
  const Map map = {Map::TAG,
                   static_cast<char*>(data),
                   int64_t(sizes[1]),
                   int64_t(sizes[0]) * element_bytes,
                   int64_t(strides[0]),
                   element_bytes,
                   int(box[1]),
                   int(box[0]) * element_bytes,
                   16 << mode};
  const bool swizzled = mode != CU_TENSOR_MAP_SWIZZLE_NONE;
  REQUIRE(map.pitch >= map.row_bytes && map.box_row_bytes % 16 == 0, INVALID_VALUE);
  REQUIRE(!swizzled || map.box_row_bytes <= map.swizzle_span, INVALID_VALUE);
  REQUIRE(!swizzled || map.box_row_bytes == map.swizzle_span, NOT_SUPPORTED);
  memset(static_cast<void*>(encoded), 0, sizeof *encoded);
  memcpy(static_cast<void*>(encoded), &map, sizeof map);
  return CUDA_SUCCESS;
}

void reset_tma() {
  acquisitions.clear();
  stores.clear();
}

void land_tma_stores() {
  for (auto& [thread, own] : stores) own.land(own.boxes.size());
}

void emulator_acquire_tensor_map(const void* map) {
  if (!holds(map, sizeof(CUtensorMap), false)) fail("a tensor map is not in this device's global memory", CALLER);
  if (uintptr_t(map) % 64) fail("a tensor map is not aligned to 64 bytes", CALLER);
  check(map, sizeof(CUtensorMap), 64, READ, CALLER);
  acquisitions[map].emplace(running.thread, own_event());
}

void emulator_tma_load(unsigned shared, const void* map, int column, int row, unsigned barrier) {
  const Box box = box_at(shared, map, column, row, CALLER);
  const auto land = [box] {
    box.for_each_chunk([](unsigned to, const char* from, size_t size) {
      if (size == 16) return void(memcpy(shared_bytes + to, from, 16));
      memset(shared_bytes + to, 0, 16);
      std::copy_n(from, size, shared_bytes + to);
    });
  };
  box.check_accesses(true, start_tma_load(barrier, box.bytes(), land, CALLER), CALLER);
}

void emulator_tma_store(unsigned shared, const void* map, int column, int row) {
  Stores& own = stores[running.thread];
  own.boxes.push_back(box_at(shared, map, column, row, CALLER));
  own.boxes.back().check_accesses(false, own.agent.issue(AgentKind::TMA, CALLER), CALLER);
}

void emulator_commit_tma_stores() {
  Stores& own = stores[running.thread];
  own.committed = own.boxes.size();
  own.last_committed = own.agent.last;
}

void emulator_await_tma_stores() {
  Stores& own = stores[running.thread];
  own.land(own.committed);
  learn_of_completion(running.thread, own.last_committed);
}
