wd_library(wd_cpu wd_ops)
# A compiler may fuse a multiply and an add in one copy of a loop and not in another, and bits must not vary so.
target_compile_options(wd_cpu PRIVATE -ffp-contract=off)
# To vectorise. A loop with a choice in it works out both sides, which only a floating-point trap could tell.
set_source_files_properties(attention.cpp elementwise.cpp pack.cpp portable.cpp quantize.cpp
  PROPERTIES COMPILE_OPTIONS "$<$<CONFIG:Release>:-O3;-fno-trapping-math>")
wd_hot_loops(wd_cpu)
wd_test(cpu cpu wd_api)
