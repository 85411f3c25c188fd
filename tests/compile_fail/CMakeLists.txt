add_library(misuses OBJECT EXCLUDE_FROM_ALL misuses.cpp)
target_link_libraries(misuses PRIVATE test_base etude::compiled)
etude_use_precompiled(misuses)
target_compile_options(misuses PRIVATE -DMISUSE -w)
set_target_properties(misuses PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
add_test(NAME "each misuse gives one compile error, which names the fix"
  COMMAND "${CMAKE_COMMAND}" "-DBUILD=${PROJECT_BINARY_DIR}" -P "${CMAKE_CURRENT_SOURCE_DIR}/ExpectErrors.cmake")
set_tests_properties("each misuse gives one compile error, which names the fix" PROPERTIES RESOURCE_LOCK build_tree COST 100)
