// Labels each point of a lidar sweep, with a program that export.py saved.
//
//   label_sweep PROGRAM SWEEP.bin METRES [GPU] > labels.txt
//
// A sweep holds x, y, z and intensity as floats, as KITTI's do. METRES is the size of a voxel.
#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <sparseconv/sparseconv.hpp>

constexpr int kFields = 4;

std::vector<float> read_sweep(const std::string& path) {
  std::vector<float> sweep(std::filesystem::file_size(path) / sizeof(float));
  std::ifstream file(path, std::ios::binary);
  file.read(reinterpret_cast<char*>(sweep.data()), sweep.size() * sizeof(float));
  if (!file || sweep.size() % kFields) throw std::runtime_error(path + " is not a sweep");
  return sweep;
}

int main(int count, char** words) try {
  if (count != 4 && count != 5)
    throw std::runtime_error("usage: label_sweep PROGRAM SWEEP.bin METRES [GPU]");
  const sparseconv::Program program(words[1], count == 5 ? std::stoi(words[4]) : SPARSECONV_CPU);
  sparseconv::Context context(program);  // keep it from sweep to sweep
  if (!program.output_info().has_input_rows)
    throw std::runtime_error("the program does not give a row for each voxel");

  // All four fields are features, and the first three are also the position.
  const std::vector<float> sweep = read_sweep(words[2]);
  sparseconv_points points{};
  points.count = sweep.size() / kFields;
  points.positions = points.features = sweep.data();
  points.axes = 3;
  points.channels = points.position_step = kFields;

  const std::vector<double> voxel_size(3, std::stod(words[3]));
  sparseconv_voxel_grid grid{};
  grid.voxel_size = voxel_size.data();
  const sparseconv::Voxels voxels = context.voxelize(points, grid);

  context.run(voxels.tensor.cloud());
  const sparseconv::Tensor logits = context.output();
  for (const int32_t row : voxels.inverse) {
    const float* scores = logits.features.data() + row * logits.columns;
    std::cout << std::max_element(scores, scores + logits.columns) - scores << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
