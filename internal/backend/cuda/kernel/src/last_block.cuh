// Lets the last block of a group finish the group's work, such as a reduction, within the same launch. No block waits
// for another, so the blocks need not be resident at the same time.
#pragma once
#include "ptx.cuh"

// Every thread of each of a group's `blocks` blocks calls this once, after await_inputs. It returns true in all the
// threads of the block that arrives last. That block may then read and overwrite whatever the others wrote to global
// memory before they arrived. Any block may be the last, so results must not depend on which one is.
//
// The counter is in global memory, and each group of a launch has its own. It must be zero at first (see `counters` in
// memory.go), and the last arrival makes it zero again.
DEVICE bool is_last_block(u32* counter, int blocks) {
  __syncthreads();  // thread 0's fence then covers the writes of the whole block
  if (blocks == 1) return true;
  bool last = false;
  if (threadIdx.x == 0) {
    fence_device();  // releases this block's writes
    last = atomicInc(counter, blocks - 1) == u32(blocks - 1);
    if (last) fence_device();  // acquires the other blocks' writes
  }
  return __syncthreads_or(last);
}
