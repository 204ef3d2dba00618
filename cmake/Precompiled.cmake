# Parsing the standard library and GoogleTest is over a third of a cold build. ccache cannot store what is built with
# precompiled headers, so WD_PRECOMPILE is for builds that start cold, such as CI's.
function(wd_define_precompiled name)
  file(CONFIGURE OUTPUT ${name}.cpp CONTENT "")
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  set(headers algorithm chrono cmath filesystem functional map memory mutex optional span string thread vector ${ARGN})
  list(TRANSFORM headers REPLACE ".+" "<\\0>")
  target_precompile_headers(${name} PRIVATE ${headers})
endfunction()

if(WD_PRECOMPILE)
  wd_define_precompiled(wd_precompiled_std)
  if(WD_TESTS)
    wd_define_precompiled(wd_precompiled_gtest gmock/gmock.h)
    target_link_libraries(wd_precompiled_gtest PRIVATE GTest::gmock)
    target_compile_options(wd_precompiled_gtest PRIVATE -O0)
  endif()
endif()

# KIND is std or gtest. The options must match those that the headers were compiled with, hence -fPIC for programs too;
# where they do not, the compiler reads the plain headers.
function(wd_precompile name kind)
  if(WD_PRECOMPILE)
    target_precompile_headers(${name} REUSE_FROM wd_precompiled_${kind})
    target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-fPIC;-Wno-error=invalid-pch>")
  endif()
endfunction()
