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

# Defines a library whose precompiled header others reuse. LibTorch's headers take most of the time to compile a file.
function(etude_add_precompiled name)
  file(CONFIGURE OUTPUT "${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp" CONTENT "")
  add_library(${name} STATIC "${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp")
  target_link_libraries(${name} PUBLIC etude_program)
  target_precompile_headers(${name} PRIVATE <torch/torch.h> <nlohmann/json.hpp> ${ARGN})
endfunction()

# Defines a program on such a library, from the sources that follow.
function(etude_add_program name precompiled)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE ${precompiled})
  target_precompile_headers(${name} REUSE_FROM ${precompiled})
  # Files that are compiled together share their instantiations.
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON)
endfunction()
