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
set(options -ffp-contract=off -fno-trapping-math -fopenmp-simd)
if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
  set(IS_CL TRUE)
  set(options /fp:precise)  # which fuses none, from Visual Studio 2022 on
elseif(MSVC)
  list(TRANSFORM options PREPEND /clang:)
elseif(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  list(APPEND options -Wa,-muse-unaligned-vector-move)  # it does not align Windows's stack for AVX
endif()
list(PREPEND options ${WARNINGS})
target_compile_options(cpu_core PUBLIC ${options})

function(add_instruction_set name source)
  add_library(kernels_${name} OBJECT kernels/${source})
  target_compile_definitions(kernels_${name} PRIVATE SC_INSTRUCTION_SET=${name} ${namespace})
  target_compile_options(kernels_${name} PRIVATE ${options} ${ARGN})
  set(objects ${objects} kernels_${name} PARENT_SCOPE)
endfunction()

# Not the system's processor: on macOS and Windows, one machine builds for either.
include(CheckCXXSourceCompiles)
include(CheckCXXCompilerFlag)
function(check_processor result condition)
  check_cxx_source_compiles("#if ${condition}\nint main() {}\n#else\n#error\n#endif" ${result})
endfunction()
check_processor(TARGET_IS_X86 "defined(__x86_64__) || defined(_M_X64)")
check_processor(TARGET_IS_ARM "defined(__aarch64__) || defined(_M_ARM64)")

add_instruction_set(plain kernels.cpp)
if(TARGET_IS_X86)
  target_compile_definitions(cpu_core PRIVATE SC_X86_KERNELS)
  if(IS_CL)
    add_instruction_set(avx2 kernels.cpp /arch:AVX2)
    add_instruction_set(avx512 kernels.cpp /arch:AVX512)
  else()
    add_instruction_set(avx2 kernels.cpp -mavx2 -mfma)
    add_instruction_set(avx512 kernels.cpp -mavx512f -mfma)
    check_cxx_compiler_flag(-mamx-bf16 COMPILER_HAS_AMX)
  endif()
  if(COMPILER_HAS_AMX AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    add_instruction_set(avx512bf16 bfloat16.cpp -mavx512f -mavx512bf16 -mfma)
    add_instruction_set(amx bfloat16.cpp -mavx512f -mamx-tile -mamx-bf16 -mfma)
    target_compile_definitions(cpu_core PRIVATE SC_BFLOAT16_KERNELS)
  endif()
elseif(TARGET_IS_ARM)
  target_compile_definitions(cpu_core PRIVATE SC_ARM_KERNELS)
  # GCC would move a tile's loads so far ahead of their use that its sums leave the registers.
  set(neon -DSC_NEON $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_instruction_set(neon kernels.cpp ${neon})
  check_cxx_compiler_flag(-march=armv8.2-a+bf16 COMPILER_HAS_BFDOT)
  if(COMPILER_HAS_BFDOT AND CMAKE_SYSTEM_NAME MATCHES "Linux|Darwin")
    add_instruction_set(neonbf16 bfloat16.cpp ${neon} -march=armv8.2-a+bf16)
    target_compile_definitions(cpu_core PRIVATE SC_BFLOAT16_KERNELS)
  endif()
endif()

if(SPARSECONV_PYTHON)
  pybind11_add_module(_cpu NO_EXTRAS ${SHARED_BINDINGS} ../bindings/cpu.cpp ../bindings/torch_team.cpp)
  target_link_libraries(_cpu PRIVATE ${objects} ${CMAKE_DL_LIBS})
endif()

if(SPARSECONV_LIBRARY)
  add_library(cpu_team OBJECT team.cpp)
  target_compile_definitions(cpu_team PRIVATE ${namespace})
  find_package(OpenMP COMPONENTS CXX)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(cpu_team PUBLIC OpenMP::OpenMP_CXX)
  else()
    message(WARNING "This compiler has no OpenMP, so libsparseconv will use one thread of the CPU.")
  endif()
  set(CPU_OBJECTS ${objects} cpu_team PARENT_SCOPE)
endif()
