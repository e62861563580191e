// What the files that emulate Hopper's instructions need of each other.
#pragma once
#include "happens_before.h"

// mbarrier.cc
void reset_mbarriers();
bool is_tma_load_in_flight();
// Ties a TMA load to a barrier, and returns its event. `land` writes its bytes, when a thread waits for the barrier and
// no other thread can run.
Event start_tma_load(unsigned barrier, int bytes, std::function<void()> land, void* caller);

// tma.cc
void reset_tma();
void land_tma_stores();  // those that a block leaves in flight at its end, as it may

// warpgroups.cc
void reset_warpgroups();
// Checks that the other warps of the running warpgroup issue the same instruction at this point of their sequence.
void check_warpgroup_agrees(Instruction instruction, uint64_t operands, void* caller);
bool have_warpgroups_agreed();  // at the end of a block

// wgmma.cc
void reset_wgmma();
bool is_wgmma_in_flight();  // in the running warp

// Does `object = {}` without the temporary, which might not fit on a fiber's stack.
template <class T>
void reset_in_place(T& object) {
  object.~T();
  new (&object) T();
}

// Returns shared memory at a shared_address, after checking its bounds and its alignment.
inline char* shared_at(size_t address, size_t size, size_t alignment, void* caller) {
  if (address + size > size_t(running.what->kernel->shared)) fail("access out of the bounds of shared memory", caller);
  if (address % alignment) fail("misaligned access", caller);
  return shared_bytes + address;
}
