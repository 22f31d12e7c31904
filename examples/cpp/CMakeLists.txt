# cmake -S examples/cpp -B build -Dtensorsmith_DIR="$(tensorsmith config --cmake-dir)"
# cmake --build build
cmake_minimum_required(VERSION 3.16)
project(classify CXX)

find_package(tensorsmith REQUIRED)
add_executable(classify classify.cpp)
target_link_libraries(classify PRIVATE tensorsmith::tensorsmith)
