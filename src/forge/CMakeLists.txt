add_subdirectory(system)
add_subdirectory(problem)
add_subdirectory(runner)
add_subdirectory(judge)
if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/campaign/CMakeLists.txt)
  add_subdirectory(campaign)
endif()

file(GLOB commands CONFIGURE_DEPENDS cli/*.cpp)
add_executable(warpforge ${commands})
target_link_libraries(warpforge PRIVATE wd_forge_judge wd::cli11 $<TARGET_NAME_IF_EXISTS:wd_forge_campaign>)
target_compile_definitions(warpforge PRIVATE WD_VERSION="${PROJECT_VERSION}")
# CLI11 costs far more to optimise than to run.
set_source_files_properties(cli/main.cpp PROPERTIES COMPILE_OPTIONS -O0)
