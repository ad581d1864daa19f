#include "runner/arguments.h"

#include <charconv>

namespace runner {
namespace {

int number_in(const std::string& option, const std::string& text, int least) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() || number < least) {
    throw UsageError(option + " needs a whole number from " + std::to_string(least) + ", got '" +
                     text + "'");
  }
  return number;
}

int device_named(const std::string& name) {
  if (name == "cpu") return SPARSECONV_CPU;
  if (name == "cuda") return 0;
  if (name.rfind("cuda:", 0) == 0) return number_in("--device cuda:", name.substr(5), 0);
  throw UsageError("--device needs cpu, cuda or cuda:N, got '" + name + "'");
}

}  // namespace

const char kUsage[] = R"(usage: sparseconv-run PROGRAM IN OUT [options]

Runs a program that sparseconv.save_program wrote. IN and OUT are .safetensors files, each with
"coords" [N, 1 + D] and "features" [N, C]. IN may also have the integers "samples" and "shape" [D].
A program's later outputs are "coords.NAME" and "features.NAME".

  --device D      cpu (the default), cuda or cuda:N
  --threads N     the CPU's threads; by default, all
  --tf32          let a GPU round the operands of fp32 products to TF32
  --max-voxels N  make room for so many voxels at the first run
  --time N        run N more times, and print the times and the memory
  --also FILE     with --time, take turns with this input too; may be repeated
  --version, --help
)";

Arguments parse(const std::vector<std::string>& words) {
  Arguments parsed;
  std::vector<std::string> files;
  for (size_t i = 0; i < words.size(); ++i) {
    const size_t equals = words[i].rfind("--", 0) == 0 ? words[i].find('=') : std::string::npos;
    const std::string word = words[i].substr(0, equals);
    const auto value = [&] {
      if (equals != std::string::npos) return words[i].substr(equals + 1);
      if (++i == words.size()) throw UsageError(word + " needs a value");
      return words[i];
    };
    if (words[i] == "--help" || words[i] == "-h") {
      parsed.wants_help = true;
    } else if (words[i] == "--version") {
      parsed.wants_version = true;
    } else if (words[i] == "--tf32") {
      parsed.options.allow_tf32 = 1;
    } else if (word == "--device") {
      parsed.device = device_named(value());
    } else if (word == "--threads") {
      parsed.options.threads = number_in(word, value(), 1);
    } else if (word == "--max-voxels") {
      parsed.options.max_voxels = number_in(word, value(), 1);
    } else if (word == "--time") {
      parsed.timed_runs = number_in(word, value(), 1);
    } else if (word == "--also") {
      parsed.inputs.push_back(value());
    } else if (word.rfind('-', 0) == 0) {
      throw UsageError("there is no option " + words[i]);
    } else {
      files.push_back(word);
    }
  }
  if (parsed.wants_help || parsed.wants_version) return parsed;
  if (files.size() != 3) throw UsageError("expected three files: PROGRAM IN OUT");
  if (!parsed.inputs.empty() && !parsed.timed_runs) throw UsageError("--also needs --time");
  parsed.program = files[0], parsed.output = files[2];
  parsed.inputs.insert(parsed.inputs.begin(), files[1]);
  return parsed;
}

}  // namespace runner
