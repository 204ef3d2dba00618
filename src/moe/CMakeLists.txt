wd_library(wd_moe wd_format)
wd_test(moe moe wd_moe)
