# scripts/fuzz_loader.sh builds this, and the library with it, under the sanitizers.
cmake_minimum_required(VERSION 3.24)
project(fuzz LANGUAGES CXX)

set(SPARSECONV_PYTHON OFF CACHE BOOL "")
set(SPARSECONV_CUDA OFF CACHE BOOL "")
add_subdirectory(../../.. sparseconv EXCLUDE_FROM_ALL)
find_package(nlohmann_json REQUIRED)
find_package(ZLIB REQUIRED)

add_executable(fuzz fuzz.cpp mutations.cpp)
target_compile_features(fuzz PRIVATE cxx_std_17)
target_link_libraries(fuzz PRIVATE sparseconv::sparseconv nlohmann_json::nlohmann_json ZLIB::ZLIB)
# The library is what is tested, and this is quicker without.
target_compile_options(fuzz PRIVATE -fno-sanitize=all)
