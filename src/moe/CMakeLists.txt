wd_library(wd_moe wd_format)
wd_hot_loops(wd_moe)
wd_test(moe moe wd_test_support)
