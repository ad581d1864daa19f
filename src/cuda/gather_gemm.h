// The CUTLASS kernels over pair lists, by element type and instruction.
#pragma once

#include "cuda/slices.cuh"

namespace sparseconv {

enum class Mode { kFloat16, kFloat16Sm75, kBFloat16, kTf32, kFloat32, kFloat64 };

struct ScatterProblem {
  Matrix feats, sums;
  const void* weight;  // [feats.cols, sums.cols]
  const int32_t *inputs, *outputs, *count;
};

// gather_gemm_mode.cu is compiled once for each mode.
template <Mode mode>
struct GatherGemm {
  // sums[outputs] += feats[inputs] @ weight
  static void scatter(const ScatterProblem& problem, Stream stream);
  static GradientKernel gradient(int in, int out);
};

template <class Body>
auto with_mode(DType dtype, Settings settings, Body&& body) {
  const bool ampere = settings.target >= 80;
  switch (dtype) {
    case DType::kFloat16:
      return ampere ? body(GatherGemm<Mode::kFloat16>{}) : body(GatherGemm<Mode::kFloat16Sm75>{});
    case DType::kBFloat16:
      if (!ampere) throw std::invalid_argument("bfloat16 needs an Ampere or later GPU");
      return body(GatherGemm<Mode::kBFloat16>{});
    case DType::kFloat32:
      return ampere && settings.tf32 ? body(GatherGemm<Mode::kTf32>{})
                                     : body(GatherGemm<Mode::kFloat32>{});
    default:
      return body(GatherGemm<Mode::kFloat64>{});
  }
}

}  // namespace sparseconv
