wd_library(wd_cpu wd_ops)
# A compiler may fuse a multiply and an add in one copy of a loop and not in another, and bits must not vary so.
target_compile_options(wd_cpu PRIVATE -ffp-contract=off)
set_source_files_properties(portable.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)  # to vectorise
wd_hot_loops(wd_cpu)
wd_test(cpu cpu wd_api)
