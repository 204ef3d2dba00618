# Languages, warnings and output folders shared by every target.
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-Wno-unknown-pragmas>")

# Not for nvcc: ccache sees the headers of only one architecture, and would miss a change to those of another.
find_program(WD_CCACHE ccache)
if(WD_CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${WD_CCACHE})
endif()

if(WD_STRICT)
  set(CMAKE_COMPILE_WARNING_AS_ERROR ON)
endif()

# The Sanitize build type. Optimising instrumented code takes far longer than the tests do, except for wd_hot_loops().
if(CMAKE_BUILD_TYPE STREQUAL Sanitize)
  add_compile_options(-g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

include(Cuda)
