// Programs and contexts on one kind of device. SC_BACKEND is its name in backend.h.
#include "library/backend.h"

#include <zlib.h>

#include "library/voxelize.h"
#include "saved/session.h"

namespace sparseconv::library {
namespace {

using namespace saved;

// In the order of sparseconv_dtype.
constexpr DType kDTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat64};

DType native_dtype(sparseconv_dtype dtype) {
  if (dtype < 0 || dtype >= int(std::size(kDTypes)))
    throw std::invalid_argument("there is no dtype " + std::to_string(dtype));
  return kDTypes[dtype];
}

sparseconv_dtype public_dtype(DType dtype) {
  return int(std::find(std::begin(kDTypes), std::end(kDTypes), dtype) - kDTypes);
}

uint32_t checksum(uint32_t before, std::string_view bytes) {
  const auto* data = reinterpret_cast<const Bytef*>(bytes.data());
  return bytes.empty() ? before : uint32_t(crc32_z(before, data, bytes.size()));
}

SavedProgram checked(const files::Container& file) {
  const std::string& text = program_text(file.metadata);
  uint32_t found = checksum(0, text);
  files::TensorTypes types;
  for (const auto& [name, tensor] : file.tensors)
    found = checksum(found, tensor.bytes), types[name] = tensor;
  check_checksum(file.metadata, found);
  return read_program(files::parse_json(text), types);
}

// With another device current, clean-up would open a CUDA context on that one.
template <class Work>
void clean_up_on(int device, const Work& work) noexcept {
  std::optional<DeviceScope> scope;
  try {
    scope.emplace(device);
  } catch (const std::exception&) {  // the driver has shut down, or has failed
  }
  work();
}

Block allocate_with(const sparseconv_allocator& own, size_t bytes) {
  void* memory = own.allocate(own.user, bytes);
  if (!memory) throw OutOfMemory(bytes);
  Block block(static_cast<std::byte*>(memory),
              [own](std::byte* data) { own.release(own.user, data); });
  if (reinterpret_cast<uintptr_t>(memory) % kAlignment)
    throw std::invalid_argument("the allocator's memory must be aligned to 256 bytes");
  return block;
}

Allocator allocator_of(const sparseconv_allocator* given, int device) {
  if (given && !(given->allocate && given->release))
    throw std::invalid_argument("an allocator needs both of its functions");
  return [own = given ? *given : sparseconv_allocator{}, device](size_t bytes) {
    Block block = own.allocate ? allocate_with(own, bytes) : allocate_block(bytes);
    return Block(block.get(), [block, device](std::byte*) mutable {
      clean_up_on(device, [&] { block.reset(); });
    });
  };
}

struct Loaded {
  SavedProgram saved;
  int device;
  Allocator allocate;
  std::vector<Block> weights;

  std::vector<uintptr_t> addresses() const {
    std::vector<uintptr_t> all;
    for (const Block& block : weights) all.push_back(reinterpret_cast<uintptr_t>(block.get()));
    return all;
  }
};

class ProgramContext : public sparseconv_context {
 public:
  ProgramContext(const std::shared_ptr<const Loaded>& loaded, const sparseconv_options& options,
                 Settings settings)
      : loaded_(loaded),
        threads_(options.threads),
        session_(new Session({loaded, &loaded->saved}, loaded->addresses(), settings,
                             options.max_voxels, loaded->allocate)),
        voxelizer_(new Voxelizer(loaded->allocate)) {}

  ~ProgramContext() override {
    clean_up_on(loaded_->device, [&] { session_.reset(), voxelizer_.reset(); });
  }

  size_t bytes() const override { return session_->bytes() + voxelizer_->bytes(); }

  void run(const sparseconv_cloud& cloud, void* stream) override {
    const DeviceScope scope(loaded_->device);
    session_->forget_results();
    const Floats features{const_cast<void*>(cloud.features), native_dtype(cloud.dtype)};
    const bool has_shape = cloud.shape && cloud.axes == loaded_->saved.axes();
    session_->run({cloud.coords, features, cloud.rows, cloud.axes, cloud.channels, cloud.samples,
                   has_shape ? Sizes(cloud.shape, cloud.shape + cloud.axes) : Sizes()},
                  scope.stream(stream, threads_));
  }

