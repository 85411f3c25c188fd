# Installs conda-forge packages into a folder. Works in a project and in a script.
include_guard(GLOBAL)

find_program(ETUDE_CONDA NAMES micromamba mamba conda DOC "Provides missing dependencies; OFF builds without it")

# Installs the specs that follow `prefix`, unless an earlier call finished doing so.
function(etude_conda_install prefix)
  set(stamp "${prefix}/etude-specs.txt")
  set(specs "")
  if(EXISTS "${stamp}")
    file(STRINGS "${stamp}" specs)
  endif()
  set(before "${specs}")
  list(APPEND specs ${ARGN})
  list(REMOVE_DUPLICATES specs)
  if(specs STREQUAL before)
    return()
  endif()

  list(JOIN ARGN ", " names)
  message(STATUS "Installing ${names} from conda-forge into ${prefix}")
  file(REMOVE_RECURSE "${prefix}")
  execute_process(
    COMMAND "${ETUDE_CONDA}" create --yes --quiet --prefix "${prefix}" --override-channels --channel conda-forge ${specs}
    RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
  if(failed)
    message(FATAL_ERROR "${ETUDE_CONDA} could not install ${names}:\n${log}\n"
      "Check the network, or install them yourself and add their folder to CMAKE_PREFIX_PATH (see docs/building.md).")
  endif()
  list(JOIN specs "\n" lines)
  file(WRITE "${stamp}" "${lines}\n")
endfunction()
