# Each library is taken from the system, or from CMAKE_PREFIX_PATH. One that is missing is fetched into .deps/.
find_package(Threads REQUIRED)

set(WD_DEPS ${PROJECT_SOURCE_DIR}/.deps CACHE PATH "Where missing libraries are put")
list(APPEND CMAKE_SYSTEM_PREFIX_PATH ${WD_DEPS}/apt/usr ${WD_DEPS}/conda)

set(fetch_package ${CMAKE_COMMAND} -E env WD_DEPS=${WD_DEPS} bash ${PROJECT_SOURCE_DIR}/scripts/fetch-package.sh)
function(wd_fetch name)
  if(NOT WD_FETCH)
    message(FATAL_ERROR "${name} was not found, and WD_FETCH is off")
  endif()
  execute_process(COMMAND ${fetch_package} ${name} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

# Defines wd::NAME with a library's headers, found by one of them.
function(wd_header_library name header)
  find_path(WD_${name}_INCLUDE_DIR ${header})
  if(NOT WD_${name}_INCLUDE_DIR)
    wd_fetch(${name})
    find_path(WD_${name}_INCLUDE_DIR ${header} REQUIRED)
  endif()
  add_library(wd::${name} INTERFACE IMPORTED GLOBAL)
  target_include_directories(wd::${name} INTERFACE ${WD_${name}_INCLUDE_DIR})
endfunction()

# Systems ship fmt as a shared library, which ours must not need at run time, so it is compiled from its source. Where
# that cannot be had it is used header-only, which adds three seconds to every file that formats a string.
find_path(WD_FMT_SOURCE src/format.cc PATHS ${WD_DEPS}/apt/usr NO_DEFAULT_PATH DOC "A source tree of fmt")
if(NOT WD_FMT_SOURCE AND WD_FETCH)
  execute_process(COMMAND ${fetch_package} fmt-source)
  find_path(WD_FMT_SOURCE src/format.cc PATHS ${WD_DEPS}/apt/usr NO_DEFAULT_PATH)
endif()
if(WD_FMT_SOURCE)
  add_library(wd_fmt STATIC ${WD_FMT_SOURCE}/src/format.cc)
  target_include_directories(wd_fmt SYSTEM PUBLIC ${WD_FMT_SOURCE}/include)
  set_target_properties(wd_fmt PROPERTIES COMPILE_WARNING_AS_ERROR OFF EXPORT_COMPILE_COMMANDS OFF)
  add_library(wd::fmt ALIAS wd_fmt)
else()
  wd_header_library(fmt fmt/format.h)
  target_compile_definitions(wd::fmt INTERFACE FMT_HEADER_ONLY)
endif()

wd_header_library(json nlohmann/json.hpp)
wd_header_library(rapidjson rapidjson/encodedstream.h) # for its reader of byte order marks
wd_header_library(cli11 CLI/CLI.hpp)

# Adds to that the first of these library files.
function(wd_linked_library name header)
  wd_header_library(${name} ${header})
  find_library(WD_${name}_LIBRARY NAMES ${ARGN} REQUIRED)
  target_link_libraries(wd::${name} INTERFACE ${WD_${name}_LIBRARY})
endfunction()

# By their versioned names, since a system often has these libraries without their headers. Only headers are fetched.
if(WD_FORGE)
  wd_linked_library(curl curl/curl.h libcurl.so.4)
  wd_linked_library(crypto openssl/evp.h libcrypto.so.3 libcrypto.so)
  wd_linked_library(seccomp seccomp.h libseccomp.so.2)
  wd_linked_library(sqlite sqlite3.h libsqlite3.a sqlite3)
  target_link_libraries(wd::sqlite INTERFACE Threads::Threads ${CMAKE_DL_LIBS} m)
  wd_header_library(mustache kainjow/mustache.hpp)
endif()

if(WD_TESTS)
  find_package(GTest CONFIG QUIET)
  if(NOT TARGET GTest::gmock)
    wd_fetch(gtest)
    unset(GTest_DIR CACHE)
    find_package(GTest CONFIG REQUIRED HINTS ${WD_DEPS}/apt/usr ${WD_DEPS}/conda)
  endif()
endif()
