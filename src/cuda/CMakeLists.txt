# SPARSECONV_CUDA_HEADERS lists the folders with CUTLASS's headers and, if needed, cusparse.h.
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(SYSTEM ${SPARSECONV_CUDA_HEADERS})
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")

add_library(kernels OBJECT curves.cu depthwise.cu executor.cu shared_kernels.cu ungrouped.cu
  batch_norm.cu coordinates.cu gather_gemm_scatter.cu implicit_gemm.cu implicit_gemm_sm80.cu
  packed.cu pairs.cu pooling.cu runtime.cu sddmm.cu spmm.cu tiles.cu weight_gradient.cu)
pybind11_add_module(_cuda NO_EXTRAS ${SHARED_SOURCES} ../bindings/cuda.cpp ../bindings/cusparse.cpp)
target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(_cuda PRIVATE kernels ${CMAKE_DL_LIBS})

foreach(mode Float16 Float16Sm75 BFloat16 Tf32 Float32 Float64)
  add_library(gather_gemm_${mode} OBJECT gather_gemm_mode.cu)
  target_compile_definitions(gather_gemm_${mode} PRIVATE SC_MODE=k${mode})
  target_link_libraries(_cuda PRIVATE gather_gemm_${mode})
endforeach()

if("90a-real" IN_LIST CMAKE_CUDA_ARCHITECTURES)
  add_library(hopper OBJECT implicit_gemm_sm90.cu weight_gradient_sm90.cu)
  set_target_properties(hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_compile_definitions(kernels PRIVATE SC_HOPPER)
  target_link_libraries(_cuda PRIVATE hopper)
endif()
