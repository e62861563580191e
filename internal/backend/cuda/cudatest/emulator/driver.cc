// Emulates the CUDA driver, with the types of the real header. Queued work runs as late as it may, which is when the
// host waits for it. A host that reuses a buffer too soon therefore gets wrong results here too.
//
// The EMULATOR_* variables set the number of cards and their properties. With EMULATOR_STUB=1 no kernel runs.
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <deque>
#include <thread>

#include "emulator.h"

using Work = std::function<std::string()>;
struct CUgraph_st {
  std::vector<Work> work;
  std::shared_ptr<GraphUse> communicator;  // null unless the graph has a collective
};
struct CUgraphExec_st {
  std::shared_ptr<CUgraph_st> graph;
  void* memory;  // what the driver takes for the nodes, or null
};
struct CUctx_st {
  int references;
};
struct CUstream_st {
  CUcontext context;
  std::deque<Work> queue;
  CUgraph recording = nullptr;
  bool after_kernel = false;
};
struct CUevent_st {
  CUstream stream = nullptr;
  int pending = 0, passed = 0;
  std::chrono::steady_clock::time_point reached;
};
struct CUfunc_st : Kernel {
  CUcontext context;
};
struct CUmod_st {
  void* handle;
  CUfunc_st function;
};

std::recursive_mutex mutex;

namespace {

std::map<std::string, int> counts;
std::map<void*, size_t> pinned;
std::map<void*, void*> registered;  // the device's address for each registered host address
size_t pinned_bytes;
std::string kernel_error;  // a kernel error persists until every context is released
CUctx_st contexts[MAX_DEVICES];
int references;
thread_local CUcontext current;
thread_local bool capturing;

#define ENTER                                               \
  LOCK;                                                     \
  REQUIRE(current && current->references, INVALID_CONTEXT); \
  REQUIRE(kernel_error.empty(), ILLEGAL_ADDRESS)
#define ENTER_UNCAPTURED \
  ENTER;                 \
  REQUIRE(!capturing, STREAM_CAPTURE_UNSUPPORTED)

template <class Done>
CUresult drain(CUstream s, Done done) {
  REQUIRE(s->context == current, INVALID_CONTEXT);
  for (; !done() && kernel_error.empty(); s->queue.pop_front())
    if (const std::string own = s->queue.front()(); kernel_error.empty()) kernel_error = own;
  return kernel_error.empty() ? CUDA_SUCCESS : CUDA_ERROR_ILLEGAL_ADDRESS;
}

bool stubbed() { return setting("EMULATOR_STUB", 0); }
size_t total_bytes() { return size_t(setting("EMULATOR_MEGABYTES", 4096)) << 20; }
int max_shared() {
  return capability() == 90 || capability() == 100 ? MAX_SHARED : (capability() == 80 ? 163 : 99) << 10;
}
void* host(CUdeviceptr p) { return reinterpret_cast<void*>(p); }

// Sets a call's output parameter, and returns success.
template <class T, class V>
CUresult succeed_with(T* to, V value) {
  *to = T(value);
  return CUDA_SUCCESS;
}

CUresult pin(void** p, size_t size, bool poison) {
  REQUIRE(size, INVALID_VALUE);
  const size_t limit = setting("EMULATOR_PINNED_BYTES", 0);
  REQUIRE(!limit || pinned_bytes + size <= limit, OUT_OF_MEMORY);
  REQUIRE(*p = allocate(size, true, poison), OUT_OF_MEMORY);
  pinned[*p] = size;
  pinned_bytes += size;
  count("allocations");
  return CUDA_SUCCESS;
}

// The percentage of an SM's shared memory that a kernel uses if the SM is full of its blocks. The driver adds 1 KiB to
// each block.
int usable_carveout(const Kernel& kernel) {
  const int blocks = std::min(32, 2048 / kernel.threads);
  return std::ceil(100.0 * blocks * (kernel.shared + 1024) / (max_shared() + 1024));
}

}  // namespace

int setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

int capability() { return setting("EMULATOR_CAPABILITY", 90); }

int current_device() { return current - contexts; }

int device_of_context(CUcontext context) { return context - contexts; }

bool has_kernel_error() { return !kernel_error.empty(); }

void count(const char* name) {
  LOCK;
  counts[name]++;
}

EXPORT int emulator_count(const char* name) {
  LOCK;
  if (name == std::string("pinned bytes")) return pinned_bytes;
  return name == std::string("device bytes") ? device_bytes(0) : counts[name];
}

