# Without setup.py to do it, this finds nvcc and CUTLASS's headers, and decides SPARSECONV_CUDA.
if(DEFINED SPARSECONV_CUDA AND NOT SPARSECONV_CUDA)
  return()
endif()
include(CheckLanguage)
check_language(CUDA)

if(CMAKE_CUDA_COMPILER AND NOT SPARSECONV_CUDA_HEADERS)
  # NVIDIA's wheel is only an archive of the headers. Its version is that in setup.py.
  set(CUTLASS_WHEEL nvidia-cutlass==4.2.0.0)
  set(fetched ${PROJECT_BINARY_DIR}/cutlass)
  find_program(PIP NAMES pip3 pip)
  if(PIP AND NOT EXISTS ${fetched})
    message(STATUS "Fetching CUTLASS's headers from ${CUTLASS_WHEEL}")
    execute_process(COMMAND ${PIP} install --quiet --no-deps --no-compile --retries 1
      --target ${fetched} ${CUTLASS_WHEEL})
  endif()
  find_path(SPARSECONV_CUDA_HEADERS cutlass/cutlass.h HINTS ${fetched}/cutlass_library/source/include)
endif()

if(CMAKE_CUDA_COMPILER AND SPARSECONV_CUDA_HEADERS)
  set(SPARSECONV_CUDA ON CACHE BOOL "Build the CUDA kernels")
elseif(SPARSECONV_CUDA)
  message(FATAL_ERROR "The CUDA kernels need nvcc, and CUTLASS's include folder as "
    "-DSPARSECONV_CUDA_HEADERS=FOLDER. For the CPU alone, pass -DSPARSECONV_CUDA=OFF.")
elseif(CMAKE_CUDA_COMPILER)
  message(WARNING "There is nvcc, but CUTLASS's headers were not found, so libsparseconv will run on "
    "the CPU alone. For CUDA, pass -DSPARSECONV_CUDA=ON -DSPARSECONV_CUDA_HEADERS=FOLDER.")
else()
  message(STATUS "There is no nvcc, so libsparseconv will run on the CPU alone")
endif()
