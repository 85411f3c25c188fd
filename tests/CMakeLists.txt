# Tests spend their time inside LibTorch, so they are compiled without optimisation, which is several times quicker.
etude_add_precompiled(test_base <catch2/catch_all.hpp> <torch/script.h>)
target_compile_options(test_base PUBLIC -O0)
target_include_directories(test_base PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/examples")
target_link_libraries(test_base PUBLIC Catch2::Catch2 yaml-cpp::yaml-cpp)
target_compile_definitions(test_base PUBLIC
  "ETUDE_SOURCE_DIR=\"${PROJECT_SOURCE_DIR}\"" "ETUDE_PROGRAM_DIR=\"${CMAKE_RUNTIME_OUTPUT_DIRECTORY}\"")

file(GLOB sources CONFIGURE_DEPENDS */*_test.cpp)
if(NOT TARGET etude-asr)
  list(FILTER sources EXCLUDE REGEX "/tests/asr/")
endif()
etude_add_program(etude-tests test_base main.cpp ${sources})
list(LENGTH sources count)
math(EXPR half "${count} / 2 + 2")
set_target_properties(etude-tests PROPERTIES UNITY_BUILD_BATCH_SIZE ${half})
add_dependencies(etude-tests etude-quickstart)
if(TARGET etude-asr)
  add_dependencies(etude-tests etude-asr)
  target_link_libraries(etude-tests PRIVATE SndFile::sndfile)
  target_sources(etude-tests PRIVATE "${PROJECT_SOURCE_DIR}/examples/asr/audio.cpp")
endif()

include(Catch)
catch_discover_tests(etude-tests PROPERTIES SKIP_RETURN_CODE 4)

add_subdirectory(compile_fail)
