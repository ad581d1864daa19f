cmake_minimum_required(VERSION 3.16)
project(label_sweep LANGUAGES CXX)

find_package(sparseconv REQUIRED)
add_executable(label_sweep label_sweep.cpp)
target_compile_features(label_sweep PRIVATE cxx_std_17)
target_link_libraries(label_sweep PRIVATE sparseconv::sparseconv)
