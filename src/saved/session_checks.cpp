// What a session checks of a cloud, as a sparse tensor's constructor and `dense` do in Python.
#include <set>

#include "saved/session.h"

namespace sparseconv::saved {
namespace {

using files::listed;
using std::to_string;
using Site = std::vector<int32_t>;

[[noreturn]] void refuse(const std::string& problem) { throw std::invalid_argument(problem); }

struct Staged {
  int32_t* coords;
  Bytes hash_table;
  Survey* survey;
  std::byte* features;

  Staged(Arena& arena, int rows, int width, size_t feature_bytes)
      : coords(arena.take<int32_t>(size_t(rows) * width)),
        hash_table(arena.bytes(hash_table_bytes(rows))),
        survey(arena.take<Survey>(1)),
        features(arena.take<std::byte>(feature_bytes)) {}
};

// Calls `visit(site)` for each row. Few programs need this, so the host does it.
template <class Visit>
void for_each_site(const void* coords, size_t rows, size_t width, Stream stream, Visit visit) {
  std::vector<int32_t> all(rows * width);
  copy_bytes(all.data(), coords, all.size() * sizeof(int32_t), stream);
  synchronise(stream);
  Site site(width);
  for (size_t row = 0; row < rows; ++row) {
    std::copy_n(all.begin() + row * width, width, site.begin());
    visit(site);
  }
}

}  // namespace

Sizes Session::shape_of(const Cloud& cloud) const {
  const SavedProgram& saved = *saved_;
  if (cloud.shape.empty() || cloud.shape == saved.shape) return saved.shape;
  const auto [least, most] = std::minmax_element(cloud.shape.begin(), cloud.shape.end());
  if (int(cloud.shape.size()) != saved.axes() || *least < 1 || *most > kLargestShape) {
    refuse("the shape must have " + to_string(saved.axes()) + " sizes from 1 to " +
           to_string(kLargestShape) + ", got " + listed(cloud.shape));
  }
  if (saved.has_fixed_shape)
    refuse("the program is for the shape " + listed(saved.shape) + ", got " + listed(cloud.shape));
  for (const runtime::Step& step : saved.program.stages[0].steps) {
    if (saved.shape.empty() && step.operation == "reach" && step.inputs[1] == runtime::kAbsent)
      refuse("the program was saved for clouds with no shape, got " + listed(cloud.shape));
  }
  return cloud.shape;
}

// Brings the sites to the device, and checks them. It sets the number of samples.
Session::Input Session::stage(const Cloud& cloud, Stream stream) {
  const runtime::Type& type = saved_->type(kFeatures);
  if (cloud.axes != saved_->axes())
    refuse("expected coords of " + to_string(saved_->axes()) + " axes, got " +
           to_string(cloud.axes));
  if (cloud.channels != type.size)
    refuse("expected " + to_string(type.size) + " channels, got " + to_string(cloud.channels));
  if (cloud.rows < 0 || cloud.rows > kMostRows)
    refuse("a cloud may have 0 to " + to_string(kMostRows) + " rows, got " + to_string(cloud.rows));
  if (cloud.rows && !(cloud.coords && cloud.features.data))
    refuse("the cloud has rows, but no coords or no features");
  if (cloud.samples < 0) refuse("a cloud cannot have " + to_string(cloud.samples) + " samples");
  const Sizes shape = shape_of(cloud);

  const int rows = int(cloud.rows), width = cloud.axes + 1;
  const DType dtype = cloud.features.dtype;
  const size_t converted = dtype == type.dtype ? 0 : cloud.rows * type.size * size_of(dtype);
  const size_t most_converted = converted ? size_t(max_voxels_) * type.size * size_of(dtype) : 0;
  if (max_voxels_) staging_.divide<Staged>(stream, max_voxels_, width, most_converted);
  const Staged staged = staging_.divide<Staged>(stream, rows, width, converted);
  const Sites sites{staged.coords, {nullptr, rows}, width};
  Survey survey;
  copy_bytes(staged.coords, cloud.coords, sizeof(int32_t) * rows * width, stream);
  build_hash_table(sites, staged.hash_table, {staged.survey}, stream);
  copy_bytes(&survey, staged.survey, sizeof(survey), stream);
  synchronise(stream);
  check_sites(sites, survey, cloud.samples, stream);
  return {sites, cloud.features, {converted ? staged.features : nullptr, dtype}, shape};
}

void Session::check_sites(Sites sites, Survey survey, int samples, Stream stream) {
  if (survey.inverted_least >= 0)
    refuse("a batch index cannot be negative, got " + to_string(~survey.inverted_least));
  if (survey.repeated_row >= 0) {
    for_each_site(sites.coords + size_t(survey.repeated_row) * sites.width, 1, sites.width, stream,
                  [](const Site& site) { refuse("the site " + listed(site) + " is repeated"); });
  }
  const int64_t needed = int64_t(survey.largest_batch) + 1, fixed = saved_->fixed_samples;
  if (samples && samples < needed)
    refuse("the cloud has " + to_string(samples) + " samples, but coords need " +
           to_string(needed));
  const int64_t found = std::max<int64_t>(samples, needed);
  const int64_t most = fixed ? fixed : saved_->origins.empty() ? INT32_MAX : kMostSamples;
  if (found > most)
    refuse("the program takes at most " + to_string(most) + " samples, got " + to_string(found));
  samples_ = int(fixed ? fixed : found);

  const Sizes& stride = saved_->stride;
  if (*std::max_element(stride.begin(), stride.end()) == 1) return;
  for_each_site(sites.coords, sites.rows.capacity, sites.width, stream, [&](const Site& site) {
    for (size_t axis = 0; axis < stride.size(); ++axis) {
      if (site[axis + 1] % stride[axis])
        refuse("the site " + listed(site) + " is not on the tensor stride " + listed(stride));
    }
  });
}

void Session::check_boxes(const Counts& counts, Stream stream) const {
  for (const Box& box : saved_->boxes) {
    const size_t axes = box.shape.size();
    for_each_site(address(box.grid), counts[box.grid], axes + 1, stream, [&](const Site& site) {
      for (size_t axis = 0; axis < axes; ++axis) {
        const int64_t distance = site[axis + 1] - box.origin[axis];
        if (distance >= 0 && distance / box.stride[axis] < box.shape[axis]) continue;
        refuse("dense: the site " + listed(site) + " is outside the shape " + listed(box.shape) +
               ", from the origin " + listed(box.origin) + " at the stride " + listed(box.stride));
      }
    });
  }
}

void Session::find_filled_samples(Sites sites, Stream stream) {
  const auto omits = [](const Output& output) { return output.omits_empty_samples; };
  if (std::none_of(saved_->outputs.begin(), saved_->outputs.end(), omits)) return;
  std::set<int> filled;
  const int rows = samples_ == 1 ? std::min(sites.rows.capacity, 1) : sites.rows.capacity;
  for_each_site(sites.coords, rows, sites.width, stream,
                [&](const Site& site) { filled.insert(site[0]); });
  filled_.assign(filled.begin(), filled.end());
}

}  // namespace sparseconv::saved
