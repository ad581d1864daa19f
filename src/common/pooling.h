// Pooling inside a program. It reads kernel maps and batch indices directly, since the sparse
// matrix of eager pooling has a size that only the host could know.
#pragma once

#include "common/context.h"

namespace sparseconv {

// Among equal maxima, the earliest offset wins, or with kMaxByRow the earliest row. NaN beats any
// number, and no rows at all give zero.
enum class Reduction : int { kSum, kMean, kMax, kMaxByRow };

// `tally` is what the backward pass needs, or null: for a mean each output's number of rows [M],
// and for a maximum the winning rows [M, C].
void pool(Matrix feats, Links links, Reduction reduction, Matrix out, int32_t* tally,
          const Context& context);
void pool_backward(Matrix grad, Links transposed, Reduction reduction, const int32_t* tally,
                   Matrix out, const Context& context);

// The gradient of a maximum, where each row of `feats` that equals it gets all of `grad`.
void spread_to_ties(Floats feats, Floats maxima, Floats grad, Links transposed, Matrix out,
                    const Context& context);

// Row b of `out` reduces the sites of sample b.
void pool_samples(Matrix feats, Sites sites, Reduction reduction, Matrix out, int32_t* tally,
                  Context& context);
void pool_samples_backward(Matrix grad, Sites sites, Reduction reduction, const int32_t* tally,
                           Matrix out, const Context& context);

}  // namespace sparseconv
