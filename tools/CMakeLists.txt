add_subdirectory(bench)
add_subdirectory(tune)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(warpdecode_cli ${sources})
target_link_libraries(warpdecode_cli PRIVATE wd_command wd_api wd::json wd_bench wd_tune)
wd_precompile(warpdecode_cli std)
set_target_properties(warpdecode_cli PROPERTIES OUTPUT_NAME warpdecode)
