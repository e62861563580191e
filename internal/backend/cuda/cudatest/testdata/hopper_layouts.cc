// Counts the places at which the emulator's view of wgmma and TMA, and the kernels' swizzle.cuh, differ from CuTe's.
#include <cstdio>

// CuTe's descriptors then get their address field on the host too.
alignas(1024) char shared[1 << 18];
unsigned shared_address(const void* p) { return static_cast<const char*>(p) - shared; }
#define CUTE_CVTA_GENERIC_TO_SHARED_ACTIVATED 1
#define __cvta_generic_to_shared shared_address

#include <cute/tensor.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>

#define DEVICE inline
#include "descriptors.h"
#include "fragments.h"
#include "swizzle.cuh"

using namespace cute;
using GMMA::Major;
using Number = bfloat16_t;

constexpr int TILE_ADDRESS = 129 << 10;  // it sets the top bit of a descriptor's address
int compared, wrong;

void expect_equal(u64 ours, u64 theirs) {
  compared++;
  wrong += ours != theirs;
}

// CuTe maps a thread of the warpgroup and a number to a column-major index.
template <class Layout>
void registers(Layout layout, Place (*ours)(int, int)) {
  for (int thread = 0; thread < 128; thread++)
    for (int i = 0; i < size<1>(layout); i++) {
      const Place place = ours(thread % 32, i);
      expect_equal(thread / 32 * 16 + place.row + 64 * place.column, layout(thread, i));
    }
}

using Traits = MMA_Traits<GMMA::MMA_64x256x16_F32BF16BF16_RS<Major::K, Major::K>>;

void accumulators(bool mistake) { registers(Traits::CLayout(), mistake ? in_c : in_d); }

void a_in_registers(bool mistake) { registers(Traits::ALayout(), mistake ? in_c : in_a); }

void swizzles(bool mistake) {
  for (unsigned address = 0; address < 4096; address++) {
    expect_equal(swizzle(address, 16), Swizzle<0, 4, 3>::apply(address));
    expect_equal(swizzle(address, 32), Swizzle<1, 4, 3>::apply(address));
    expect_equal(swizzle(address, 64), Swizzle<2, 4, 3>::apply(address));
    expect_equal(swizzle(address, mistake ? 64 : 128), Swizzle<3, 4, 3>::apply(address));
  }
}

// Returns a tile of [mn, k] numbers. Order says along which axis its atoms follow each other first.
template <class Atom, int MN, int K, class Order = Step<_1, _2>>
auto tile_of() {
  return make_tensor(make_smem_ptr(reinterpret_cast<Number*>(shared + TILE_ADDRESS)),
                     tile_to_shape(Atom(), Shape<Int<MN>, Int<K>>(), Order()));
}

// Calls visit(operand, mn, k) for each operand of N by 16 numbers in a tile.
template <int N, class Tile, class F>
void for_each_operand(Tile tile, F visit) {
  for (int mn = 0; mn < size<0>(tile); mn += N)
    for (int k = 0; k < size<1>(tile); k += 16)
      visit(local_tile(tile, Shape<Int<N>, _16>(), make_coord(mn / N, k / 16)), mn, k);
}

// The emulator must find each number of an operand where CuTe keeps it, from CuTe's descriptor alone.
template <Major MAJOR, class Atom>
void decode(bool mistake) {
  for_each_operand<128>(tile_of<Atom, 256, 128>(), [&](auto operand, int, int) {
    Descriptor ours(GMMA::make_gmma_desc<MAJOR>(operand));
    if (mistake) std::swap(ours.leading, ours.stride);
    for (int mn = 0; mn < 128; mn++)
      for (int k = 0; k < 16; k++)
        expect_equal(MAJOR == Major::K ? ours.k_major(mn, k) : ours.mn_major(mn, k), shared_address(&operand(mn, k)));
  });
}

template <Major MAJOR>
void decoding(bool mistake) {
  decode<MAJOR, GMMA::Layout_INTER_Atom<Number, MAJOR>>(mistake);
  decode<MAJOR, GMMA::Layout_SW32_Atom<Number, MAJOR>>(mistake);
  decode<MAJOR, GMMA::Layout_SW64_Atom<Number, MAJOR>>(mistake);
  decode<MAJOR, GMMA::Layout_SW128_Atom<Number, MAJOR>>(mistake);
}

constexpr int ROWS = 96, COLUMNS = 4 * PANEL_COLUMNS;
const auto& our_tile = *reinterpret_cast<SwizzledTile<ROWS, 4>*>(shared + TILE_ADDRESS);
const auto by_rows = tile_of<GMMA::Layout_K_SW128_Atom<Number>, ROWS, COLUMNS>();
const auto by_columns = tile_of<GMMA::Layout_MN_SW128_Atom<Number>, COLUMNS, ROWS, Step<_2, _1>>();

void tile_offsets(bool mistake) {
  for (int row = 0; row < ROWS; row++)
    for (int column = 0; column < COLUMNS; column += 8) {
      const u32 ours = TILE_ADDRESS + our_tile.offset(row, column / 8 ^ (mistake ? row % 8 : 0));
      expect_equal(ours, shared_address(&by_rows(row, column)));
      expect_equal(ours, shared_address(&by_columns(column, row)));
    }
}

void tile_k_major(bool mistake) {
  for_each_operand<24>(by_rows, [&](auto operand, int row, int column) {
    expect_equal(our_tile.k_major(row, mistake ? column % PANEL_COLUMNS : column),
                 GMMA::make_gmma_desc<Major::K>(operand));
  });
}

void tile_mn_major(bool mistake) {
  for_each_operand<2 * PANEL_COLUMNS>(by_columns, [&](auto operand, int column, int row) {
    expect_equal(mistake ? our_tile.k_major(row, column) : our_tile.mn_major(row, column),
                 GMMA::make_gmma_desc<Major::MN>(operand));
  });
}

void report(const char* name, void (*compare)(bool mistake)) {
  compared = wrong = 0;
  compare(false);
  printf("%s: %d of %d differ", name, wrong, compared);
  wrong = 0;
  compare(true);
  printf(", and %s with a planted mistake\n", wrong ? "some" : "none");
}

int main() {
  report("accumulators", accumulators);
  report("A in registers", a_in_registers);
  report("swizzles", swizzles);
  report("K-major decoding", decoding<Major::K>);
  report("MN-major decoding", decoding<Major::MN>);
  report("SwizzledTile::offset", tile_offsets);
  report("SwizzledTile::k_major", tile_k_major);
  report("SwizzledTile::mn_major", tile_mn_major);
}
