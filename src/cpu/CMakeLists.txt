wd_library(wd_cpu wd_moe)
# A compiler may fuse a multiply and an add in one copy of a loop and not in another, and bits must not vary so.
target_compile_options(wd_cpu PRIVATE -ffp-contract=off)
wd_hot_loops(wd_cpu)
wd_test(cpu cpu wd_api)
