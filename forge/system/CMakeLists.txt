wd_library(wd_forge_system wd_base wd::crypto wd::seccomp)
target_include_directories(wd_forge_system PUBLIC ${PROJECT_SOURCE_DIR})
add_dependencies(wd_forge_system warpforge-runner)
# pip builds in a temporary folder, where anyone could later put a program.
if(NOT SKBUILD)
  set_source_files_properties(installation.cpp PROPERTIES COMPILE_DEFINITIONS WD_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
endif()
wd_test(forge_system forge/system wd_forge_system)
