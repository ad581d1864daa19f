// The command line of sparseconv-run.
#pragma once

#include <sparseconv/sparseconv.h>

#include <stdexcept>
#include <string>
#include <vector>

namespace runner {

extern const char kUsage[];

struct UsageError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

struct Arguments {
  bool wants_help = false, wants_version = false;
  std::string program, output;
  std::vector<std::string> inputs;  // the first gives the output, and timing takes all in turn
  int device = SPARSECONV_CPU, timed_runs = 0;
  sparseconv_options options{};
};

Arguments parse(const std::vector<std::string>& words);

}  // namespace runner
