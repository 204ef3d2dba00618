wd_library(wd_format wd_base)
wd_test(format format wd_format)
