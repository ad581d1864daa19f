/* libsparseconv runs the programs that sparseconv.save_program writes, with no Python.
 *
 * A program holds the weights on one device, and any number of threads may share it. A context
 * holds the memory in which it runs, and serves one thread at a time.
 *
 * Matrices are contiguous, row after row. On a GPU a buffer may be the host's or the device's, and
 * `stream` is a cudaStream_t, or null for the default stream. The CPU ignores it.
 *
 * In each struct, zero is the default of every field that has one.
 */
#ifndef SPARSECONV_SPARSECONV_H_
#define SPARSECONV_SPARSECONV_H_

#include <stddef.h>
#include <stdint.h>

#if !defined(_WIN32)
#define SPARSECONV_API __attribute__((visibility("default")))
#elif defined(SPARSECONV_BUILDING)
#define SPARSECONV_API __declspec(dllexport)
#else
#define SPARSECONV_API __declspec(dllimport)
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* Errors. After one, a program and a context can still be used. */

typedef int sparseconv_status;
enum {
  SPARSECONV_OK,
  SPARSECONV_INVALID_ARGUMENT,
  SPARSECONV_INVALID_FILE, /* it cannot be read, is damaged, or is of a newer format */
  SPARSECONV_OUT_OF_MEMORY,
  SPARSECONV_DEVICE_ERROR
};

/* The message of this thread's last error. It is valid until its next one. */
SPARSECONV_API const char* sparseconv_last_error(void);

SPARSECONV_API const char* sparseconv_version(void);

/* Devices. A device is SPARSECONV_CPU or the index of a CUDA device. */

enum { SPARSECONV_CPU = -1 };

/* Memory of a device, for callers that have no CUDA toolkit. The copy is over when it returns. */
SPARSECONV_API sparseconv_status sparseconv_allocate(int device, size_t bytes, void** memory);
SPARSECONV_API void sparseconv_release(int device, void* memory);
SPARSECONV_API sparseconv_status sparseconv_copy(int device, void* to, const void* from,
                                                 size_t bytes);

/* Programs */

typedef int sparseconv_dtype;
enum { SPARSECONV_FLOAT32, SPARSECONV_FLOAT16, SPARSECONV_BFLOAT16, SPARSECONV_FLOAT64 };

typedef struct sparseconv_program sparseconv_program;

/* Gives a program and its contexts the device's memory, aligned to 256 bytes, or null if it has
 * none. It is called from the threads that use them, with the device current. */
typedef struct {
  void* (*allocate)(void* user, size_t bytes);
  void (*release)(void* user, void* memory);
  void* user;
} sparseconv_allocator;

/* `path` is UTF-8, and `allocator` may be null. The file is checked whole before the allocator is
 * called, so it need not be trusted. */
SPARSECONV_API sparseconv_status sparseconv_program_open(const char* path, int device,
                                                         const sparseconv_allocator* allocator,
                                                         sparseconv_program** program);

/* The same for a file's contents, which it does not keep. */
SPARSECONV_API sparseconv_status sparseconv_program_read(const void* contents, size_t bytes,
                                                         int device,
                                                         const sparseconv_allocator* allocator,
                                                         sparseconv_program** program);

/* Its contexts keep what they need of it. Null is allowed. */
SPARSECONV_API void sparseconv_program_destroy(sparseconv_program* program);

/* The pointers in these two are valid for as long as the program is. */
typedef struct {
  int axes, channels;
  sparseconv_dtype dtype;
  const int64_t* stride; /* [axes]: coordinates are multiples of it */
  const int64_t* shape;  /* [axes], or null if the example had none */
  int outputs;
} sparseconv_program_info;

typedef struct {
  const char* name; /* its place in what the model returned, or empty if that was all of it */
  sparseconv_dtype dtype;
  int64_t columns;       /* the elements of one row */
  int rank;              /* 1, unless it is a dense result, whose rows are samples */
  const int64_t* shape;  /* [rank]: that of one row */
  const int64_t* stride; /* [axes]: the tensor stride */
  int has_input_rows;    /* whether its rows are those of the input, in their order */
} sparseconv_output_info;

SPARSECONV_API sparseconv_status sparseconv_describe(const sparseconv_program* program,
                                                     sparseconv_program_info* info);
