// A GPU's convolutions can read both halves of a `cat` where they lie. Their gradients cannot.
#include "runtime/plan.h"

namespace sparseconv::runtime {

void read_joined(Stage& stage) {
  constexpr size_t kFeats = 1, kMore = 2;
  std::map<int, std::vector<int>> halves;
  for (const Step& step : stage.steps) {
    if (step.operation == "cat" && step.inputs.size() == 2) halves[step.outputs[0]] = step.inputs;
  }
  for (const Step& step : stage.steps) {
    const bool is_whole = step.operation == "convolve" && step.number("groups") == 1;
    for (size_t place = 0; place < step.inputs.size(); ++place) {
      if (!is_whole || place != kFeats) halves.erase(step.inputs[place]);
    }
  }
  for (Step& step : stage.steps) {
    if (step.operation != "convolve" || !halves.count(step.inputs[kFeats])) continue;
    const std::vector<int>& parts = halves[step.inputs[kFeats]];
    step.inputs[kFeats] = parts[0], step.inputs[kMore] = parts[1];
  }
  for (const int value : stage.outputs) halves.erase(value);
  const auto is_unread = [&](const Step& step) { return halves.count(step.outputs[0]) > 0; };
  stage.steps.erase(std::remove_if(stage.steps.begin(), stage.steps.end(), is_unread),
                    stage.steps.end());
}

}  // namespace sparseconv::runtime
