wd_library(wd_command)
target_link_libraries(wd_command PRIVATE wd::cli11)
target_include_directories(wd_command PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)
# Parsing runs once; optimising CLI11 would only slow the build.
target_compile_options(wd_command PRIVATE -O0)
set_target_properties(wd_command PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)
