# A static library of the .cpp files in the current folder.
function(wd_library name)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  add_library(${name} STATIC ${sources})
  target_link_libraries(${name} PUBLIC ${ARGN})
  wd_precompile(${name} std)
endfunction()

# For libraries in which the tests spend their time: these are optimised in the Sanitize build too.
function(wd_hot_loops name)
  if(CMAKE_BUILD_TYPE STREQUAL Sanitize)
    target_compile_options(${name} PRIVATE -O1)
    wd_precompile(${name} hot)
  endif()
endfunction()

# One GoogleTest program, NAME_test, from the .cpp files in tests/FOLDER.
function(wd_test name folder)
  file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/tests/${folder}/*.cpp)
  if(NOT WD_TESTS OR NOT sources)
    return()
  endif()
  add_executable(${name}_test ${sources})
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name}_test PRIVATE ${ARGN} GTest::gmock GTest::gtest_main)
  # Test bodies cost far more to optimise than to run.
  target_compile_options(${name}_test PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
  wd_precompile(${name}_test gtest)
  add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES TIMEOUT 900)
endfunction()
