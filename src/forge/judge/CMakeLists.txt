wd_library(wd_forge_judge wd_forge_problem wd_measure)
wd_test(forge_judge forge/judge wd_forge_judge)
