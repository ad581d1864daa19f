// A program file's contents, checked. docs/deployment.md defines the format.
//
// A file is untrusted. The executor and the kernels check nothing, so all that keeps them inside
// their buffers is established here, before any memory is taken for weights or features.
#pragma once

#include "runtime/program.h"
#include "saved/document.h"

namespace sparseconv::saved {

namespace files = sparseconv_files;
using Sizes = std::vector<int64_t>;

constexpr int kFormatVersion = 1;
constexpr int kSites = 0, kFeatures = 1;  // the values of the input
constexpr int kMostSamples = 1 << 20;     // of a program that has a row for each
constexpr int64_t kMostRows = (1 << 30) - 1;

struct Output {
  std::string name;
  int value;
  Sizes shape;  // of one row
  Sizes stride;
  bool omits_empty_samples;
};

// The sites of `grid` must have a place in a dense result.
struct Box {
  int grid;
  Sizes shape, origin, stride;
};

struct SavedProgram {
  runtime::Program program;
  std::vector<std::string> weights;  // the tensor of each external value
  Sizes stride, shape;               // of the input. The shape is empty if it had none.
  bool has_fixed_shape;
  int fixed_samples;            // or zero for as many as the input has
  std::vector<int> origins;     // the grids that have a site for each sample
  std::map<int, Sizes> shapes;  // by value. An empty one is the input's.
  std::vector<Box> boxes;
  std::vector<Output> outputs;

  int axes() const { return int(stride.size()); }
  const Output& output(int index) const;
  const runtime::Type& type(int value) const { return program.types.at(value); }
};

// Each of these throws files::InvalidFile.

// Checks the format and its version, and gives the program's JSON.
const std::string& program_text(const files::Metadata& metadata);

// `found` is the CRC-32 of that text and then of the tensors, in the order of their names.
void check_checksum(const files::Metadata& metadata, uint32_t found);

SavedProgram read_program(const files::Node& document, const files::TensorTypes& tensors);

}  // namespace sparseconv::saved
