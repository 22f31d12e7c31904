# find_package(tensorsmith) gives the target tensorsmith::tensorsmith: the C and C++ headers.
# `tensorsmith config --cmake-dir` prints the value for tensorsmith_DIR.

include(CMakeFindDependencyMacro)
find_dependency(Threads)

if(NOT TARGET tensorsmith::tensorsmith)
  get_filename_component(_tensorsmith_include "${CMAKE_CURRENT_LIST_DIR}/../include" ABSOLUTE)
  add_library(tensorsmith::tensorsmith INTERFACE IMPORTED)
  target_include_directories(tensorsmith::tensorsmith INTERFACE "${_tensorsmith_include}")
  target_link_libraries(tensorsmith::tensorsmith INTERFACE Threads::Threads ${CMAKE_DL_LIBS})
  if(CMAKE_CXX_COMPILER_LOADED)
    target_compile_features(tensorsmith::tensorsmith INTERFACE cxx_std_17)
  endif()
  unset(_tensorsmith_include)
endif()
