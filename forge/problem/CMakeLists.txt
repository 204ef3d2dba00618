wd_library(wd_forge_problem wd_forge_system wd::json)
wd_test(forge_problem forge/problem wd_forge_problem)
