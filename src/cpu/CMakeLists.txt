add_library(cpu_core OBJECT ${SHARED_SOURCES}
  batch_norm.cpp convolution.cpp coordinates.cpp curves.cpp depthwise.cpp device.cpp executor.cpp
  instruction_sets.cpp pooling.cpp shared_kernels.cpp spgemm.cpp spmm.cpp gemm.cpp)
set(objects cpu_core)

# Both devices define the same functions, and libsparseconv holds both. So the CPU's code, and all
# that links to it, is compiled into a namespace of another name.
set(namespace sparseconv=sparseconv_cpu)
target_compile_definitions(cpu_core PUBLIC ${namespace})

# The kernels fuse multiply-adds by name. Left to itself, a compiler may fuse them in one tile
# shape and not in another, and then a row's bits would depend on how threads share the rows.
# The last two options let loops that compare floats vectorise; they change no result.
set(options -Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off -fno-trapping-math -fopenmp-simd)
target_compile_options(cpu_core PUBLIC ${options})

function(add_instruction_set name source)
  add_library(kernels_${name} OBJECT kernels/${source})
  target_compile_definitions(kernels_${name} PRIVATE SC_INSTRUCTION_SET=${name} ${namespace})
  target_compile_options(kernels_${name} PRIVATE ${options} ${ARGN})
  set(objects ${objects} kernels_${name} PARENT_SCOPE)
endfunction()

add_instruction_set(plain kernels.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_instruction_set(avx2 kernels.cpp -mavx2 -mfma)
  add_instruction_set(avx512 kernels.cpp -mavx512f -mfma)
  target_compile_definitions(cpu_core PRIVATE SC_X86_KERNELS)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mamx-bf16 COMPILER_HAS_AMX)
  if(COMPILER_HAS_AMX AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    add_instruction_set(avx512bf16 bfloat16.cpp -mavx512f -mavx512bf16 -mfma)
    add_instruction_set(amx bfloat16.cpp -mavx512f -mamx-tile -mamx-bf16 -mfma)
    target_compile_definitions(cpu_core PRIVATE SC_BFLOAT16_KERNELS)
  endif()
endif()

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(cpu_core PUBLIC OpenMP::OpenMP_CXX)
else()
  message(WARNING "This compiler has no OpenMP, so the CPU back end will use one thread.")
endif()

set(CPU_OBJECTS ${objects} PARENT_SCOPE)
if(SPARSECONV_PYTHON)
  pybind11_add_module(_cpu NO_EXTRAS ${SHARED_BINDINGS} ../bindings/cpu.cpp)
  target_link_libraries(_cpu PRIVATE ${objects})
endif()
