wd_library(wd_checkpoint wd_moe wd::json)
wd_test(checkpoint checkpoint wd_api)
