# The helpers fill and compare many megabytes, so unlike the test bodies they are optimised.
if(WD_HAVE_CUDA)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp cuda/*.cpp cuda/*.cu)
else()
  file(GLOB sources CONFIGURE_DEPENDS *.cpp absent/*.cpp)
endif()
add_library(wd_test_support STATIC ${sources})
target_include_directories(wd_test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(wd_test_support PUBLIC wd_api GTest::gtest)
wd_precompile(wd_test_support std)
wd_hot_loops(wd_test_support)
# Tests name only the fields of a spec that they care about.
target_compile_options(wd_test_support PUBLIC $<$<COMPILE_LANGUAGE:CXX>:-Wno-missing-field-initializers>)
