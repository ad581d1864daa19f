// Planning and running.
#include "saved/session.h"

#include <cmath>

#include "common/elementwise.h"

namespace sparseconv::saved {
namespace {

using runtime::Kind;
using runtime::Step;

constexpr int kTileRows = 128, kLeastRows = 4096;
// Over the sites of the cloud that a plan is made for. One for `max_voxels` has to last.
constexpr double kHeadroom = 1.08, kLastingHeadroom = 1.25;

int capacity_for(double rows) {
  return int(std::min(std::ceil(std::max(rows, 1.0) / kTileRows) * kTileRows, double(kMostRows)));
}

const std::vector<Step>& steps_of(const runtime::Program& program) {
  return program.stages[0].steps;
}

// The part of a program that makes its grids.
runtime::Program grids_of(const runtime::Program& program) {
  runtime::Program part{program.types, {{program.stages[0].inputs, {}, {}}}, {}, {}};
  for (const Step& step : steps_of(program)) {
    if (program.types[step.outputs[0]].kind == Kind::kGrid) part.stages[0].steps.push_back(step);
  }
  return part;
}

}  // namespace

Session::Session(std::shared_ptr<const SavedProgram> saved, std::vector<uintptr_t> weights,
                 Settings settings, int max_voxels, Allocator allocate)
    : saved_(std::move(saved)),
      weights_(std::move(weights)),
      settings_(settings),
      max_voxels_(max_voxels),
      arena_(allocate),
      constants_(allocate),
      staging_(allocate),
      capacities_(saved_->program.types.size()) {
  if (max_voxels < 0 || max_voxels > kMostRows)
    throw std::invalid_argument("max_voxels must be from 0 to " + std::to_string(kMostRows));
  for (const runtime::Type& type : saved_->program.types) {
    if (!kOnHost && settings.target < 80 && type.dtype == DType::kBFloat16)
      throw std::invalid_argument("a program in bfloat16 needs an Ampere or later GPU");
  }
}

Session::~Session() { fence_.wait(); }

void Session::run(const Cloud& cloud, Stream stream) {
  forget_results();
  const Fence::Scope turn(fence_, stream);
  const Input input = stage(cloud, stream);
  if (samples_ == 0) return counts_.assign(capacities_.size(), 0);
  find_filled_samples(input.sites, stream);

  const std::vector<int>& origins = saved_->origins;
  const bool has_room = executor_ && cloud.rows <= capacities_[kSites] &&
                        (origins.empty() || capacities_[origins[0]] == samples_);
  if (!has_room) replan(input, stream);
  write_features(input, stream);
  Counts counts = execute(input, stream);
  if (!fits(counts)) {
    replan(input, stream);
    write_features(input, stream);
    counts = execute(input, stream);
  }
  check_boxes(counts, stream);
  counts_ = std::move(counts);
}

// Kernels are launched for whole capacities, so those should be close to the counts.
void Session::replan(const Input& input, Stream stream) {
  try {
    const Counts counts = count_sites(input, stream);
    const int rows = counts[kSites];
    const bool lasts = max_voxels_ && rows <= max_voxels_;
    const double growth =
        lasts && rows ? kLastingHeadroom * max_voxels_ / std::max(rows, 1) : kHeadroom;
    const int least = lasts ? std::min(max_voxels_, kLeastRows) : kLeastRows;
    const auto room = [&](int grid) {
      return capacity_for(std::max<double>(growth * counts[grid], least));
    };

    Counts capacities = capacities_;
    if (rows > capacities[kSites] || !capacities[kSites])
      capacities[kSites] = lasts ? max_voxels_ : room(kSites);
    // A later cloud may be tiny, and so say little about the shares of its levels.
    const bool is_first = !capacities_[kSites];
    for (const Step& step : steps_of(plan_->program)) {
      int& capacity = capacities[step.outputs[0]];
      const int count = counts[step.outputs[0]];
      capacity =
          std::max(capacity, is_first ? room(step.outputs[0]) : capacity_for(kHeadroom * count));
      if (step.operation == "cells") capacity = std::min(capacity, capacities[step.inputs[0]]);
      if (step.operation == "origins") capacity = samples_;
    }
    bind(saved_->program, capacities, stream);
    capacities_ = std::move(capacities);
  } catch (...) {
    executor_.reset();
    throw;
  }
}

// Makes the grids alone, with more room until they fit. A cell needs no more than its source.
Session::Counts Session::count_sites(const Input& input, Stream stream) {
  const runtime::Program grids = grids_of(saved_->program);
  Counts counts(capacities_.size());
  do {
    Counts capacities(counts.size());
    capacities[kSites] = capacity_for(input.sites.rows.capacity);
    for (const Step& step : steps_of(grids)) {
      const int grid = step.outputs[0];
      capacities[grid] = step.operation == "origins"
                             ? samples_
                             : std::max(capacities[step.inputs[0]], counts[grid]);
    }
    bind(grids, capacities, stream);
    counts = execute(input, stream);
  } while (!fits(counts));
  return counts;
}

void Session::bind(runtime::Program program, Counts capacities, Stream stream) {
  synchronise(stream);
  executor_.reset(), written_shape_.reset();
  for (Step& step : program.stages[0].steps) {
    if (step.operation == "origins") step.attributes["samples"] = double(samples_);
  }
  const bool has_weights = !program.external.empty();
  plan_ =
      std::make_shared<runtime::Plan>(std::move(program), std::move(capacities), settings_, stream);
  executor_.emplace(plan_, arena_.reserve(plan_->arena_bytes, stream),
                    constants_.reserve(plan_->constant_bytes, stream));
  if (has_weights) executor_->bind(weights_);
  executor_->prepare(stream);
}

void Session::write_features(const Input& input, Stream stream) {
  const runtime::Type& type = saved_->type(kFeatures);
  const int64_t rows = input.sites.rows.capacity;
  const size_t bytes = rows * type.size * size_of(input.features.dtype);
  if (!input.converted.data)
    return copy_bytes(address(kFeatures), input.features.data, bytes, stream);
  copy_bytes(input.converted.data, input.features.data, bytes, stream);
  executor_->write_features(kFeatures, {input.converted, rows, int(type.size)}, stream);
}

// Gives the sites that each grid was found to have, which may be more than its capacity.
Session::Counts Session::execute(const Input& input, Stream stream) {
  if (written_shape_ != input.shape) {
    for (const auto& [value, fixed] : saved_->shapes) {
      const Sizes& sizes = fixed.empty() ? input.shape : fixed;
      copy_bytes(address(value), sizes.data(), sizeof(int64_t) * sizes.size(), stream);
    }
    written_shape_ = input.shape;
  }
  executor_->write_sites(kSites, input.sites, stream);
  executor_->run(0, stream);

  Counts counts(capacities_.size());
  auto grid = plan_->grids.begin();
  for (const CellStatus& status : executor_->statuses(stream)) {
    if (status.overflow)
      throw std::invalid_argument("a layer would make a site whose coordinates do not fit int32");
    counts[*grid++] = status.found;
  }
  return counts;
}

bool Session::fits(const Counts& counts) const {
  return std::all_of(plan_->grids.begin(), plan_->grids.end(),
                     [&](int grid) { return counts[grid] <= plan_->capacities[grid]; });
}

std::byte* Session::address(int value) const {
  return arena_.data() + plan_->buffers[value].offset;
}

int64_t Session::rows(int index) const {
  const Output& output = saved_->output(index);
  if (counts_.empty())
    throw std::invalid_argument("there are no results: the last run failed, or there was none");
  return output.omits_empty_samples ? int64_t(filled_.size())
                                    : counts_[saved_->type(output.value).grid];
}

void Session::read(int index, int32_t* coords, Floats features, Stream stream) {
  const int64_t count = rows(index);
  if (!count) return;
  const Fence::Scope turn(fence_, stream);
  const Output& output = saved_->outputs[index];
  const runtime::Type& type = saved_->type(output.value);
  const auto copy_rows = [&](void* to, const void* from, size_t row_bytes) {
    if (count == counts_[type.grid]) return copy_bytes(to, from, count * row_bytes, stream);
    for (int64_t row = 0; row < count; ++row) {
      copy_bytes(static_cast<std::byte*>(to) + row * row_bytes,
                 static_cast<const std::byte*>(from) + filled_[row] * row_bytes, row_bytes, stream);
    }
  };
  if (coords) copy_rows(coords, address(type.grid), sizeof(int32_t) * (saved_->axes() + 1));
  if (!features.data) return;

  Matrix held{{address(output.value), type.dtype}, counts_[type.grid], int(type.size)};
  const size_t row_bytes = type.size * size_of(features.dtype), bytes = held.rows * row_bytes;
  if (features.dtype != type.dtype) {
    const Floats room{staging_.reserve(bytes, stream, bytes / 4).data, features.dtype};
    const Matrix converted{room, held.rows, held.cols};
    copy_columns(held, 0, converted, 0, held.cols, Context(stream, settings_, nullptr));
    held = converted;
  }
  copy_rows(features.data, held.data, row_bytes);
}

}  // namespace sparseconv::saved
