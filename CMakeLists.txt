# Builds the native modules. setup.py drives this; see docs/contributing.md.
cmake_minimum_required(VERSION 3.24)
project(sparseconv LANGUAGES CXX)

option(SPARSECONV_CPU "Build the CPU module" ON)
option(SPARSECONV_CUDA "Build the CUDA module" OFF)
option(SPARSECONV_ROCM "Build the ROCm module" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
include_directories(src)

# The CPU and CUDA modules each compile these against their own kernels.
set(SHARED_SOURCES
  bindings/runtime.cpp common/convolution.cpp runtime/executor.cpp runtime/lower.cpp
  runtime/lower_dense.cpp runtime/lower_features.cpp runtime/lower_geometry.cpp runtime/memory.cpp
  runtime/plan.cpp)
list(TRANSFORM SHARED_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/src/)

if(SPARSECONV_CPU)
  add_subdirectory(src/cpu)
endif()
if(SPARSECONV_CUDA)
  enable_language(CUDA)
  add_subdirectory(src/cuda)
endif()
if(SPARSECONV_ROCM)
  add_subdirectory(src/rocm)
endif()
