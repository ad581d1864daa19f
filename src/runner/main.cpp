// sparseconv-run: one cloud through a saved program. It uses the library's public API alone.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <filesystem>

#include "runner/arguments.h"
#include "runner/clouds.h"

namespace runner {
namespace {

using Clock = std::chrono::steady_clock;

double milliseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

void refuse_overwriting(const Arguments& arguments) {
  using std::filesystem::u8path;
  std::vector<std::string> sources = arguments.inputs;
  sources.push_back(arguments.program);
  for (const std::string& source : sources) {
    std::error_code absent;
    if (std::filesystem::equivalent(u8path(source), u8path(arguments.output), absent))
      throw std::runtime_error("writing " + arguments.output + " would overwrite " + source);
  }
}

// From a cloud in the device's memory to its results there. Each input has an untimed run first.
void time_runs(const Arguments& arguments, sparseconv::Context& context, Results& results) {
  std::vector<Input> inputs;
  for (const std::string& path : arguments.inputs) inputs.emplace_back(path, arguments.device);
  const auto run = [&](const Input& input) {
    const Clock::time_point start = Clock::now();
    context.run(input.cloud());
    results.take_from(context);
    return milliseconds_since(start);
  };
  for (const Input& input : inputs) run(input);
  const size_t before = context.bytes();
  std::vector<double> times(size_t(arguments.timed_runs));
  for (size_t turn = 0; turn < times.size(); ++turn)
    times[turn] = run(inputs[turn % inputs.size()]);
  std::sort(times.begin(), times.end());
  std::printf("median: %.3f ms\nfastest: %.3f ms\nslowest: %.3f ms\n", times[times.size() / 2],
              times.front(), times.back());
  std::printf("memory before: %zu bytes\nmemory after: %zu bytes\n", before, context.bytes());
}

void run(const Arguments& arguments) {
  refuse_overwriting(arguments);
  const Clock::time_point launched = Clock::now();
  DeviceBuffer(arguments.device).reserve(1);  // which opens a CUDA context
  const double opening = milliseconds_since(launched);

  const Clock::time_point start = Clock::now();
  const sparseconv::Program program(arguments.program, arguments.device);
  const double loading = milliseconds_since(start);
  sparseconv::Context context(program, arguments.options);
  Results results(program, arguments.device);
  context.run(Input(arguments.inputs[0], arguments.device).cloud());
  results.take_from(context);
  const double first = milliseconds_since(start);
  results.write(arguments.output);

  if (!arguments.timed_runs) return;
  std::printf("opening the device: %.1f ms\nloading: %.1f ms\nloading and first result: %.1f ms\n",
              opening, loading, first);
  time_runs(arguments, context, results);
}

}  // namespace
}  // namespace runner

// On Windows, only the wide arguments can name any file.
#ifdef _WIN32
int wmain(int count, wchar_t** given) {
#else
int main(int count, char** given) {
#endif
  try {
    std::vector<std::string> words;
    for (int i = 1; i < count; ++i) words.push_back(std::filesystem::path(given[i]).u8string());
    const runner::Arguments arguments = runner::parse(words);
    if (arguments.wants_help) {
      std::fputs(runner::kUsage, stdout);
    } else if (arguments.wants_version) {
      std::printf("sparseconv-run %s\n", sparseconv_version());
    } else {
      runner::run(arguments);
    }
    return 0;
  } catch (const runner::UsageError& error) {
    std::fprintf(stderr, "sparseconv-run: %s\n\n%s", error.what(), runner::kUsage);
    return 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "sparseconv-run: %s\n", error.what());
    return 1;
  }
}
