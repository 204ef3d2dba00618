wd_library(wd_forge_system wd_base)
target_include_directories(wd_forge_system PUBLIC ${PROJECT_SOURCE_DIR})
wd_test(forge_system forge/system wd_forge_system)
