// Runs a saved program on one cloud after another. libsparseconv and `load_program` both end here.
//
// It has one plan, which grows when a cloud does not fit and never shrinks. One thread may use it
// at a time, on any stream. After an exception it has no results, and can run again.
#pragma once

#include <optional>

#include "runtime/executor.h"
#include "saved/saved_program.h"
#include "saved/workspace.h"

namespace sparseconv::saved {

// Its memory may be the host's or the device's.
struct Cloud {
  const int32_t* coords;
  Floats features;  // of any type
  int64_t rows;
  int axes, channels;
  int samples;  // or zero for the largest batch index plus one
  Sizes shape;  // or none for the program's own
};

class Session {
 public:
  // `weights` has the address of each of `SavedProgram::weights`, which outlive the session.
  // With `max_voxels`, its first plan has room for that many.
  Session(std::shared_ptr<const SavedProgram> saved, std::vector<uintptr_t> weights,
          Settings settings, int max_voxels, Allocator allocate);
  ~Session();

  // On a GPU, it returns once the input has been read and the rows of the results are known.
  void run(const Cloud& cloud, Stream stream);

  void forget_results() { counts_.clear(), filled_.clear(); }

  int samples() const { return samples_; }
  int64_t rows(int output) const;

  // Copies a result to memory of the host or the device, in any type. Either may be null.
  void read(int output, int32_t* coords, Floats features, Stream stream);

  size_t bytes() const { return arena_.size() + constants_.size() + staging_.size(); }

 private:
  using Counts = std::vector<int>;  // by value, of which those of grids matter

  struct Input {
    Sites sites;  // on the device
    Floats features;
    Floats converted;  // room for them there, if they are not of the program's type
    Sizes shape;
  };

  Sizes shape_of(const Cloud& cloud) const;
  Input stage(const Cloud& cloud, Stream stream);
  void check_sites(Sites sites, Survey survey, int samples, Stream stream);
  void check_boxes(const Counts& counts, Stream stream) const;
  void find_filled_samples(Sites sites, Stream stream);

  void replan(const Input& input, Stream stream);
  Counts count_sites(const Input& input, Stream stream);
  void bind(runtime::Program program, Counts capacities, Stream stream);
  void write_features(const Input& input, Stream stream);
  Counts execute(const Input& input, Stream stream);
  bool fits(const Counts& counts) const;
  std::byte* address(int value) const;

  const std::shared_ptr<const SavedProgram> saved_;
  const std::vector<uintptr_t> weights_;
  const Settings settings_;
  const int max_voxels_;
  Workspace arena_, constants_, staging_;
  Fence fence_;

  std::shared_ptr<const runtime::Plan> plan_;
  std::optional<runtime::Executor> executor_;
  std::optional<Sizes> written_shape_;  // the input's, as the arena has it
  Counts capacities_;                   // of the last plan of the whole program

  int samples_ = 0;
  Counts counts_;            // of the last run, if it gave results
  std::vector<int> filled_;  // the samples that have a site, if an output omits the others
};

}  // namespace sparseconv::saved
