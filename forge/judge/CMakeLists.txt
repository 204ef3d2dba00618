wd_library(wd_forge_judge wd_forge_problem wd_measure)

wd_test(forge_judge forge/judge wd_forge_judge)
if(TARGET forge_judge_test)
  add_dependencies(forge_judge_test warpforge)
  target_compile_definitions(forge_judge_test PRIVATE WD_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
endif()
