# Components: runtime (the library and its command), development (headers, CMake package, pkg-config file), forge.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

if(WD_DECODE)
  install(TARGETS warpdecode EXPORT warpdecode LIBRARY COMPONENT runtime NAMELINK_COMPONENT development
          INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(TARGETS warpdecode_cli RUNTIME COMPONENT runtime)
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/warpdecode TYPE INCLUDE COMPONENT development)

  set(package ${CMAKE_INSTALL_LIBDIR}/cmake/warpdecode)
  set(version_file ${PROJECT_BINARY_DIR}/warpdecode-config-version.cmake)
  write_basic_package_version_file(${version_file} COMPATIBILITY SameMajorVersion)
  install(EXPORT warpdecode NAMESPACE warpdecode:: FILE warpdecode-config.cmake DESTINATION ${package}
          COMPONENT development)
  install(FILES ${version_file} DESTINATION ${package} COMPONENT development)

  file(RELATIVE_PATH libdir_to_includedir ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  configure_file(${CMAKE_CURRENT_LIST_DIR}/warpdecode.pc.in warpdecode.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/warpdecode.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig COMPONENT development)

  # A sanitised library cannot be loaded by a plain program.
  if(WD_TESTS AND NOT CMAKE_BUILD_TYPE STREQUAL Sanitize)
    add_test(NAME install COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DGENERATOR=${CMAKE_GENERATOR}
                                  -P ${PROJECT_SOURCE_DIR}/tests/install/check.cmake)
  endif()
endif()

# warpforge looks for its runtime folder beside itself, so both go into one folder, with a link from bin.
if(WD_FORGE)
  set(forge_folder ${CMAKE_INSTALL_LIBEXECDIR}/warpforge)
  install(TARGETS warpforge RUNTIME DESTINATION ${forge_folder} COMPONENT forge)
  install(DIRECTORY ${PROJECT_BINARY_DIR}/warpforge-runtime DESTINATION ${forge_folder} USE_SOURCE_PERMISSIONS
          COMPONENT forge PATTERN __pycache__ EXCLUDE)
  file(RELATIVE_PATH forge_link ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBEXECDIR}/warpforge/warpforge)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/links)
  file(CREATE_LINK ${forge_link} ${PROJECT_BINARY_DIR}/links/warpforge SYMBOLIC)
  install(FILES ${PROJECT_BINARY_DIR}/links/warpforge TYPE BIN COMPONENT forge)
endif()
