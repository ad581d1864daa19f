// The runner's inputs and outputs, in the device's memory and in files.
#pragma once

#include <sparseconv/sparseconv.hpp>

namespace runner {

// It only grows, and then loses its contents.
class DeviceBuffer {
 public:
  explicit DeviceBuffer(int device) : device_(device) {}

  void* reserve(size_t bytes);
  void* upload(const void* from, size_t bytes);
  std::string download(size_t bytes) const;

 private:
  int device_;
  size_t size_ = 0;
  std::shared_ptr<void> memory_;
};

class Input {
 public:
  Input(const std::string& path, int device);

  sparseconv_cloud cloud() const;

 private:
  void read(const std::string& path);

  DeviceBuffer coords_, features_;
  std::vector<int64_t> shape_;
  sparseconv_cloud cloud_{};
};

class Results {
 public:
  Results(const sparseconv::Program& program, int device);

  // Copies every output of the last run, and waits for that.
  void take_from(sparseconv::Context& context);
  void write(const std::string& path) const;

 private:
  struct Output {
    sparseconv_output_info info;
    DeviceBuffer coords, features;
    int64_t rows;
  };

  size_t coords_bytes(const Output& output) const;

  int width_;
  std::vector<Output> outputs_;
};

}  // namespace runner
