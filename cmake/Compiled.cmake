# Defines etude::compiled: the same library, with all that is no template built once from these sources. It is built only
# if a target links it.
function(etude_add_compiled)
  add_library(etude_compiled STATIC EXCLUDE_FROM_ALL ${ARGN})
  add_library(etude::compiled ALIAS etude_compiled)
  target_link_libraries(etude_compiled PUBLIC etude::etude)
  target_compile_definitions(etude_compiled PUBLIC ETUDE_COMPILED)
  set_target_properties(etude_compiled PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_SCAN_FOR_MODULES OFF UNITY_BUILD OFF)
endfunction()