SPARSECONV_API sparseconv_status sparseconv_describe_output(const sparseconv_program* program,
                                                            int output,
                                                            sparseconv_output_info* info);

/* Contexts */

typedef struct sparseconv_context sparseconv_context;

typedef struct {
  int threads;    /* on the CPU; by default, as many as OpenMP would use */
  int allow_tf32; /* on a GPU, lets fp32 products round their operands to TF32 */
  int max_voxels; /* the first run makes room for so many. A larger cloud still works. */
} sparseconv_options;

/* `options` may be null. */
SPARSECONV_API sparseconv_status sparseconv_context_create(const sparseconv_program* program,
                                                           const sparseconv_options* options,
                                                           sparseconv_context** context);

/* It waits for the context's work. Null is allowed. */
SPARSECONV_API void sparseconv_context_destroy(sparseconv_context* context);

/* The device's memory that it holds. That grows with the largest cloud so far. */
SPARSECONV_API size_t sparseconv_context_bytes(const sparseconv_context* context);

typedef struct {
  int64_t rows;
  int axes, channels;
  const int32_t* coords;  /* [rows, 1 + axes], batch index first. No site may stand twice. */
  const void* features;   /* [rows, channels] */
  sparseconv_dtype dtype; /* of the features, which are converted to the program's */
  int samples;            /* by default, the largest batch index plus one */
  const int64_t* shape;   /* [axes] on the host; by default, the program's */
} sparseconv_cloud;

/* When it returns, the cloud's buffers are free again and the rows of each output are known.
 * A GPU may still be working on the features. The results last until the next run. */
SPARSECONV_API sparseconv_status sparseconv_run(sparseconv_context* context,
                                                const sparseconv_cloud* cloud, void* stream);

SPARSECONV_API sparseconv_status sparseconv_output_rows(const sparseconv_context* context,
                                                        int output, int64_t* rows);

/* Queues a copy of an output to `coords` [capacity, 1 + axes] and, converted to `dtype`, to
 * `features` [capacity, columns]. Either may be null. It fails if there are more rows than that. */
SPARSECONV_API sparseconv_status sparseconv_read_output(sparseconv_context* context, int output,
                                                        int64_t capacity, int32_t* coords,
                                                        void* features, sparseconv_dtype dtype,
                                                        void* stream);

/* Waits for `stream`, as cudaStreamSynchronize does. */
SPARSECONV_API sparseconv_status sparseconv_wait(sparseconv_context* context, void* stream);

/* Voxelisation, as in sparseconv.voxelize, on the context's device */

typedef int sparseconv_reduction;
enum { SPARSECONV_MEAN, SPARSECONV_SUM, SPARSECONV_MAX, SPARSECONV_FIRST };

typedef struct {
  int64_t count;
  int axes, channels;
  const float* positions; /* [count, axes]. They must be finite. */
  const float* features;  /* [count, channels] */
  /* The floats from one point to the next, so that both can lie in a sensor's own records.
   * By default, `axes` and `channels`. */
  int position_step, feature_step;
  int sample; /* the batch index that the voxels get */
} sparseconv_points;

/* Its arrays are on the host, and have a number for each axis. */
typedef struct {
  const double* voxel_size;
  /* Both or neither. Voxels then count from `lower`, and points outside are left out. */
  const double *lower, *upper;
  sparseconv_reduction reduction;
  int max_voxels, max_points; /* keep the first voxels, and the first points of each; or all */
  int reverses_axes;          /* gives z, y, x for x, y, z, as detectors for spconv expect */
} sparseconv_voxel_grid;

/* A point's voxel is floor(position / voxel_size), in double precision. Voxels come in the order
 * of their first points. `coords` and `features` need room for a row a point, or for `max_voxels`
 * if that is fewer. `inverse` [count] may be null, and gets each point's row, or -1.
 * `rows` is known when it returns. The buffers are filled in the order of `stream`. */
SPARSECONV_API sparseconv_status sparseconv_voxelize(sparseconv_context* context,
                                                     const sparseconv_points* points,
                                                     const sparseconv_voxel_grid* grid,
                                                     int32_t* coords, float* features,
                                                     int32_t* inverse, int64_t* rows, void* stream);

#ifdef __cplusplus
}
#endif

#endif /* SPARSECONV_SPARSECONV_H_ */
