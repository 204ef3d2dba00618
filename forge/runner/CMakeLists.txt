# Everything that the judge starts or hands to a compiler goes into one folder beside the warpforge program.
set(runtime ${PROJECT_BINARY_DIR}/warpforge-runtime)
# Python loads this library, and candidates are not built with a sanitizer.
add_compile_options(-fno-sanitize=all)
add_link_options(-fno-sanitize=all)
include_directories(${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${runtime})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${runtime})

add_library(warpforge_runner_base OBJECT cpu_backend.cpp ../system/channel.cpp ../problem/dtype.cpp)
add_library(warpforge_runner SHARED runner.cpp)
target_link_libraries(warpforge_runner PRIVATE warpforge_runner_base ${CMAKE_DL_LIBS})
if(WD_HAVE_CUDA)
  find_path(WD_CUPTI_INCLUDE_DIR cupti_activity.h
            HINTS ${CUDAToolkit_INCLUDE_DIRS} ${CUDAToolkit_LIBRARY_ROOT}/extras/CUPTI/include)
  if(NOT WD_CUPTI_INCLUDE_DIR)
    message(WARNING "The CUDA toolkit has no cupti_activity.h: warpforge will judge on the CPU only")
  endif()
endif()
if(WD_HAVE_CUDA AND WD_CUPTI_INCLUDE_DIR)
  target_sources(warpforge_runner PRIVATE cuda/backend.cpp cuda/activity.cpp cuda/counters.cpp cuda/recorder.cpp
                                          cuda/replay.cpp)
  target_include_directories(warpforge_runner SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS} ${WD_CUPTI_INCLUDE_DIR})
else()
  target_sources(warpforge_runner PRIVATE no_cuda/backend.cpp)
endif()

file(GLOB scripts CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.py)
foreach(name IN LISTS scripts ITEMS warpforge.h)
  add_custom_command(OUTPUT ${runtime}/${name} DEPENDS ${name}
                     COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_CURRENT_SOURCE_DIR}/${name} ${runtime}/${name})
  list(APPEND copies ${runtime}/${name})
endforeach()

# The scripts share these with the Python package, which need not be installed.
foreach(name __init__.py _abi.py _problem.py)
  set(source ${PROJECT_SOURCE_DIR}/python/warpforge/${name})
  add_custom_command(OUTPUT ${runtime}/warpforge/${name} DEPENDS ${source}
                     COMMAND ${CMAKE_COMMAND} -E copy ${source} ${runtime}/warpforge/${name})
  list(APPEND copies ${runtime}/warpforge/${name})
endforeach()

add_executable(warpforge-runner main.cpp landlock.cpp outputs.cpp stopwatch.cpp supervisor.cpp ${copies})
target_link_libraries(warpforge-runner PRIVATE warpforge_runner warpforge_runner_base ${CMAKE_DL_LIBS})