CUresult enqueue(CUstream s, Work work) {
  ENTER;
  REQUIRE(s->context == current, INVALID_CONTEXT);
  if (s->recording) s->recording->work.push_back(work);
  else s->queue.push_back(work);
  s->after_kernel = false;
  return CUDA_SUCCESS;
}

CUresult enqueue_collective(CUstream s, std::shared_ptr<GraphUse> use, Work work) {
  LOCK;
  if (s->recording) s->recording->communicator = use;
  else REQUIRE(use->mixing || !use->unfinished, NOT_SUPPORTED);
  return enqueue(s, work);
}

CUresult cuInit(unsigned flags) {
  return flags ? CUDA_ERROR_INVALID_VALUE : CUresult(setting("EMULATOR_INIT_STATUS", 0));
}
CUresult cuDriverGetVersion(int* version) { return succeed_with(version, setting("EMULATOR_VERSION", 13000)); }
CUresult cuGetErrorName(CUresult, const char** name) { return succeed_with(name, "(emulated)"); }
CUresult cuGetErrorString(CUresult e, const char** text) {
  return succeed_with(text, e == CUDA_ERROR_ILLEGAL_ADDRESS ? kernel_error.c_str() : "see cuda.h");
}
CUresult cuDeviceGetCount(int* devices) { return succeed_with(devices, setting("EMULATOR_GPUS", 1)); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return ordinal < setting("EMULATOR_GPUS", 1) ? succeed_with(device, ordinal) : CUDA_ERROR_INVALID_DEVICE;
}
CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  snprintf(name, size, "emulated GPU");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return succeed_with(value, 2);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return succeed_with(value, capability() / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return succeed_with(value, capability() % 10);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return succeed_with(value, max_shared());
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return succeed_with(value, 1000000);
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return succeed_with(value, 64);
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice d) {
  LOCK;
  references++;
  contexts[d].references++;
  return succeed_with(context, contexts + d);
}
CUresult cuCtxSetCurrent(CUcontext context) { return succeed_with(&current, context); }
CUresult cuDevicePrimaryCtxRelease(CUdevice d) {
  LOCK;
  REQUIRE(contexts[d].references, INVALID_CONTEXT);
  contexts[d].references--;
  if (--references == 0) kernel_error.clear();
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  ENTER;
  succeed_with(total, total_bytes());
  return succeed_with(free, total_bytes() - device_bytes(current_device()));
}
CUresult cuMemFree(CUdeviceptr p) {
  LOCK;
  return release(host(p), false) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemFreeHost(void* p) {
  LOCK;
  REQUIRE(release(p, true), INVALID_VALUE);
  pinned_bytes -= pinned[p];
  pinned.erase(p);
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* p, size_t size) {
  ENTER_UNCAPTURED;
  REQUIRE(size, INVALID_VALUE);
  REQUIRE(device_bytes(current_device()) + size <= total_bytes(), OUT_OF_MEMORY);
  *p = CUdeviceptr(allocate(size, false, !stubbed()));
  REQUIRE(*p, OUT_OF_MEMORY);
  count("allocations");
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** p, size_t size, unsigned) {
  ENTER_UNCAPTURED;
  return pin(p, size, !stubbed());
}

// Kernels see registered memory at another address than the host does, as cuda.h allows. Both addresses then map one
// file, so the memory's earlier contents are lost. The call waits for as long as EMULATOR_REGISTER_WAITS is 1.
CUresult cuMemHostRegister(void* p, size_t size, unsigned flags) {
  while (setting("EMULATOR_REGISTER_WAITS", 0)) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  ENTER_UNCAPTURED;
  REQUIRE(flags == CU_MEMHOSTREGISTER_DEVICEMAP, INVALID_VALUE);
  REQUIRE(!registered.count(p), HOST_MEMORY_ALREADY_REGISTERED);
  std::vector<unsigned char> resident((size + getpagesize() - 1) / getpagesize());
  REQUIRE(mincore(p, size, resident.data()) == 0, INVALID_VALUE);
  for (const unsigned char page : resident)
    if (!(page & 1)) count("untouched pages");
  void* alias;
  if (const CUresult status = pin(&alias, size, false)) return status;
  const int file = memfd_create("registered", MFD_CLOEXEC);
  REQUIRE(ftruncate(file, size) == 0, OPERATING_SYSTEM);
  for (void* at : {p, alias})
    REQUIRE(mmap(at, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == at, OPERATING_SYSTEM);
  close(file);
  return succeed_with(&registered[p], alias);
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* alias, void* p, unsigned flags) {
  ENTER;
  REQUIRE(!flags && registered.count(p), INVALID_VALUE);
  return succeed_with(alias, registered[p]);
}

CUresult cuMemHostUnregister(void* p) {
  LOCK;
  REQUIRE(registered.count(p), HOST_MEMORY_NOT_REGISTERED);
  void* alias = registered.extract(p).mapped();
  mmap(alias, pinned[alias], PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
  return cuMemFreeHost(alias);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream s) {
  LOCK;
  REQUIRE(holds(host(to), size, false) && holds(from, size, true), INVALID_VALUE);
  return enqueue(s, [=] {
    memcpy(host(to), from, size);
    return "";
  });
}

// A copy to memory that is not pinned is synchronous.
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream s) {
  LOCK;
  const CUresult status = enqueue(s, [=] {
    memcpy(to, host(from), size);
    return "";
  });
  return status || holds(to, size, true) ? status : cuStreamSynchronize(s);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream s) {
  LOCK;
  REQUIRE(holds(host(to), size, false), INVALID_VALUE);
  return enqueue(s, [=] {
    memset(host(to), value, size);
    return "";
  });
}

CUresult cuStreamCreate(CUstream* s, unsigned) {
  ENTER;
  return succeed_with(s, new CUstream_st{current, {}});
}
CUresult cuStreamDestroy(CUstream s) {
  delete s;
  return CUDA_SUCCESS;
}
CUresult cuStreamSynchronize(CUstream s) {
  ENTER_UNCAPTURED;
  return drain(s, [&] { return s->queue.empty(); });
}
CUresult cuEventCreate(CUevent* e, unsigned) {
  ENTER;
  return succeed_with(e, new CUevent_st);
}
CUresult cuEventDestroy(CUevent e) {
  delete e;
  return CUDA_SUCCESS;
}
CUresult cuEventSynchronize(CUevent e) {
  ENTER_UNCAPTURED;
  return drain(e->stream, [&] { return !e->pending; });
}

CUresult cuEventRecord(CUevent e, CUstream s) {
  ENTER_UNCAPTURED;
  e->stream = s;
  e->pending++;
  return enqueue(s, [=] {
    e->pending--;
    e->passed++;
    e->reached = std::chrono::steady_clock::now();
    return "";
  });
}

CUresult cuStreamWaitEvent(CUstream s, CUevent e, unsigned) {
  ENTER_UNCAPTURED;
  return enqueue(s, [e, other = e->stream, turn = e->passed + e->pending] {
    drain(other, [&] { return e->passed >= turn; });
    return kernel_error;
  });
}

#undef cuEventElapsedTime
EXPORT CUresult cuEventElapsedTime(float* milliseconds, CUevent from, CUevent to) {
  ENTER;
  REQUIRE(from->stream && to->stream, INVALID_HANDLE);
  REQUIRE(!from->pending && !to->pending, NOT_READY);
  return succeed_with(milliseconds, std::chrono::duration<float, std::milli>(to->reached - from->reached).count());
}

// An image is a shared object. It stays loaded and its file stays open, so that no two images get the same path.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  ENTER_UNCAPTURED;
  REQUIRE(memcmp(image, ELFMAG, SELFMAG) == 0, UNSUPPORTED_PTX_VERSION);  // the emulator runs no PTX
  const auto& elf = *static_cast<const Elf64_Ehdr*>(image);
  const std::string bytes(static_cast<const char*>(image), elf.e_shoff + elf.e_shnum * elf.e_shentsize);
  static std::map<std::string, std::string> paths;
  if (!paths.count(bytes)) {
    const int file = memfd_create("kernel", MFD_CLOEXEC);
    REQUIRE(write(file, bytes.data(), bytes.size()) == ssize_t(bytes.size()), OPERATING_SYSTEM);
    paths[bytes] = "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(file);
  }
  void* handle = dlopen(paths[bytes].c_str(), RTLD_NOW);
  REQUIRE(handle || !fprintf(stderr, "%s\n", dlerror()), INVALID_IMAGE);
  int* shape = static_cast<int*>(dlsym(handle, "launch_shape"));
  Dl_info where;
  REQUIRE(dladdr(shape, &where), INVALID_IMAGE);
  const Kernel kernel = {"",
                         paths[bytes],
                         nullptr,
                         0,
                         shape[0],
                         shape[1],
                         48 << 10,
                         static_cast<char*>(where.dli_fbase),
                         reinterpret_cast<char*>(shape),
                         dlsym(handle, "uses_sm90") != nullptr};
  REQUIRE(!kernel.sm90 || capability() == 90, NO_BINARY_FOR_GPU);
  count("modules");
  return succeed_with(module, new CUmod_st{handle, {kernel, current}});
}

CUresult cuModuleUnload(CUmodule module) {
  delete module;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  ENTER;
  CUfunc_st& f = module->function;
  f.name = name;
  f.run = reinterpret_cast<decltype(f.run)>(dlsym(module->handle, (f.name + "_run").c_str()));
  REQUIRE(f.run, NOT_FOUND);
  f.arguments = *static_cast<int*>(dlsym(module->handle, (f.name + "_arguments").c_str()));
  return succeed_with(function, &f);
}

CUresult cuModuleGetGlobal(CUdeviceptr* p, size_t*, CUmodule module, const char* name) {
  ENTER;
  return (*p = CUdeviceptr(dlsym(module->handle, name))) ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute attribute, int value) {
  ENTER;
  if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) {
    if (value > usable_carveout(*f)) count("oversized carveouts");
    return value <= 100 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  }
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= max_shared(), INVALID_VALUE);
  return succeed_with(&f->allowed_shared, value);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction f, void** args, void** extra) {
  ENTER;
  REQUIRE(f->context == current, INVALID_HANDLE);
  REQUIRE(!extra && c->gridDimX && c->gridDimY && c->gridDimY < 65536 && c->gridDimZ == 1, INVALID_VALUE);
  REQUIRE(int(c->blockDimX * c->blockDimY * c->blockDimZ) == f->threads && f->threads <= 1024 && f->threads % 32 == 0,
          INVALID_VALUE);
  REQUIRE(int(c->sharedMemBytes) == f->shared && f->shared <= f->allowed_shared, INVALID_VALUE);
  Launch launch = {f, {c->gridDimX, c->gridDimY}, c->numAttrs > 0, {}};
  if (launch.overlap) {
    REQUIRE(c->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                c->attrs->value.programmaticStreamSerializationAllowed,
            INVALID_VALUE);
    REQUIRE(capability() >= 90 && c->hStream->after_kernel, NOT_SUPPORTED);
  }
  // Lathe ends the arguments with a null.
  for (; *args; args++) memcpy(&launch.args.emplace_back(), *args, sizeof(Argument));
  REQUIRE(int(launch.args.size()) == f->arguments, INVALID_VALUE);
  if (!capturing) count("launches");
  if (!stubbed()) enqueue(c->hStream, [=] { return run(launch); });
  return succeed_with(&c->hStream->after_kernel, true);
}

