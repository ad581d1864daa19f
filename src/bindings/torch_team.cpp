// The Python module links no OpenMP. It calls the one that torch has loaded, whatever its name and
// maker. A second one's threads would spin while torch's work, and two of LLVM's end the process.
#include "bindings/torch_team.h"

#include <cstdint>
#include <type_traits>

#include "cpu/team.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace sparseconv {
namespace {

using Work = void (*)(void*);

// The ident_t of LLVM's and Intel's runtimes.
struct Location {
  int32_t reserved = 0, flags = 2, more_reserved[2] = {};
  const char* source = ";unknown;unknown;0;0;;";
};

using Outlined = void (*)(int32_t*, int32_t*, Work, void*);

// The functions that compilers call for a parallel region: GCC's, or else the next three.
struct {
  void (*parallel)(Work, void* data, unsigned threads, unsigned flags);
  int32_t (*global_thread_num)(Location*);
  void (*push_num_threads)(Location*, int32_t thread, int32_t threads);
  void (*fork_call)(Location*, int32_t arguments, Outlined, ...);
  int (*get_max_threads)();
} openmp;

// Looks where the system's loader looked for torch's own calls.
void* find_as_torch([[maybe_unused]] const std::string& torch_module, const char* name) {
#ifdef _WIN32
  for (const char* file :
       {"libiomp5md", "libomp", "libomp140.x86_64.dll", "libomp140.aarch64.dll"}) {
    if (const HMODULE library = GetModuleHandleA(file))
      return reinterpret_cast<void*>(GetProcAddress(library, name));
  }
  return nullptr;
#else
#ifndef __APPLE__
  if (void* const global = dlsym(RTLD_DEFAULT, name)) return global;
#endif
  void* const torch = dlopen(torch_module.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  return torch ? dlsym(torch, name) : nullptr;
#endif
}

}  // namespace

void bindings::join_torch_team(const std::string& torch_module) {
  const auto find = [&](auto& function, const char* name) {
    function =
        reinterpret_cast<std::decay_t<decltype(function)>>(find_as_torch(torch_module, name));
  };
  find(openmp.parallel, "GOMP_parallel");
  find(openmp.global_thread_num, "__kmpc_global_thread_num");
  find(openmp.push_num_threads, "__kmpc_push_num_threads");
  find(openmp.fork_call, "__kmpc_fork_call");
  find(openmp.get_max_threads, "omp_get_max_threads");
}

bool cpu::has_team() { return openmp.parallel || openmp.fork_call; }

int cpu::default_threads() { return has_team() ? openmp.get_max_threads() : 1; }

void cpu::run_team(int threads, Work work, void* data) {
  if (openmp.parallel) return openmp.parallel(work, data, unsigned(threads), 0);
  if (!openmp.fork_call) return work(data);
  static Location location;
  const Outlined outlined = [](int32_t*, int32_t*, Work task, void* given) { task(given); };
  openmp.push_num_threads(&location, openmp.global_thread_num(&location), threads);
  openmp.fork_call(&location, 2, outlined, work, data);
}

}  // namespace sparseconv
