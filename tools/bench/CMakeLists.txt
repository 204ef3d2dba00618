wd_library(wd_bench wd_api wd_measure wd::json)
target_include_directories(wd_bench PUBLIC ${PROJECT_SOURCE_DIR}/tools)
wd_test(bench bench wd_bench)

add_library(wd_bench_method MODULE export/method.cpp)
target_link_libraries(wd_bench_method PRIVATE wd_bench)
target_link_options(wd_bench_method PRIVATE LINKER:--exclude-libs,ALL)
