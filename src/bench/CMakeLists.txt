wd_library(wd_bench wd_api wd_measure wd::json)
wd_test(bench bench wd_bench)
