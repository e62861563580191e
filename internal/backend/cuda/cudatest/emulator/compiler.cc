// Emulates NVRTC with g++. A "cubin" is a shared object in which every memory access is checked.
#include <dlfcn.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "emulator.h"

namespace fs = std::filesystem;

struct _nvrtcProgram {
  fs::path name;
  std::map<std::string, std::string> files;
  std::string log, cubin;
};

static std::string contents(const fs::path& path) {
  std::ostringstream all;
  all << std::ifstream(path).rdbuf();
  return all.str();
}

static const int architectures[] = {80, 86, 89, 90, 100, 120};

const char* nvrtcGetErrorString(nvrtcResult) { return "emulated compilation error"; }
nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = 13;
  *minor = 0;
  return NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetNumSupportedArchs(int* n) {
  *n = std::size(architectures);
  return NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetSupportedArchs(int* all) {
  memcpy(all, architectures, sizeof architectures);
  return NVRTC_SUCCESS;
}
nvrtcResult nvrtcDestroyProgram(nvrtcProgram* p) {
  delete *p;
  return NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram p, size_t* size) {
  *size = p->log.size() + 1;
  return NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetProgramLog(nvrtcProgram p, char* log) {
  strcpy(log, p->log.c_str());
  return NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram p, size_t* size) {
  *size = p->cubin.size();
  return NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetCUBIN(nvrtcProgram p, char* cubin) {
  p->cubin.copy(cubin, p->cubin.size());
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* p, const char* source, const char* name, int n, const char* const* headers,
                               const char* const* names) {
  *p = new _nvrtcProgram{name, {}, {}, {}};
  for (int i = 0; i < n; i++) (*p)->files[names[i]] = headers[i];
  // g++ then finds the emulator's own, beside this library.
  for (const char* replaced : {"ptx.cuh", "sm90.cuh"}) (*p)->files.erase(replaced);
  (*p)->files[name] = source + ("\nEMULATE(" + (*p)->name.stem().string() + ")\n");
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram p, int n, const char* const* options) {
  count("compilations");
  Dl_info self;
  dladdr(architectures, &self);
  const fs::path library = fs::canonical(self.dli_fname);
  std::string dir = fs::temp_directory_path() / "kernelXXXXXX", flags;
  if (!mkdtemp(dir.data())) return NVRTC_ERROR_INTERNAL_ERROR;
  for (const auto& [name, text] : p->files) std::ofstream(fs::path(dir) / name) << text;
  for (int i = 0; i < n; i++) {
    const std::string option = options[i];
    if (option.rfind("-D", 0) == 0 || option.rfind("-I", 0) == 0) flags += " " + option;
    if (option == "--gpu-architecture=sm_90a") flags += " -DTARGET_SM_90A";
  }

  std::ostringstream command;  // streaming a path puts it in quotes
  command << "cd " << fs::path(dir)
          << " && (g++ -x c++ -std=c++17 -O1 -g1 -fPIC -march=native -ffp-contract=off -fno-strict-aliasing"
          << " -fno-exceptions -fno-gnu-unique -fno-semantic-interposition -fno-plt -fsanitize=thread,bounds"
          << " --param tsan-instrument-func-entry-exit=0 -I. -I" << library.parent_path() << flags << " -c " << p->name
          << " -o kernel.o && g++ -shared -nostdlib kernel.o " << library << " -lm -lc -lgcc -o kernel.so) >log 2>&1";
  const bool failed = system(command.str().c_str());
  p->log = contents(dir + "/log");
  p->cubin = contents(dir + "/kernel.so");
  fs::remove_all(dir);
  return failed ? NVRTC_ERROR_COMPILATION : NVRTC_SUCCESS;
}
