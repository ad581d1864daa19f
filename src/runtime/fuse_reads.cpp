// Drops the steps whose work later kernels can do as they read their input.
#include "runtime/plan.h"

namespace sparseconv::runtime {
namespace {

// Places among the inputs. A weight gradient has each part's statistics `kToStatistics` further on.
constexpr size_t kFeats = 1, kMore = 2, kGradient = 3, kToStatistics = 3;

// Finds each step that `is_simple`, where all that read its result `can_fuse` it at that place
// among their inputs, and calls `fuse(reader, place, simple)`. It stays if its result is an output.
template <class IsSimple, class CanFuse, class Fuse>
void fuse_into_readers(Program& program, IsSimple is_simple, CanFuse can_fuse, Fuse fuse) {
  std::map<int, Step> simple;  // by its result
  for (const Stage& stage : program.stages) {
    for (const Step& step : stage.steps) {
      for (size_t place = 0; place < step.inputs.size(); ++place) {
        if (!can_fuse(step, place)) simple.erase(step.inputs[place]);
      }
      if (is_simple(step)) simple[step.outputs[0]] = step;
    }
  }
  for (Stage& stage : program.stages) {
    for (Step& step : stage.steps) {
      for (size_t place = step.inputs.size(); place--;) {  // `fuse` may fill in later places
        if (simple.count(step.inputs[place])) fuse(step, place, simple.at(step.inputs[place]));
      }
    }
    const auto is_unread = [&](const Step& step) {
      const int out = step.outputs[0];
      return simple.count(out) && !std::count(stage.outputs.begin(), stage.outputs.end(), out);
    };
    stage.steps.erase(std::remove_if(stage.steps.begin(), stage.steps.end(), is_unread),
                      stage.steps.end());
  }
}

// Convolutions and their weight gradients read both halves of a `cat` where they lie.
void read_joined(Program& program) {
  const auto is_pair = [](const Step& step) {
    return step.operation == "cat" && step.inputs.size() == 2;
  };
  const auto can_join = [](const Step& step, size_t place) {
    const bool multiplies = step.operation == "convolve" || step.operation == "weight_gradient";
    return multiplies && place == kFeats && step.number("groups") == 1;
  };
  fuse_into_readers(program, is_pair, can_join, [](Step& step, size_t, const Step& cat) {
    step.inputs[kFeats] = cat.inputs[0], step.inputs[kMore] = cat.inputs[1];
  });
}

// A weight gradient normalises its input itself.
void read_normalised(Program& program, Settings settings) {
  const auto sized = [&](int value) {
    if (value == kAbsent) return Matrix{};
    return Matrix{{nullptr, program.types[value].dtype}, 0, int(program.types[value].size)};
  };
  const auto has_no_residual = [](const Step& step) {
    return step.operation == "norm_again" && step.inputs[1] == kAbsent;
  };
  const auto can_normalise = [&](const Step& step, size_t place) {
    return step.operation == "weight_gradient" && (place == kFeats || place == kMore) &&
           gradient_reads_parts(sized(step.inputs[kFeats]), sized(step.inputs[kMore]), settings);
  };
  const auto normalise = [](Step& step, size_t place, const Step& norm) {
    step.inputs[place] = norm.inputs[0], step.inputs[place + kToStatistics] = norm.inputs[2];
    step.attributes[place == kFeats ? "feats_relu" : "more_relu"] = norm.number("relu");
  };
  fuse_into_readers(program, has_no_residual, can_normalise, normalise);
}

// A norm before a `cat` reads its gradient where it lies in that of the whole.
void read_columns(Program& program) {
  const auto keeps_type = [&](const Step& step) {
    return step.operation == "columns" &&
           program.types[step.inputs[0]].dtype == program.types[step.outputs[0]].dtype;
  };
  const auto can_select = [](const Step& step, size_t place) {
    return step.operation == "norm_backward" && place == kGradient;
  };
  fuse_into_readers(program, keeps_type, can_select, [](Step& step, size_t, const Step& copy) {
    step.inputs[kGradient] = copy.inputs[0], step.attributes["first"] = copy.number("first");
  });
}

}  // namespace

void fuse_reads(Program& program, Settings settings) {
  if (!kOnHost) read_joined(program);
  read_normalised(program, settings);
  read_columns(program);
}

}  // namespace sparseconv::runtime
