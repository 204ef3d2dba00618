wd_library(wd_bench wd_api wd_measure wd::json)
target_include_directories(wd_bench PUBLIC ${PROJECT_SOURCE_DIR}/tools)
wd_test(bench bench wd_bench)
