# How the examples and the tests are compiled. None of this reaches a project that uses etude.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_program(ETUDE_CCACHE ccache)
if(ETUDE_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CMAKE_COMMAND}" -E env CCACHE_SLOPPINESS=pch_defines,time_macros "${ETUDE_CCACHE}")
endif()

add_library(etude_program INTERFACE)
target_link_libraries(etude_program INTERFACE etude::etude)
target_compile_options(etude_program INTERFACE -Wall -Wextra "$<$<BOOL:${ETUDE_WERROR}>:-Werror>")

# -O3 would only take longer to compile, and so would -O2 for the code that spends its time inside LibTorch.
set(etude_optimised "$<$<CONFIG:Release>:-O2>")
set(etude_lightly_optimised "$<$<CONFIG:Release>:-O1>")
# The library and etude-asr, which are all that the demo needs, have no precompiled header. They are three units, and
# making the header first would take longer than it saves them.
target_link_libraries(etude_compiled PRIVATE etude_program)
target_compile_options(etude_compiled PRIVATE "${etude_optimised}")
set_source_files_properties("${PROJECT_BINARY_DIR}/src/training.cpp" PROPERTIES COMPILE_OPTIONS "${etude_lightly_optimised}")
set_target_properties(etude_compiled PROPERTIES CXX_EXTENSIONS OFF CXX_COMPILER_LAUNCHER "${CMAKE_CXX_COMPILER_LAUNCHER}")

# Defines a library whose precompiled header others reuse. LibTorch's headers take most of the time to compile a file.
function(etude_add_precompiled name)
  file(CONFIGURE OUTPUT "${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp" CONTENT "")
  add_library(${name} STATIC "${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp")
  target_link_libraries(${name} PUBLIC etude_program)
  target_precompile_headers(${name} PRIVATE <torch/torch.h> <nlohmann/json.hpp> ${ARGN})
endfunction()

# Defines a program on such a library, from the sources that follow. It is in compiled mode, unless HEADER_ONLY is given.
function(etude_add_program name precompiled)
  cmake_parse_arguments(PARSE_ARGV 2 arg HEADER_ONLY "" "")
  add_executable(${name} ${arg_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PRIVATE ${precompiled} "$<$<NOT:$<BOOL:${arg_HEADER_ONLY}>>:etude::compiled>")
  target_precompile_headers(${name} REUSE_FROM ${precompiled})
  # Files that are compiled together share their instantiations.
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON)
endfunction()
