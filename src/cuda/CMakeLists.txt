# SPARSECONV_CUDA_HEADERS lists the folders with CUTLASS's headers and, if needed, cusparse.h.
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
include_directories(SYSTEM ${SPARSECONV_CUDA_HEADERS})
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")
if(MSVC)
  list(TRANSFORM MSVC_OPTIONS PREPEND -Xcompiler= OUTPUT_VARIABLE host_options)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${host_options}>")
endif()

# Only Turing and Hopper have source of their own. The other targets' machine code is assembled from
# Ampere's PTX where that is compiled anyway, which takes a sixth of the time of compiling it again.
list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
if(80 IN_LIST CMAKE_CUDA_ARCHITECTURES)
  foreach(architecture ${CMAKE_CUDA_ARCHITECTURES})
    if(architecture MATCHES "^([0-9]+)-real$" AND CMAKE_MATCH_1 GREATER 80)
      list(REMOVE_ITEM CMAKE_CUDA_ARCHITECTURES ${architecture})
      set(has_ampere "$<AND:$<COMPILE_LANGUAGE:CUDA>,$<IN_LIST:80,$<TARGET_PROPERTY:CUDA_ARCHITECTURES>>>")
      add_compile_options("$<${has_ampere}:--generate-code=arch=compute_80$<COMMA>code=sm_${CMAKE_MATCH_1}>")
    endif()
  endforeach()
endif()

add_library(kernels OBJECT curves.cu depthwise.cu device.cu executor.cu shared_kernels.cu gemm.cu
  batch_norm.cu coordinates.cu gather_gemm_scatter.cu implicit_gemm.cu implicit_gemm_narrow.cu
  mend_groups.cu packed.cu pairs.cu pooling.cu runtime.cu sddmm.cu spmm.cu tiles.cu weight_gradient.cu
  weight_gradient_fp32.cu)
add_library(cuda_core OBJECT ${SHARED_SOURCES})
target_link_libraries(cuda_core PUBLIC ${CMAKE_DL_LIBS})
set(objects cuda_core kernels)

foreach(mode Float16 Float16Sm75 BFloat16 Tf32 Float32 Float64)
  add_library(gather_gemm_${mode} OBJECT gather_gemm_mode.cu)
  target_compile_definitions(gather_gemm_${mode} PRIVATE SC_MODE=k${mode})
  list(APPEND objects gather_gemm_${mode})
endforeach()

set(PRODUCTS Float16 BFloat16 Tf32 Float32)
foreach(product ${PRODUCTS})
  add_library(sm80_${product} OBJECT implicit_gemm_sm80.cu)
  target_compile_definitions(sm80_${product} PRIVATE SC_PRODUCT=k${product})
  list(APPEND objects sm80_${product})
endforeach()

if("90a-real" IN_LIST CMAKE_CUDA_ARCHITECTURES)
  foreach(product ${PRODUCTS})
    add_library(sm90_${product} OBJECT implicit_gemm_sm90.cu)
    set_target_properties(sm90_${product} PROPERTIES CUDA_ARCHITECTURES 90a-real)
    target_compile_definitions(sm90_${product} PRIVATE SC_PRODUCT=k${product})
    list(APPEND objects sm90_${product})
  endforeach()
  add_library(hopper OBJECT weight_gradient_sm90.cu)
  set_target_properties(hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_compile_definitions(kernels PRIVATE SC_HOPPER)
  list(APPEND objects hopper)
endif()

set(CUDA_OBJECTS ${objects} PARENT_SCOPE)
if(SPARSECONV_PYTHON)
  pybind11_add_module(_cuda NO_EXTRAS ${SHARED_BINDINGS} ../bindings/cuda.cpp ../bindings/cusparse.cpp
    ../vendor/library.cpp)
  target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  set_source_files_properties(../bindings/cuda.cpp PROPERTIES COMPILE_DEFINITIONS
    "SC_ARCHITECTURES=\"${architectures}\";SC_TOOLKIT=\"${NVCC_VERSION}\"")
  target_link_libraries(_cuda PRIVATE ${objects})
endif()
