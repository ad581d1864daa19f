// Which of the three families of kernels a card runs.
#pragma once

namespace sparseconv {

// `major` is that of the card's compute capability. `code` is the target of the code that the
// driver chose for it, such as 86, which may be much older than the card.
//
// Hopper's kernels use instructions that no later card has, so those cards run Ampere's.
constexpr int kernel_target(int major, int code, bool has_hopper_kernels) {
  if (has_hopper_kernels && major == 9 && code == 90) return 90;
  return code >= 80 ? 80 : 75;
}

}  // namespace sparseconv
