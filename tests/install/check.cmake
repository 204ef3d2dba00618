# Installs BUILD, moves the copy, then builds and runs this folder's programs against it.
function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

set(work ${BUILD}/install-test)
file(REMOVE_RECURSE ${work})
foreach(component runtime development)
  run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${work}/installed --component ${component})
endforeach()
file(RENAME ${work}/installed ${work}/moved)

run(${CMAKE_COMMAND} -S ${CMAKE_CURRENT_LIST_DIR} -B ${work}/user -G ${GENERATOR} -DCMAKE_PREFIX_PATH=${work}/moved)
run(${CMAKE_COMMAND} --build ${work}/user)
run(${work}/user/from_c)
run(${work}/user/from_cpp)
run(${work}/moved/bin/warpdecode --version)
