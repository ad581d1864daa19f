# Builds the Python modules, as setup.py asks, or libsparseconv; see docs/deployment.md.
cmake_minimum_required(VERSION 3.24)
file(STRINGS sparseconv/__init__.py VERSION_LINE REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" VERSION "${VERSION_LINE}")
project(sparseconv VERSION ${VERSION} LANGUAGES CXX)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS sparseconv/__init__.py)

include(CMakeDependentOption)
option(SPARSECONV_PYTHON "Build the Python modules" ON)
cmake_dependent_option(SPARSECONV_LIBRARY "Build libsparseconv and its runner" OFF SPARSECONV_PYTHON ON)
cmake_dependent_option(SPARSECONV_CPU "Build the CPU's kernels" ON "NOT SPARSECONV_LIBRARY" ON)
cmake_dependent_option(SPARSECONV_ROCM "Build the ROCm module" OFF SPARSECONV_PYTHON OFF)
if(NOT SPARSECONV_PYTHON)
  include(cmake/find_cuda.cmake)
endif()
option(SPARSECONV_CUDA "Build the CUDA kernels" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

if(WIN32)
  add_compile_definitions(NOMINMAX WIN32_LEAN_AND_MEAN)
endif()
if(MSVC)
  # Standard C++, which MSVC reads only when asked, and room for many templates in one file.
  set(MSVC_OPTIONS /permissive- /Zc:__cplusplus /utf-8 /bigobj)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
    list(APPEND MSVC_OPTIONS /Zc:preprocessor /Zc:lambda)
  endif()
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${MSVC_OPTIONS}>")
else()
  set(WARNINGS -Wall -Wextra -Wno-missing-field-initializers)
  if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
    list(APPEND WARNINGS -Wno-unused-private-field)  # some serve one device only
  endif()
endif()

if(SPARSECONV_PYTHON)
  if(CMAKE_CROSSCOMPILING)  # the other machine's interpreter does not run here
    set(PYBIND11_USE_CROSSCOMPILING ON)
    find_package(Python REQUIRED COMPONENTS Development.Module)
  else()
    find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  endif()
  find_package(pybind11 CONFIG REQUIRED)
endif()
include_directories(src)

# The CPU and CUDA each compile these against their own kernels. Each then names its object
# libraries in CPU_OBJECTS or CUDA_OBJECTS, which its Python module and libsparseconv both link.
set(SHARED_SOURCES
  common/convolution.cpp runtime/descents.cpp runtime/executor.cpp runtime/fuse_reads.cpp
  runtime/lower.cpp runtime/lower_dense.cpp runtime/lower_features.cpp runtime/lower_geometry.cpp
  runtime/memory.cpp runtime/plan.cpp saved/read_features.cpp saved/read_geometry.cpp
  saved/saved_program.cpp saved/session.cpp saved/session_checks.cpp)
set(SHARED_BINDINGS bindings/runtime.cpp bindings/saved.cpp)
list(TRANSFORM SHARED_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/src/)
list(TRANSFORM SHARED_BINDINGS PREPEND ${PROJECT_SOURCE_DIR}/src/)

if(SPARSECONV_CPU)
  add_subdirectory(src/cpu)
endif()
if(SPARSECONV_CUDA)
  find_program(CMAKE_CUDA_COMPILER nvcc REQUIRED)
  include(cmake/cuda_targets.cmake)
  enable_language(CUDA)
  add_subdirectory(src/cuda)
endif()
if(SPARSECONV_ROCM)
  add_subdirectory(src/rocm)
endif()
if(SPARSECONV_LIBRARY)
  include(GNUInstallDirs)
  add_subdirectory(src/library)
  add_subdirectory(src/runner)
endif()
