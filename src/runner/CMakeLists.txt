add_executable(sparseconv-run arguments.cpp clouds.cpp main.cpp)
target_link_libraries(sparseconv-run PRIVATE sparseconv safetensors)
if(MINGW)
  target_link_options(sparseconv-run PRIVATE -municode)  # it starts at wmain
endif()

# It finds the library wherever their prefix is moved to.
file(RELATIVE_PATH libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(sparseconv-run PROPERTIES
  INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>/${libraries})
install(TARGETS sparseconv-run)
