# A user's project, built by check.cmake against an installed copy.
cmake_minimum_required(VERSION 3.24)
project(user LANGUAGES C CXX)

set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON)  # so that the headers' own warnings show
add_compile_options(-Wall -Wextra -Wpedantic -Werror)

find_package(warpdecode 0.1 REQUIRED)
add_executable(from_c from_c.c)
add_executable(from_cpp from_cpp.cpp)
target_link_libraries(from_c PRIVATE warpdecode::warpdecode)
target_link_libraries(from_cpp PRIVATE warpdecode::warpdecode)
