# The programs and tests link wd_api, and so reach the internals too. Users link the shared library.
wd_library(wd_api wd_cpu wd_cuda wd_checkpoint)
target_compile_definitions(wd_api PRIVATE WD_VERSION="${PROJECT_VERSION}")

file(READ tuning_table.json table)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS tuning_table.json)
file(CONFIGURE OUTPUT tuning_table.inc CONTENT "R\"json(${table})json\"\n" @ONLY)
target_include_directories(wd_api PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

add_library(warpdecode SHARED $<TARGET_OBJECTS:wd_api>)
target_link_libraries(warpdecode PRIVATE wd_api)
add_library(warpdecode::warpdecode ALIAS warpdecode)
target_include_directories(warpdecode INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
# nodelete: the CPU back end's workers run the library's code, so it must stay mapped after dlclose.
target_link_options(warpdecode PRIVATE LINKER:-z,nodelete LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(warpdecode PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})

if(WD_TESTS)
  add_subdirectory(${PROJECT_SOURCE_DIR}/tests/conformance conformance)
  wd_test(step step wd_test_support)
endif()
