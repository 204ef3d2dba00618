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
  # Each of g++'s garbage collections walks the whole precompiled header. Most files need none with this much heap.
  add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:--param=ggc-min-heapsize=1048576>)
  wd_define_precompiled(wd_precompiled_std)
  wd_define_precompiled(wd_precompiled_hot)
  target_compile_options(wd_precompiled_hot PRIVATE -O1)
  if(WD_TESTS)
    wd_define_precompiled(wd_precompiled_gtest gmock/gmock.h)
    target_link_libraries(wd_precompiled_gtest PRIVATE GTest::gmock)
    target_compile_options(wd_precompiled_gtest PRIVATE -O0)
  endif()
endif()

# KIND is std, hot or gtest. The options must match those that the headers were compiled with, hence -fPIC for programs
# too; where they do not, the compiler reads the plain headers.
function(wd_precompile name kind)
  if(WD_PRECOMPILE)
    target_precompile_headers(${name} REUSE_FROM wd_precompiled_${kind})
    target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-fPIC;-Wno-error=invalid-pch>")
  endif()
endfunction()
