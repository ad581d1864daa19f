// Gives the loader changed copies of program files, and runs those that it takes.
//
//   fuzz SEED FILES SECONDS PROGRAM...      It stops at so many files, or after so much CPU time.
//
// A sanitizer cannot see a kernel leave its buffer within the arena. So each program runs twice, at
// other capacities and in memory that is filled otherwise, and must give the same bits.
#include <sparseconv/sparseconv.h>

#include <cstring>
#include <ctime>
#include <fstream>
#include <iostream>
#include <optional>
#include <set>
#include <sstream>

#include "mutations.h"

namespace {

constexpr size_t kMostBytes = 8 << 20, kMostKept = 512, kLongestKept = 1 << 16;
constexpr std::align_val_t kAlignment{256};
constexpr int kRows = 24;

void require(bool holds, const std::string& what) {
  if (!holds) throw std::runtime_error(what + " (last error: " + sparseconv_last_error() + ")");
}

struct Memory {
  int filling = 0, calls = 0, held = 0;

  static void* allocate(void* user, size_t bytes) {
    Memory& memory = *static_cast<Memory*>(user);
    ++memory.calls;
    if (bytes > kMostBytes) return nullptr;
    ++memory.held;
    return std::memset(::operator new(bytes, kAlignment), memory.filling, bytes);
  }

  static void release(void* user, void* block) {
    --static_cast<Memory*>(user)->held;
    ::operator delete(block, kAlignment);
  }
};

struct Cloud {
  std::vector<int32_t> coords;
  std::vector<float> features;
  int64_t rows;

  Cloud(const sparseconv_program_info& info, Random& random) {
    const bool is_far = random.one_in(8);
    std::set<std::vector<int32_t>> sites;
    for (int row = random.one_in(8) ? int(random.below(2)) : kRows; row > 0; --row) {
      std::vector<int32_t> site = {int32_t(random.below(2))};
      for (int axis = 0; axis < info.axes; ++axis) {
        const int64_t cell = random.below(4), step = info.stride[axis];
        site.push_back(int32_t(step * (!is_far ? cell : INT32_MAX / step * (cell - 1))));
      }
      sites.insert(site);
    }
    for (const auto& site : sites) coords.insert(coords.end(), site.begin(), site.end());
    rows = int64_t(sites.size());
    for (int64_t i = 0; i < rows * info.channels; ++i)
      features.push_back(random.below(9) / 4.f - 1);
  }
};

// The bytes of all outputs, unless the run is refused.
std::optional<std::string> results(const sparseconv_program* program, const Cloud& cloud,
                                   const sparseconv_program_info& info, int max_voxels) {
  const sparseconv_options options{1, 0, max_voxels};
  sparseconv_context* context;
  require(!sparseconv_context_create(program, &options, &context), "no context");
  const std::unique_ptr<sparseconv_context, void (*)(sparseconv_context*)> owner(
      context, sparseconv_context_destroy);
  const sparseconv_cloud given{cloud.rows, info.axes, info.channels, cloud.coords.data(),
                               cloud.features.data()};
  const sparseconv_status status = sparseconv_run(context, &given, nullptr);
  if (status == SPARSECONV_INVALID_ARGUMENT || status == SPARSECONV_OUT_OF_MEMORY) return {};
  require(status == SPARSECONV_OK, "a run failed");

  std::string all;
  for (int index = 0; index < info.outputs; ++index) {
    sparseconv_output_info output;
    int64_t rows;
    require(!sparseconv_describe_output(program, index, &output) &&
                !sparseconv_output_rows(context, index, &rows),
            "an output is missing");
    constexpr size_t kBytes[] = {4, 2, 2, 8};
    std::vector<int32_t> coords(rows * (1 + info.axes));
    std::string features(rows * output.columns * kBytes[output.dtype], '\0');
    require(!sparseconv_read_output(context, index, rows, coords.data(), features.data(),
                                    output.dtype, nullptr),
            "an output cannot be read");
    all += std::string(reinterpret_cast<char*>(coords.data()), coords.size() * 4) + features;
  }
  return all;
}

enum Outcome { kRefused, kLoaded, kRan };

Outcome attempt(const std::string& contents, Random& random) {
  Memory memory;
  const sparseconv_allocator allocator{Memory::allocate, Memory::release, &memory};
  const std::vector<char> exact(contents.begin(), contents.end());  // with no spare bytes after it
  sparseconv_program* program;
  const sparseconv_status status = sparseconv_program_read(
      exact.empty() ? "" : exact.data(), exact.size(), SPARSECONV_CPU, &allocator, &program);
  if (status != SPARSECONV_OK) {
    require(status == SPARSECONV_INVALID_FILE, "a file was refused with another status");
    require(!memory.calls, "memory was taken for a file that was refused");
    return kRefused;
  }
  sparseconv_program_info info;
  require(!sparseconv_describe(program, &info), "no description");
  const Cloud cloud(info, random);
  const auto tight = results(program, cloud, info, std::max(int(cloud.rows), 1));
  memory.filling = 0x7F;
  const auto loose = results(program, cloud, info, 3 * kRows + 1);
  sparseconv_program_destroy(program);
  require(!memory.held, "memory was not released");
  require(!tight || !loose || tight == loose, "the results depend on the memory");
  return tight && loose ? kRan : kLoaded;
}

}  // namespace

int main(int count, char** words) {
  if (count < 5) return std::cerr << "usage: fuzz SEED FILES SECONDS PROGRAM...\n", 2;
  Random random{std::mt19937_64(std::stoull(words[1]))};
  const long most_files = std::stol(words[2]), seconds = std::stol(words[3]);
  std::vector<File> kept;  // the given ones, and then changed ones that ran
  for (int i = 4; i < count; ++i) {
    std::ostringstream contents;
    contents << std::ifstream(words[i], std::ios::binary).rdbuf();
    kept.push_back(File::parse(contents.str()));
  }
  const size_t given = kept.size();

  long outcomes[3] = {}, files = 0;
  for (; files < most_files && std::clock() / CLOCKS_PER_SEC < seconds; ++files) {
    File file = kept[random.below(random.one_in(4) ? given : kept.size())];
    const size_t way = random.below(10);
    if (way > 1) mutate_program(file, random);
    std::string contents = file.contents(way == 0 ? &random : nullptr);
    if (way == 1) mutate_bytes(contents, random);
    std::ofstream("last.safetensors", std::ios::binary) << contents;  // in case this one crashes
    const Outcome outcome = attempt(contents, random);
    ++outcomes[outcome];
    if (outcome != kRan || way < 2 || contents.size() > kLongestKept) continue;
    (kept.size() < kMostKept ? kept.emplace_back()
                             : kept[given + random.below(kMostKept - given)]) = file;
  }
  std::cout << files << " files: " << outcomes[kRefused] << " refused, " << outcomes[kLoaded]
            << " loaded and refused their cloud, " << outcomes[kRan] << " ran\n";
  require(outcomes[kRefused] && outcomes[kRan], "the changes were all too mild, or all too wild");
}
