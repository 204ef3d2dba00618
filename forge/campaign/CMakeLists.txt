# The protocol, the schema, the page and the kernel templates are built into the program.
file(GLOB resources CONFIGURE_DEPENDS protocol.md planner/planning.md ledger/*.sql report/style.css
     report/*.mustache templates/*.in)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${resources})
set(embedded "")
foreach(file IN LISTS resources)
  file(READ ${file} text)
  cmake_path(GET file FILENAME name)
  string(REGEX REPLACE "\\.in$" "" name ${name})
  string(APPEND embedded "  if (name == \"${name}\") return R\"resource(${text})resource\";\n")
endforeach()
configure_file(resources.cpp.in resources.cpp @ONLY)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(wd_forge_campaign STATIC ${sources} ${CMAKE_CURRENT_BINARY_DIR}/resources.cpp)
target_link_libraries(wd_forge_campaign PUBLIC wd_forge_judge PRIVATE wd::sqlite wd::curl wd::mustache)
wd_precompile(wd_forge_campaign std)
# This code waits on compilers, models and SQLite, so more optimisation would only slow the build.
target_compile_options(wd_forge_campaign PRIVATE $<$<CONFIG:Release>:-Og>)

wd_test(forge_campaign forge/campaign wd_forge_campaign)
if(TARGET forge_campaign_test)
  add_dependencies(forge_campaign_test warpforge)
  set_tests_properties(forge_campaign PROPERTIES ENVIRONMENT WARPFORGE_CACHE=${PROJECT_BINARY_DIR}/warpforge-test-cache)
  target_compile_definitions(forge_campaign_test PRIVATE
    WD_WARPFORGE="$<TARGET_FILE:warpforge>" WD_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

  set(tests ${PROJECT_SOURCE_DIR}/tests)
  add_executable(forge_planner_bench EXCLUDE_FROM_ALL
    ${tests}/forge/planner_bench/main.cpp ${tests}/forge/campaign/simulation.cpp)
  target_include_directories(forge_planner_bench PRIVATE ${tests})
  target_link_libraries(forge_planner_bench PRIVATE wd_forge_campaign)
endif()
