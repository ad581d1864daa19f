// On a GPU, convolutions and their weight gradients read both halves of a `cat` where they lie.
#include "runtime/plan.h"

namespace sparseconv::runtime {

void read_joined(Program& program) {
  constexpr size_t kFeats = 1, kMore = 2;
  const auto can_join = [](const Step& step) {
    const bool multiplies = step.operation == "convolve" || step.operation == "weight_gradient";
    return multiplies && step.number("groups") == 1;
  };
  std::map<int, std::vector<int>> halves;
  for (const Stage& stage : program.stages) {
    for (const Step& step : stage.steps) {
      for (size_t place = 0; place < step.inputs.size(); ++place) {
        if (place != kFeats || !can_join(step)) halves.erase(step.inputs[place]);
      }
      if (step.operation == "cat" && step.inputs.size() == 2) halves[step.outputs[0]] = step.inputs;
    }
  }
  for (Stage& stage : program.stages) {
    for (Step& step : stage.steps) {
      if (!can_join(step) || !halves.count(step.inputs[kFeats])) continue;
      const std::vector<int>& parts = halves[step.inputs[kFeats]];
      step.inputs[kFeats] = parts[0], step.inputs[kMore] = parts[1];
    }
  }
  for (Stage& stage : program.stages) {
    for (const int value : stage.outputs) halves.erase(value);
    const auto is_unread = [&](const Step& step) { return halves.count(step.outputs[0]) > 0; };
    stage.steps.erase(std::remove_if(stage.steps.begin(), stage.steps.end(), is_unread),
                      stage.steps.end());
  }
}

}  // namespace sparseconv::runtime
