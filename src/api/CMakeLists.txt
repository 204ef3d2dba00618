# The programs and tests link wd_api, and so reach the internals too. Users link the shared library.
wd_library(wd_api wd_cpu wd_cuda $<TARGET_NAME_IF_EXISTS:wd_checkpoint>)
target_compile_definitions(wd_api PRIVATE WD_VERSION="${PROJECT_VERSION}")

add_library(warpdecode SHARED $<TARGET_OBJECTS:wd_api>)
target_link_libraries(warpdecode PRIVATE wd_api)
target_link_options(warpdecode PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(warpdecode PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})

wd_test(conformance conformance wd_api)
