// SDDMM. A subwarp of threads shares the two rows that meet at an entry.
#include "cuda/scalars.cuh"

namespace sparseconv::blas {
namespace {

template <class T, int N>
__global__ void __launch_bounds__(kBlock) sample(Place place, Pattern pattern, Matrices left,
                                                 Matrices right, Vectors out, Subwarp subwarp) {
  const int64_t entry = place.item(), batch = place.batch();
  if (entry >= pattern.num_entries) return;
  const T* left_row = left.at<T>(batch) + pattern.rows[entry] * left.cols;
  const T* right_row = right.at<T>(batch) + pattern.cols[entry] * left.cols;
  Accumulator<T> sum = {};
  for (int64_t column = subwarp.member() * N; column < left.cols; column += subwarp.size() * N) {
    const auto a = Vector<T, N>::load(left_row, column), b = Vector<T, N>::load(right_row, column);
#pragma unroll
    for (int n = 0; n < N; ++n)
      sum = multiply_add(Accumulator<T>(a.at[n]), Accumulator<T>(b.at[n]), sum);
  }
  sum = subwarp.sum(sum);
  if (subwarp.member() == 0) out.at<Accumulator<T>>(batch)[entry] = sum;
}

}  // namespace

void sddmm(Pattern pattern, Matrices left, Matrices right, Vectors out, Stream stream) {
  with_vector(left.type, left.cols, [&](auto zero, auto length) {
    constexpr int N = decltype(length)::value;
    Subwarp subwarp{0};
    while (subwarp.size() < 32 && 2 * subwarp.size() * N < left.cols) ++subwarp.bits;
    launch_places<sample<decltype(zero), N>>(pattern.num_entries, subwarp.size(), out.count, stream,
                                             pattern, left, right, out, subwarp);
  });
}

}  // namespace sparseconv::blas
