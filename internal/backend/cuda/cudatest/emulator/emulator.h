// An emulator of NVIDIA's driver, NVRTC, cuBLASLt and NCCL, in one library. It compiles kernels with g++, runs each GPU
// thread as a fiber, and checks every access to memory.
//
// It finds wrong indexes, missing barriers and waits, and driver calls in the wrong order. It says nothing about speed
// or about NVIDIA's compiler. Only one host thread at a time runs inside it.
#pragma once
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "kernel.h"
#include "tensor_core.h"

#pragma GCC visibility push(default)
#include <cublasLt.h>
#include <cuda.h>
#include <nccl.h>
#include <nvrtc.h>
#pragma GCC visibility pop
#define EXPORT extern "C" __attribute__((visibility("default")))
#define CALLER __builtin_return_address(0)
#define REQUIRE(condition, error) \
  if (!(condition)) return CUDA_ERROR_##error

// memory.cc
constexpr int MAX_SHARED = 227 << 10;
extern char shared_bytes[MAX_SHARED];
void* allocate(size_t size, bool pinned, bool poison);
bool release(void* p, bool pinned);
int device_of(const void* p);  // the owner of an address, or -1
size_t device_bytes(int device);
bool holds(const void* p, size_t size, bool pinned);
enum Access { READ, WRITE, START_COPY, END_COPY };
void check(const void* p, size_t size, size_t alignment, Access access, void* caller);

// happens_before.cc and wgmma.cc, for kernels that include sm90.cuh
void check_happens_before(size_t in_shared, size_t size, Access access, void* caller);
void check_register_access(const void* on_stack, size_t size, Access access, void* caller);

// fences.cc
void start_launch_order();
void start_block_order();
void pass_barrier_order();
bool is_acquired(uint32_t time);  // whether another block's access at that time is ordered before the running block

// peers.cc
extern const char WAITS_FOR_PEER[];  // ends a block's fibers as an error would
bool can_access(int device, int peer);
void wait_for_peers();  // lets other host threads into the emulator, until one of their kernels has stored a flag

// threads.cc
struct Kernel {
  std::string name, path;
  void (*run)(const Argument*);
  int arguments, threads, shared, allowed_shared;
  const char *image, *image_end;
  bool sm90 = false;  // it includes sm90.cuh
};
struct Launch {
  const Kernel* kernel;
  Index grid;
  bool overlap;
  std::vector<Argument> args;
};
// The state of the running launch. One logical clock orders all accesses. The fields after `now` are its readings at
// the start of the current chain of overlapping launches, the current launch, and so on.
struct Running {
  uint32_t now = 1, chain, launch, block, barrier, warp_barrier[32];
  // The block's last write to another GPU's memory, and its last poll of a flag. Zero means none.
  uint32_t peer_write, peer_acquire, failed_polls;
  const Launch* what;
  bool checked;  // the launch's accesses to memory are checked
  bool sm90;     // as in its Kernel
  unsigned thread;
  int device, capability;
  bool early[1024];  // the thread has not yet called await_inputs, and may overlap earlier kernels
  char *stacks, *stacks_end;
};
extern Running running;
std::string run(const Launch& launch);  // returns the kernel's error, or an empty string
[[noreturn]] void fail(const char* what, void* caller);
[[noreturn]] void fail(const std::string& what, void* caller);

// driver.cc
constexpr int MAX_DEVICES = 16;
extern std::recursive_mutex mutex;
#define LOCK const std::lock_guard lock(mutex)
int current_device();  // the calling thread's device, or that of the stream whose work it runs
int device_of_context(CUcontext context);
int capability();
bool has_kernel_error();
int setting(const char* name, int otherwise);
void count(const char* name);
CUresult enqueue(CUstream stream, std::function<std::string()> work);
// A communicator's CUDA graphs, each of which holds a reference to this. Without NCCL's graph mixing, the launches that
// have not finished must all be on one stream, and no collective may be queued outside a graph until they finish.
struct GraphUse {
  bool mixing;
  int unfinished = 0;
  CUstream stream = nullptr;
};
CUresult enqueue_collective(CUstream stream, std::shared_ptr<GraphUse> use, std::function<std::string()> work);
