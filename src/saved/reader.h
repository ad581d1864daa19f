// Turns the values of a file into steps. The type of each follows from its inputs.
#pragma once

#include "saved/fields.h"
#include "saved/saved_program.h"

namespace sparseconv::saved {

using files::Fields;
using files::Range;
using runtime::kAbsent;
using runtime::Kind;
using runtime::Type;

constexpr int64_t kMostValues = 1 << 14, kMostChannels = 1 << 16, kMostOffsets = 1 << 15;
constexpr int64_t kMostElements = 1 << 28;  // of a weight, and of one sample of a dense result
constexpr Range kStep{1, INT32_MAX}, kOffset{-(int64_t(1) << 33), int64_t(1) << 33};
constexpr Range kCells{1, int64_t(1) << 31};
constexpr const char* kDTypes[] = {"F16", "BF16", "F32", "F64"};

// The product of `sizes`, which are positive. It may not pass kMostElements.
int64_t elements_of(const Sizes& sizes, const Fields& fields);

// Empty, or a number for each axis.
Sizes optional_per_axis(Fields& fields, const char* key, int axes, Range range);

// Three rows of a number for each axis, any number of times. `resize_shape` says what they mean.
Sizes read_resizes(Fields& fields, int axes);

// One of the file's values, while it is read.
class Value : public Fields {
 public:
  // What is known of all the values before it.
  struct Earlier {
    SavedProgram& saved;
    const files::TensorTypes& tensors;
    std::vector<std::string> operations;
    std::map<int, int> sources;  // the grid that each map reads
    std::map<int, bool> symmetric;
    std::vector<size_t> norms;  // the steps, which need one more value for their statistics
  };

  Value(const files::Node& node, Earlier& earlier);

  // Reads the numbers of the inputs.
  void expect_inputs(Range count);

  // The input at `place`, which is of that kind. An optional one may be kAbsent.
  int input(size_t place, Kind kind, bool is_optional = false) const;
  int made_by(size_t place, const char* operation, bool is_optional = false) const;
  // Features of the same type as `like`, or none.
  int features_like(size_t place, const Type& like) const;
  int weight(size_t place, int64_t elements, bool is_optional = true) const;

  Sizes per_axis(const char* key, Range range) { return integers(key, {axes, axes}, range); }
  const Type& type(int value) const { return saved.type(value); }

  // Defines this value, as the result of a step of the executor's.
  runtime::Step& add(const char* operation, std::vector<int> from, Type type);

  Earlier& earlier;
  SavedProgram& saved;
  const int index, axes;
  Sizes inputs;
};

void read_weight(Value&);
void read_shape(Value&);
void read_cells(Value&);
void read_reach(Value&);
void read_origins(Value&);
void read_map(Value&);
void read_transpose(Value&);

void read_convolve(Value&);
void read_norm(Value&);
void read_activate(Value&);
void read_cat(Value&);
void read_convert(Value&);
void read_pool(Value&);
void read_pool_samples(Value&);
void read_dense(Value&);

}  // namespace sparseconv::saved
