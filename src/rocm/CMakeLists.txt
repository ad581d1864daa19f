# Host code only: it needs rocSPARSE's headers, in SPARSECONV_ROCM_HEADERS, and no HIP compiler.
pybind11_add_module(_rocm NO_EXTRAS ../bindings/rocm.cpp ../vendor/library.cpp)
target_include_directories(_rocm SYSTEM PRIVATE ${SPARSECONV_ROCM_HEADERS})
target_compile_definitions(_rocm PRIVATE __HIP_PLATFORM_AMD__)
target_compile_options(_rocm PRIVATE ${WARNINGS})
target_link_libraries(_rocm PRIVATE ${CMAKE_DL_LIBS})
