wd_library(wd_forge_system wd_base)
wd_test(forge_system forge/system wd_forge_system)
