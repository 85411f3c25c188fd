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

# GCC would go through LibTorch's declarations again and again to collect its garbage. With this it starts only at 4 GB.
cmake_host_system_information(RESULT megabytes QUERY TOTAL_PHYSICAL_MEMORY)
if(DEFINED ENV{CI} AND megabytes GREATER 20000)
  target_compile_options(etude_program INTERFACE "$<$<CXX_COMPILER_ID:GNU>:--param=ggc-min-heapsize=2000000>")
endif()

# -O3 would only take longer to compile, and so would -O2 for the code that spends its time inside LibTorch.
set(etude_optimised "$<$<CONFIG:Release>:-O2>")
set(etude_lightly_optimised "$<$<CONFIG:Release>:-O1>")
# The library and etude-asr, which are all that the demo needs, have no precompiled header. They are three units, and
# making the header first would take longer than it saves them.
target_link_libraries(etude_compiled PRIVATE etude_program)
target_compile_options(etude_compiled PRIVATE "${etude_optimised}")
set_source_files_properties("${PROJECT_BINARY_DIR}/src/training.cpp" PROPERTIES COMPILE_OPTIONS "${etude_lightly_optimised}")
set_target_properties(etude_compiled PROPERTIES CXX_EXTENSIONS OFF CXX_COMPILER_LAUNCHER "${CMAKE_CXX_COMPILER_LAUNCHER}")

# The tests and the small examples spend their time inside LibTorch, so they are compiled without optimisation, and share
# one precompiled header of LibTorch.
file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/precompiled.cpp" CONTENT "")
add_library(precompiled OBJECT EXCLUDE_FROM_ALL "${PROJECT_BINARY_DIR}/precompiled.cpp")
target_link_libraries(precompiled PRIVATE etude_program)
target_compile_options(precompiled PRIVATE -O0)
target_precompile_headers(precompiled PRIVATE <torch/torch.h> <torch/script.h> <nlohmann/json.hpp>)

function(etude_use_precompiled target)
  target_precompile_headers(${target} REUSE_FROM precompiled)
  target_compile_options(${target} PRIVATE -O0)
endfunction()

# Defines a program that links `base`, from the sources that follow. It is in compiled mode unless HEADER_ONLY is given,
# and uses the precompiled header unless OPTIMISED is.
function(etude_add_program name base)
  cmake_parse_arguments(PARSE_ARGV 2 arg "HEADER_ONLY;OPTIMISED" "" "")
  add_executable(${name} ${arg_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PRIVATE etude_program ${base} "$<$<NOT:$<BOOL:${arg_HEADER_ONLY}>>:etude::compiled>")
  # Files that are compiled together share their instantiations.
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON)
  if(arg_OPTIMISED)
    target_compile_options(${name} PRIVATE "${etude_optimised}")
  else()
    etude_use_precompiled(${name})
    if(NOT arg_HEADER_ONLY)
      # The linker keeps the first copy of an inline function, which is then the library's optimised one.
      target_link_options(${name} PRIVATE "LINKER:--whole-archive,$<TARGET_FILE:etude_compiled>,--no-whole-archive")
    endif()
  endif()
endfunction()
