# cmake -S examples/cpp -B build -Dtensorsmith_DIR="$(tensorsmith config --cmake-dir)"
# cmake --build build
cmake_minimum_required(VERSION 3.16)
project(examples CXX)

find_package(tensorsmith REQUIRED)
foreach(name classify generate)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE tensorsmith::tensorsmith)
endforeach()
