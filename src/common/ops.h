// What cpu/ and cuda/ both implement. sparseconv/backends/contract.py defines the results.
// No function allocates device memory or waits for the device.
#pragma once

#include <vector>

#include "common/context.h"

namespace sparseconv {

// Each field starts at -1 and only grows.
struct Survey {
  int32_t repeated_row;    // a row whose site stands twice
  int32_t inverted_least;  // the complement of the least batch index, if that is negative
  int32_t largest_batch;
};

struct CellStatus {
  int32_t kept;      // `found`, or the output's capacity if that is less
  int32_t found;     // distinct cells
  int32_t overflow;  // whether a site lies outside the int32 range
};

// `survey` may be null.
size_t hash_table_bytes(int rows);
void build_hash_table(Sites sites, Bytes table, Ptr<Survey> survey, Stream stream);

// `inverse` may be null.
size_t cells_workspace_bytes(int rows);
void cells(Sites sites, const std::vector<int32_t>& stride, Array<int32_t> coords,
           Ptr<int32_t> inverse, Ptr<CellStatus> status, Bytes workspace, Stream stream);

// Every site * scale + offset that is a multiple of `lattice`, and with `divides` its quotient by
// that. With bounds, only the results from zero to below them.
struct Reach {
  Array<const int64_t> offsets;
  int most;  // how many of the offsets can take one site to the lattice
  std::vector<int32_t> lattice, scale;
  bool divides;
  std::vector<int64_t> bounds;
  const int64_t* stored_bounds = nullptr;  // in their place, bounds that only the device knows
};

// The second call reads what the first left in the workspace. A caller that waits for the status
// between them can allocate just the rows that were found.
size_t reach_workspace_bytes(int rows, int most);
void count_reached(Sites sites, const Reach& rule, int capacity, Ptr<CellStatus> status,
                   Bytes workspace, Stream stream);
void write_reached(Sites sites, const Reach& rule, Array<int32_t> coords, Bytes workspace,
                   Stream stream);

// Each three rows of `steps` turn a size n into (n * first + second) / third, held to this range.
constexpr int64_t kLargestShape = int64_t(1) << 31;
void resize_shape(const int64_t* root, Array<const int64_t> steps, int64_t* shape,
                  const Context& context);

// A site for each of the first `coords.rows` samples, at its origin.
void origins(Array<int32_t> coords, Ptr<CellStatus> status, Context& context);

// A query is first multiplied by any `scale`.
// With `mirror`, the queries are the sites and offset K - 1 - k is minus offset k, so each hit
// also gives its mirror image.
void neighbours(Sites sites, Bytes hash_table, Sites queries, Array<const int64_t> offsets,
                const std::vector<int32_t>& scale, bool mirror, Ptr<int32_t> table, Stream stream);

void transpose(Links links, Array<int32_t> transposed, Stream stream);

size_t average_workspace_bytes(Pattern pattern);
void average_weights(Pattern pattern, Floats values, Bytes workspace, Stream stream);

void row_argmax(Pattern pattern, Matrix dense, Ptr<int32_t> winners, Stream stream);
void route(Pattern transposed, Ptr<const int32_t> winners, Matrix grad, Matrix out, Stream stream);

}  // namespace sparseconv