CUresult cuStreamBeginCapture(CUstream s, CUstreamCaptureMode) {
  ENTER_UNCAPTURED;
  capturing = true;
  s->after_kernel = false;
  return succeed_with(&s->recording, new CUgraph_st);
}

CUresult cuStreamEndCapture(CUstream s, CUgraph* graph) {
  REQUIRE(capturing && s->recording, STREAM_CAPTURE_WRONG_THREAD);
  capturing = false;
  *graph = s->recording;
  return succeed_with(&s->recording, nullptr);
}

CUresult cuGraphInstantiate(CUgraphExec* ready, CUgraph graph, unsigned long long) {
  ENTER;
  count("graphs");
  const size_t bytes = graph->work.size() * setting("EMULATOR_GRAPH_NODE_BYTES", 0);
  REQUIRE(device_bytes(current_device()) + bytes <= total_bytes(), OUT_OF_MEMORY);
  void* memory = bytes ? allocate(bytes, false, false) : nullptr;
  return succeed_with(ready, new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph), memory});
}

CUresult cuGraphUpload(CUgraphExec, CUstream) {
  ENTER;
  return CUDA_SUCCESS;
}
CUresult cuGraphDestroy(CUgraph graph) {
  delete graph;
  return CUDA_SUCCESS;
}
CUresult cuGraphExecDestroy(CUgraphExec ready) {
  LOCK;
  if (ready->memory) release(ready->memory, false);
  delete ready;
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec ready, CUstream s) {
  LOCK;
  count("replays");
  if (GraphUse* use = ready->graph->communicator.get()) {
    REQUIRE(use->mixing || !use->unfinished || use->stream == s, NOT_SUPPORTED);
    use->unfinished++;
    use->stream = s;
  }
  return enqueue(s, [graph = ready->graph] {
    std::string error;
    for (size_t i = 0; i < graph->work.size() && error.empty(); i++) error = graph->work[i]();
    if (graph->communicator) graph->communicator->unfinished--;
    return error;
  });
}
