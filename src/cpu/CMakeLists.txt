wd_library(wd_cpu wd_moe)
wd_test(cpu cpu wd_cpu)
