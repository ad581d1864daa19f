// The C API: it chooses a back end, and turns exceptions into statuses.
#include <cstdio>
#include <mutex>
#include <new>

#include "library/backend.h"

namespace sparseconv_library {
namespace {

using sparseconv_files::InvalidFile;

// An array, so that reporting a lack of memory needs none.
thread_local char last_error[1024];

sparseconv_status report(sparseconv_status status, const std::exception& error) {
  std::snprintf(last_error, sizeof(last_error), "%s", error.what());
  return status;
}

template <class Work>
sparseconv_status attempt(const Work& work) noexcept {
  try {
    work();
    return SPARSECONV_OK;
  } catch (const InvalidFile& error) {
    return report(SPARSECONV_INVALID_FILE, error);
  } catch (const std::bad_alloc& error) {
    return report(SPARSECONV_OUT_OF_MEMORY, error);
  } catch (const std::logic_error& error) {
    return report(SPARSECONV_INVALID_ARGUMENT, error);
  } catch (const std::exception& error) {
    return report(SPARSECONV_DEVICE_ERROR, error);
  }
}

template <class T>
T& given(T* pointer, const char* name) {
  if (!pointer) throw std::invalid_argument(std::string(name) + " is null");
  return *pointer;
}

const Backend& backend_for(int device) {
  if (device == SPARSECONV_CPU) return kCpu;
  if (device < 0) throw std::invalid_argument("there is no device " + std::to_string(device));
#ifdef SC_HAS_CUDA
  return kCuda;
#else
  throw std::runtime_error("this libsparseconv was built without CUDA");
#endif
}

// `contents()` gives the bytes of the file that messages call `name`.
template <class Contents>
sparseconv_program* load(const std::string& name, int device, const sparseconv_allocator* allocator,
                         const Contents& contents) {
  const Backend& backend = backend_for(device);
  try {
    return backend.load(sparseconv_files::parse_container(contents()), device, allocator);
  } catch (const InvalidFile& error) {
    throw InvalidFile("cannot load " + name + ": " + error.what());
  }
}

// The owners of what sparseconv_allocate has given out. A caller's statics may outlive ours.
struct Lent {
  std::mutex mutex;
  std::map<std::pair<int, void*>, std::shared_ptr<void>> blocks;

  static Lent& all() {
    static Lent* lent = new Lent;
    return *lent;
  }
};

}  // namespace
}  // namespace sparseconv_library

using namespace sparseconv_library;

const char* sparseconv_last_error(void) { return last_error; }

const char* sparseconv_version(void) { return SC_VERSION; }

sparseconv_status sparseconv_allocate(int device, size_t bytes, void** memory) {
  return attempt([&] {
    given(memory, "memory") = nullptr;
    const std::shared_ptr<void> block = backend_for(device).allocate(device, bytes);
    const std::lock_guard lock(Lent::all().mutex);
    Lent::all().blocks[{device, block.get()}] = block;
    *memory = block.get();
  });
}

void sparseconv_release(int device, void* memory) {
  const std::lock_guard lock(Lent::all().mutex);
  Lent::all().blocks.erase({device, memory});
}

sparseconv_status sparseconv_copy(int device, void* to, const void* from, size_t bytes) {
  return attempt([&] {
    if (bytes && !(to && from)) throw std::invalid_argument("a side of the copy is null");
    backend_for(device).copy(device, to, from, bytes);
  });
}

sparseconv_status sparseconv_program_open(const char* path, int device,
                                          const sparseconv_allocator* allocator,
                                          sparseconv_program** program) {
  return attempt([&] {
    given(program, "program") = nullptr;
    *program = load(&given(path, "path"), device, allocator, [&] {
      return sparseconv_files::read_container(std::filesystem::u8path(path));
    });
  });
}

sparseconv_status sparseconv_program_read(const void* contents, size_t bytes, int device,
                                          const sparseconv_allocator* allocator,
                                          sparseconv_program** program) {
  return attempt([&] {
    given(program, "program") = nullptr;
    const std::string_view all(&given(static_cast<const char*>(contents), "contents"), bytes);
    *program = load("the program", device, allocator, [&] { return all; });
  });
}

void sparseconv_program_destroy(sparseconv_program* program) { delete program; }

sparseconv_status sparseconv_describe(const sparseconv_program* program,
                                      sparseconv_program_info* info) {
  return attempt([&] { given(info, "info") = given(program, "program").info(); });
}

sparseconv_status sparseconv_describe_output(const sparseconv_program* program, int output,
                                             sparseconv_output_info* info) {
  return attempt([&] { given(info, "info") = given(program, "program").output_info(output); });
}

sparseconv_status sparseconv_context_create(const sparseconv_program* program,
                                            const sparseconv_options* options,
                                            sparseconv_context** context) {
  return attempt([&] {
    given(context, "context") = nullptr;
    *context = given(program, "program").new_context(options ? *options : sparseconv_options{});
  });
}

void sparseconv_context_destroy(sparseconv_context* context) { delete context; }

size_t sparseconv_context_bytes(const sparseconv_context* context) {
  return context ? context->bytes() : 0;
}

sparseconv_status sparseconv_run(sparseconv_context* context, const sparseconv_cloud* cloud,
                                 void* stream) {
  return attempt([&] { given(context, "context").run(given(cloud, "cloud"), stream); });
}

sparseconv_status sparseconv_output_rows(const sparseconv_context* context, int output,
                                         int64_t* rows) {
  return attempt([&] { given(rows, "rows") = given(context, "context").rows(output); });
}

sparseconv_status sparseconv_read_output(sparseconv_context* context, int output, int64_t capacity,
                                         int32_t* coords, void* features, sparseconv_dtype dtype,
                                         void* stream) {
  return attempt([&] {
    if (const int64_t rows = given(context, "context").rows(output); rows > capacity) {
      throw std::invalid_argument("the output has " + std::to_string(rows) +
                                  " rows, but the buffers have room for " +
                                  std::to_string(capacity));
    }
    context->read(output, coords, features, dtype, stream);
  });
}

sparseconv_status sparseconv_wait(sparseconv_context* context, void* stream) {
  return attempt([&] { given(context, "context").wait(stream); });
}

sparseconv_status sparseconv_voxelize(sparseconv_context* context, const sparseconv_points* points,
                                      const sparseconv_voxel_grid* grid, int32_t* coords,
                                      float* features, int32_t* inverse, int64_t* rows,
                                      void* stream) {
  return attempt([&] {
    given(rows, "rows") = 0;
    *rows = given(context, "context")
                .voxelize(given(points, "points"), given(grid, "grid"), coords, features, inverse,
                          stream);
  });
}
