#include "cpu/team.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace sparseconv::cpu {

#ifdef _OPENMP

bool has_team() { return true; }
int default_threads() { return omp_get_max_threads(); }

void run_team(int threads, void (*work)(void*), void* data) {
#pragma omp parallel num_threads(threads)
  work(data);
}

#else

bool has_team() { return false; }
int default_threads() { return 1; }
void run_team(int, void (*work)(void*), void* data) { work(data); }

#endif

}  // namespace sparseconv::cpu
