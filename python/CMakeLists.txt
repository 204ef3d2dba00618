# What the wheel holds besides the Python files. A wheel has no symbolic links, so the library goes in by its plain name.
install(PROGRAMS $<TARGET_FILE:warpdecode> DESTINATION warpdecode RENAME libwarpdecode.so COMPONENT wheel)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include DESTINATION warpdecode COMPONENT wheel) # abi.py reads the headers
install(TARGETS warpdecode_cli RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT wheel)

# An environment may bring an older libstdc++ than the compiler's.
foreach(target warpdecode warpdecode_cli)
  target_link_options(${target} PRIVATE -static-libstdc++ -static-libgcc -s)
endforeach()

# To Ninja, `warpdecode` is the command's file, not the library's target.
add_custom_target(wd_wheel)
add_dependencies(wd_wheel warpdecode warpdecode_cli)

# The program stays beside its runtime folder. The command on the PATH is a script that knows its own Python.
if(WD_FORGE)
  install(TARGETS warpforge RUNTIME DESTINATION warpforge/bin COMPONENT wheel)
  install(DIRECTORY ${PROJECT_BINARY_DIR}/warpforge-runtime DESTINATION warpforge/bin USE_SOURCE_PERMISSIONS
          COMPONENT wheel PATTERN __pycache__ EXCLUDE)
  foreach(target warpforge warpforge-runner warpforge_runner)
    target_link_options(${target} PRIVATE -static-libstdc++ -static-libgcc -s LINKER:--exclude-libs,ALL)
  endforeach()
  add_dependencies(wd_wheel warpforge)
endif()
