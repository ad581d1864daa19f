# libsparseconv and its CMake package.
include(CMakePackageConfigHelpers)

find_package(ZLIB REQUIRED)
find_package(nlohmann_json 3.10 QUIET)
if(NOT nlohmann_json_FOUND)
  message(FATAL_ERROR "libsparseconv needs nlohmann/json 3.10 or later. Install nlohmann-json3-dev "
    "(Debian, Ubuntu), nlohmann_json (conda-forge) or nlohmann-json (Homebrew, vcpkg).")
endif()

add_library(safetensors OBJECT safetensors.cpp)
target_link_libraries(safetensors PRIVATE nlohmann_json::nlohmann_json)

add_library(sparseconv SHARED api.cpp)
add_library(sparseconv::sparseconv ALIAS sparseconv)
target_include_directories(sparseconv PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_definitions(sparseconv PRIVATE SC_VERSION="${PROJECT_VERSION}")
target_link_libraries(sparseconv PRIVATE safetensors)
set_target_properties(sparseconv PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION 1 DEFINE_SYMBOL SPARSECONV_BUILDING)

# Further arguments are the device's object libraries.
function(add_backend name constant voxelize)
  add_library(${name}_backend OBJECT backend.cpp voxelize.cpp ${voxelize})
  target_include_directories(${name}_backend PRIVATE include)
  target_compile_definitions(${name}_backend PRIVATE SC_BACKEND=${constant})
  target_link_libraries(${name}_backend PRIVATE ${name}_core ZLIB::ZLIB)
  target_link_libraries(sparseconv PRIVATE ${name}_backend ${ARGN})
endfunction()

add_backend(cpu kCpu voxelize_cpu.cpp ${CPU_OBJECTS})
if(SPARSECONV_CUDA)
  add_backend(cuda kCuda voxelize_cuda.cu ${CUDA_OBJECTS})
  set_target_properties(cuda_backend PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
  target_compile_definitions(sparseconv PRIVATE SC_HAS_CUDA)
endif()

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/sparseconv)
write_basic_package_version_file(sparseconvConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS sparseconv EXPORT sparseconv)
install(DIRECTORY include/ TYPE INCLUDE)
install(FILES ../../LICENSE ../../NOTICE TYPE DOC)
install(DIRECTORY ../../licenses TYPE DOC)
install(EXPORT sparseconv NAMESPACE sparseconv:: FILE sparseconvConfig.cmake DESTINATION ${package})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/sparseconvConfigVersion.cmake DESTINATION ${package})
