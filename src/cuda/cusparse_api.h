// cuSPARSE, as vendor/driver.h calls it.
#pragma once

#include <cusparse.h>

#include "vendor/driver.h"

#define SC_CUSPARSE(name) SC_FUNCTION(::sparseconv::vendor::Cusparse::library(), name)

namespace sparseconv::vendor {

struct InsufficientResources : std::runtime_error {
  using runtime_error::runtime_error;
};

struct Cusparse {
  using Handle = cusparseHandle_t;
  using Sparse = cusparseSpMatDescr_t;
  using Dense = cusparseDnMatDescr_t;

  // An operand that a batch shares has the batch's count, and a stride of zero.
  static constexpr bool kCountsSharedOperands = true;
  static constexpr cusparseOperation_t kAsIs = CUSPARSE_OPERATION_NON_TRANSPOSE;

  static const SharedLibrary& library() {
#ifdef _WIN32
    static const SharedLibrary opened("cusparse64_" + std::to_string(CUSPARSE_VER_MAJOR) + ".dll");
#else
    static const SharedLibrary opened("libcusparse.so." + std::to_string(CUSPARSE_VER_MAJOR));
#endif
    return opened;
  }

  static void check(cusparseStatus_t status) {
    if (status == CUSPARSE_STATUS_SUCCESS) return;
    const auto reason = std::string("cuSPARSE: ") + SC_CUSPARSE(cusparseGetErrorString)(status);
    if (status == CUSPARSE_STATUS_INSUFFICIENT_RESOURCES) throw InsufficientResources(reason);
    throw std::runtime_error(reason);
  }

  static std::string version() {
    std::string text;
    for (const libraryPropertyType part : {MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL}) {
      int number;
      check(SC_CUSPARSE(cusparseGetProperty)(part, &number));
      text += (text.empty() ? "" : ".") + std::to_string(number);
    }
    return text;
  }

  static cudaDataType name_of(Scalar type) {
    return type_name(type, CUDA_R_32F, CUDA_R_64F, CUDA_C_32F, CUDA_C_64F);
  }

  static void destroy(Handle handle) { SC_CUSPARSE(cusparseDestroy)(handle); }
  static void destroy(Sparse matrix) { SC_CUSPARSE(cusparseDestroySpMat)(matrix); }
  static void destroy(Dense matrix) { SC_CUSPARSE(cusparseDestroyDnMat)(matrix); }
  static void destroy(cusparseSpGEMMDescr_t state) {
    SC_CUSPARSE(cusparseSpGEMM_destroyDescr)(state);
  }

  static Owned<Cusparse, Handle> create_handle() {
    return create<Cusparse>(SC_CUSPARSE(cusparseCreate));
  }

  static void set_stream(Handle handle, Stream stream) {
    check(SC_CUSPARSE(cusparseSetStream)(handle, reinterpret_cast<cudaStream_t>(stream.handle)));
  }

  static Owned<Cusparse, Sparse> coo(Pattern pattern, int64_t cols, Vectors values) {
    return create<Cusparse>(SC_CUSPARSE(cusparseCreateCoo), pattern.num_rows, cols, values.cols,
                            const_cast<int32_t*>(pattern.rows), const_cast<int32_t*>(pattern.cols),
                            values.data, CUSPARSE_INDEX_32I, CUSPARSE_INDEX_BASE_ZERO,
                            name_of(values.type));
  }

  static Owned<Cusparse, Sparse> csr(Pattern pattern, int64_t cols, Vectors values) {
    return create<Cusparse>(SC_CUSPARSE(cusparseCreateCsr), pattern.num_rows, cols, values.cols,
                            const_cast<int32_t*>(pattern.row_offsets),
                            const_cast<int32_t*>(pattern.cols), values.data, CUSPARSE_INDEX_32I,
                            CUSPARSE_INDEX_32I, CUSPARSE_INDEX_BASE_ZERO, name_of(values.type));
  }

  static Owned<Cusparse, Dense> dense(Matrices matrix) {
    return create<Cusparse>(SC_CUSPARSE(cusparseCreateDnMat), matrix.rows, matrix.cols, matrix.cols,
                            matrix.data, name_of(matrix.type), CUSPARSE_ORDER_ROW);
  }

  static void set_values(Sparse matrix, void* values) {
    check(SC_CUSPARSE(cusparseSpMatSetValues)(matrix, values));
  }

  static void set_values(Dense matrix, void* values) {
    check(SC_CUSPARSE(cusparseDnMatSetValues)(matrix, values));
  }

  static void set_batch(Sparse matrix, bool is_coo, int count, int64_t stride) {
    check(is_coo ? SC_CUSPARSE(cusparseCooSetStridedBatch)(matrix, count, stride)
                 : SC_CUSPARSE(cusparseCsrSetStridedBatch)(matrix, count, 0, stride));
  }

  static void set_batch(Dense matrix, int count, int64_t stride) {
    check(SC_CUSPARSE(cusparseDnMatSetStridedBatch)(matrix, count, stride));
  }

  static void spmm(Handle handle, Stage stage, Sparse a, Dense b, Dense c, Scalar type,
                   Algorithm algorithm, size_t* bytes, void* buffer) {
    constexpr cusparseSpMMAlg_t kNames[] = {CUSPARSE_SPMM_COO_ALG1, CUSPARSE_SPMM_COO_ALG2,
                                            CUSPARSE_SPMM_COO_ALG3, CUSPARSE_SPMM_COO_ALG4,
                                            CUSPARSE_SPMM_CSR_ALG1, CUSPARSE_SPMM_CSR_ALG2,
                                            CUSPARSE_SPMM_CSR_ALG3};
    const Units units(type);
    const auto call = [&](auto function, auto last) {
      check(function(handle, kAsIs, kAsIs, units.one, a, b, units.zero, c, name_of(type),
                     kNames[int(algorithm)], last));
    };
    if (stage == Stage::kBufferSize) return call(SC_CUSPARSE(cusparseSpMM_bufferSize), bytes);
    if (stage == Stage::kCompute) return call(SC_CUSPARSE(cusparseSpMM), buffer);
    // Preprocessing does nothing for the other algorithms.
    if (algorithm == Algorithm::kCsr1 || algorithm == Algorithm::kCsr3) {
      call(SC_CUSPARSE(cusparseSpMM_preprocess), buffer);
    }
  }

  static void sddmm(Handle handle, Stage stage, Dense left, Dense right, Sparse out, Scalar type,
                    size_t* bytes, void* buffer) {
    const Units units(type);
    const auto call = [&](auto function, auto last) {
      check(function(handle, kAsIs, CUSPARSE_OPERATION_TRANSPOSE, units.one, left, right,
                     units.zero, out, name_of(type), CUSPARSE_SDDMM_ALG_DEFAULT, last));
    };
    if (stage == Stage::kBufferSize) return call(SC_CUSPARSE(cusparseSDDMM_bufferSize), bytes);
    if (stage == Stage::kPreprocess) return call(SC_CUSPARSE(cusparseSDDMM_preprocess), buffer);
    call(SC_CUSPARSE(cusparseSDDMM), buffer);
  }
};

}  // namespace sparseconv::vendor
