// Batch norm with a residual and a ReLU, which cpu/ and cuda/ both implement. CUDA has no fp64.
// Statistics, sums and the gradients of the weight and bias have the accumulator's type.
#pragma once

#include "common/context.h"
#include "common/numbers.h"

namespace sparseconv {

// The rows of `statistics` [kStatistics, C]. The variance is the unbiased one.
enum Statistic { kMean, kVariance, kInverseDeviation, kScale, kShift, kStatistics };

// Where a norm gets its statistics: from the rows, from `Norm`, or as an earlier call found them.
enum class Source : int { kBatch, kRunning, kGiven };

// How the batch's statistics enter the running ones, if `Norm` has any.
struct Tracking {
  int64_t* batches = nullptr;  // counted up; may be null
  double momentum = 0;         // below zero for the average of all batches so far

  SC_DEVICE void update(const Norm& norm, int channel, double mean, double var) const {
    if (!norm.mean.data) return;
    const double share = momentum < 0 ? 1.0 / (*batches + 1) : momentum;
    set_element(norm.mean, channel,
                (1 - share) * element<double>(norm.mean, channel) + share * mean);
    set_element(norm.var, channel, (1 - share) * element<double>(norm.var, channel) + share * var);
  }
};

// Fewer than two rows leave the running statistics alone. With those as the source, `statistics`
// may be null. `partials` are those of `NormSums`, if a convolution took them.
void batch_norm(Matrix feats, Norm norm, Source source, Tracking tracking, Floats residual,
                bool relu, Floats out, Floats statistics, Context& context, Bytes partials = {});

// `out` and `for_residual` are given only where there was both a residual and a ReLU. A norm
// `is_fixed` if its statistics did not come from `feats`. The gradient is in the columns of `grad`
// from `first` on.
void batch_norm_backward(Matrix feats, Floats out, Floats statistics, Matrix grad, int first,
                         bool relu, bool is_fixed, Floats for_feats, Floats for_weight,
                         Floats for_bias, Floats for_residual, Context& context,
                         Bytes partials = {});

// Each column's sum, in a fixed order.
void sum_rows(Matrix matrix, Floats out, Context& context);

}  // namespace sparseconv
