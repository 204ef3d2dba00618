find_package(Threads REQUIRED)

# Defines wd::NAME for a header-only library, found by one of its headers.
function(wd_header_library name header)
  find_path(WD_${name}_INCLUDE_DIR ${header} REQUIRED)
  add_library(wd::${name} INTERFACE IMPORTED GLOBAL)
  target_include_directories(wd::${name} INTERFACE ${WD_${name}_INCLUDE_DIR})
endfunction()

wd_header_library(fmt fmt/format.h)
target_compile_definitions(wd::fmt INTERFACE FMT_HEADER_ONLY)
wd_header_library(json nlohmann/json.hpp)
wd_header_library(cli11 CLI/CLI.hpp)

if(WD_TESTS)
  find_package(GTest REQUIRED)
  enable_testing()
endif()
