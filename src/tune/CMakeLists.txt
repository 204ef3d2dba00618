wd_library(wd_tune wd_bench)
wd_test(tune tune wd_tune)
