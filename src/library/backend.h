// What the C API needs of a kind of device. backend.cpp is compiled once for each.
#pragma once

#include <sparseconv/sparseconv.h>

#include <memory>

#include "library/safetensors.h"

// The C API's handles are these interfaces.
struct sparseconv_context {
  virtual ~sparseconv_context() = default;
  virtual size_t bytes() const = 0;
  virtual void run(const sparseconv_cloud& cloud, void* stream) = 0;
  virtual int64_t rows(int output) const = 0;
  virtual void read(int output, int32_t* coords, void* features, sparseconv_dtype dtype,
                    void* stream) = 0;
  virtual void wait(void* stream) = 0;
  virtual int64_t voxelize(const sparseconv_points& points, const sparseconv_voxel_grid& grid,
                           int32_t* coords, float* features, int32_t* inverse, void* stream) = 0;
};

struct sparseconv_program {
  virtual ~sparseconv_program() = default;
  virtual sparseconv_program_info info() const = 0;
  virtual sparseconv_output_info output_info(int output) const = 0;
  virtual sparseconv_context* new_context(const sparseconv_options& options) const = 0;
};

namespace sparseconv_library {

struct Backend {
  sparseconv_program* (*load)(const sparseconv_files::Container& file, int device,
                              const sparseconv_allocator* allocator);
  std::shared_ptr<void> (*allocate)(int device, size_t bytes);
  void (*copy)(int device, void* to, const void* from, size_t bytes);
};

extern const Backend kCpu, kCuda;

}  // namespace sparseconv_library
