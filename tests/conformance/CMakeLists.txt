add_subdirectory(../support support)

wd_test(conformance conformance wd_test_support)
target_compile_definitions(conformance_test PRIVATE WD_CUDA_WANTED=$<BOOL:${WD_CUDA}>)
if(WD_HAVE_CUDA)
  file(GLOB sources CONFIGURE_DEPENDS gpu/*.cpp)
  target_sources(conformance_test PRIVATE ${sources})
endif()

# Gigabytes of GPU memory: `make test-large` runs these, and ctest does not.
if(WD_HAVE_CUDA)
  file(GLOB sources CONFIGURE_DEPENDS ../large/*.cpp)
  add_executable(large_test ${sources})
  target_link_libraries(large_test PRIVATE wd_test_support GTest::gtest_main)
  target_compile_options(large_test PRIVATE -O0)
endif()
