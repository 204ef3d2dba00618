wd_library(wd_base wd::fmt Threads::Threads)
target_link_libraries(wd_base PRIVATE wd::rapidjson)
target_include_directories(wd_base PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
wd_test(base base wd_base)