  int64_t rows(int output) const override { return session_->rows(output); }

  void read(int output, int32_t* coords, void* features, sparseconv_dtype dtype,
            void* stream) override {
    const DeviceScope scope(loaded_->device);
    session_->read(output, coords, {features, native_dtype(dtype)}, scope.stream(stream, threads_));
  }

  void wait(void* stream) override {
    const DeviceScope scope(loaded_->device);
    synchronise(scope.stream(stream, threads_));
  }

  int64_t voxelize(const sparseconv_points& points, const sparseconv_voxel_grid& grid,
                   int32_t* coords, float* features, int32_t* inverse, void* stream) override {
    const DeviceScope scope(loaded_->device);
    return voxelizer_->run(points, grid, coords, features, inverse, scope.stream(stream, threads_));
  }

 private:
  std::shared_ptr<const Loaded> loaded_;
  int threads_;
  std::unique_ptr<Session> session_;
  std::unique_ptr<Voxelizer> voxelizer_;
};

class LoadedProgram : public sparseconv_program {
 public:
  explicit LoadedProgram(Loaded loaded) : loaded_(std::make_shared<Loaded>(std::move(loaded))) {}

  sparseconv_program_info info() const override {
    const SavedProgram& saved = loaded_->saved;
    const runtime::Type& type = saved.type(kFeatures);
    return {saved.axes(),
            int(type.size),
            public_dtype(type.dtype),
            saved.stride.data(),
            saved.shape.empty() ? nullptr : saved.shape.data(),
            int(saved.outputs.size())};
  }

  sparseconv_output_info output_info(int index) const override {
    const Output& output = loaded_->saved.output(index);
    const runtime::Type& type = loaded_->saved.type(output.value);
    return {output.name.c_str(),      public_dtype(type.dtype), type.size,
            int(output.shape.size()), output.shape.data(),      output.stride.data(),
            type.grid == kSites};
  }

  sparseconv_context* new_context(const sparseconv_options& options) const override {
    constexpr int kMostThreads = 1024;
    if (options.threads < 0 || options.threads > kMostThreads)
      throw std::invalid_argument("threads must be from 0 to " + std::to_string(kMostThreads));
    const DeviceScope scope(loaded_->device);
    return new ProgramContext(loaded_, options, scope.settings(options.allow_tf32));
  }

 private:
  std::shared_ptr<const Loaded> loaded_;
};

sparseconv_program* load(const files::Container& file, int device,
                         const sparseconv_allocator* allocator) {
  Loaded loaded{checked(file), device, allocator_of(allocator, device), {}};
  const DeviceScope scope(device);
  const Stream stream = scope.stream(nullptr, 1);
  for (const std::string& name : loaded.saved.weights) {
    const std::string_view bytes = file.tensors.at(name).bytes;
    const Block& block = loaded.weights.emplace_back(loaded.allocate(bytes.size()));
    copy_bytes(block.get(), bytes.data(), bytes.size(), stream);
  }
  synchronise(stream);
  return new LoadedProgram(std::move(loaded));
}

std::shared_ptr<void> allocate(int device, size_t bytes) {
  const DeviceScope scope(device);
  return allocator_of(nullptr, device)(std::max<size_t>(bytes, 1));
}

void copy(int device, void* to, const void* from, size_t bytes) {
  const DeviceScope scope(device);
  copy_bytes(to, from, bytes, scope.stream(nullptr, 1));
  synchronise(scope.stream(nullptr, 1));
}

}  // namespace
}  // namespace sparseconv::library

const sparseconv_library::Backend sparseconv_library::SC_BACKEND = {
    sparseconv::library::load, sparseconv::library::allocate, sparseconv::library::copy};
