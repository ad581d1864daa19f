// The threads that share a loop. libsparseconv has OpenMP's, from team.cpp, and the Python module
// has torch's, from bindings/torch_team.cpp.
#pragma once

namespace sparseconv::cpu {

bool has_team();

// How many threads to use where the caller does not say.
int default_threads();

// Calls `work(data)` once on each of at most `threads` threads, and waits for them all.
void run_team(int threads, void (*work)(void*), void* data);

}  // namespace sparseconv::cpu
