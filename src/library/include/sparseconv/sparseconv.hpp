// sparseconv.h with owners and exceptions. That header says what each call does.
#pragma once

#include <sparseconv/sparseconv.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace sparseconv {
inline namespace v1 {

class Error : public std::runtime_error {
 public:
  Error(sparseconv_status status, const char* message) : runtime_error(message), status(status) {}

  sparseconv_status status;
};

inline void check(sparseconv_status status) {
  if (status != SPARSECONV_OK) throw Error(status, sparseconv_last_error());
}

// Rows on the host, in fp32.
struct Tensor {
  int64_t rows = 0;
  int axes = 0;
  int64_t columns = 0;
  std::vector<int32_t> coords;  // [rows, 1 + axes]
  std::vector<float> features;  // [rows, columns]

  // It points into this tensor.
  sparseconv_cloud cloud() const {
    return {rows, axes,   int(columns), coords.data(), features.data(), SPARSECONV_FLOAT32,
            0,    nullptr};
  }
};

struct Voxels {
  Tensor tensor;
  std::vector<int32_t> inverse;  // each point's row, or -1
};

// Copies share the weights, and so may threads.
class Program {
 public:
  explicit Program(const std::string& path, int device = SPARSECONV_CPU,
                   const sparseconv_allocator* allocator = nullptr) {
    sparseconv_program* opened = nullptr;
    check(sparseconv_program_open(path.c_str(), device, allocator, &opened));
    handle_.reset(opened, sparseconv_program_destroy);
  }

  sparseconv_program_info info() const {
    sparseconv_program_info found{};
    check(sparseconv_describe(get(), &found));
    return found;
  }

  sparseconv_output_info output_info(int output = 0) const {
    sparseconv_output_info found{};
    check(sparseconv_describe_output(get(), output, &found));
    return found;
  }

  const sparseconv_program* get() const { return handle_.get(); }

 private:
  std::shared_ptr<sparseconv_program> handle_;
};

// One for each thread.
class Context {
 public:
  explicit Context(const Program& program, const sparseconv_options& options = {})
      : program_(program) {
    sparseconv_context* created = nullptr;
    check(sparseconv_context_create(program.get(), &options, &created));
    handle_.reset(created);
  }

  // In the caller's buffers, and on its stream

  void run(const sparseconv_cloud& cloud, void* stream = nullptr) {
    check(sparseconv_run(get(), &cloud, stream));
  }

  int64_t rows(int output = 0) const {
    int64_t found = 0;
    check(sparseconv_output_rows(get(), output, &found));
    return found;
  }

  void read(int output, int64_t capacity, int32_t* coords, void* features, sparseconv_dtype dtype,
            void* stream = nullptr) {
    check(sparseconv_read_output(get(), output, capacity, coords, features, dtype, stream));
  }

  void wait(void* stream = nullptr) { check(sparseconv_wait(get(), stream)); }

  // In vectors, which are filled when these return

  Tensor output(int index = 0, void* stream = nullptr) {
    Tensor out = sized(rows(index), program_.info().axes, program_.output_info(index).columns);
    read(index, out.rows, out.coords.data(), out.features.data(), SPARSECONV_FLOAT32, stream);
    wait(stream);
    return out;
  }

  Voxels voxelize(const sparseconv_points& points, const sparseconv_voxel_grid& grid,
                  void* stream = nullptr) {
    Voxels voxels{sized(points.count, points.axes, points.channels), {}};
    Tensor& out = voxels.tensor;
    voxels.inverse.resize(size_t(out.rows));
    check(sparseconv_voxelize(get(), &points, &grid, out.coords.data(), out.features.data(),
                              voxels.inverse.data(), &out.rows, stream));
    wait(stream);
    out.coords.resize(size_t(out.rows * (1 + out.axes)));
    out.features.resize(size_t(out.rows * out.columns));
    return voxels;
  }

  size_t bytes() const { return sparseconv_context_bytes(get()); }
  sparseconv_context* get() const { return handle_.get(); }

 private:
  struct Destroy {
    void operator()(sparseconv_context* context) const { sparseconv_context_destroy(context); }
  };

  static Tensor sized(int64_t rows, int axes, int64_t columns) {
    if (rows < 0 || axes < 0 || columns < 0)
      throw Error(SPARSECONV_INVALID_ARGUMENT, "a size cannot be negative");
    return {rows, axes, columns, std::vector<int32_t>(size_t(rows) * (size_t(axes) + 1)),
            std::vector<float>(size_t(rows) * size_t(columns))};
  }

  Program program_;
  std::unique_ptr<sparseconv_context, Destroy> handle_;
};

}  // namespace v1
}  // namespace sparseconv
