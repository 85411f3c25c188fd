# Each `#if CASE` in misuses.cpp must give exactly one error, with the text on the line below it.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS misuses.cpp)
file(READ misuses.cpp source)
string(REGEX MATCHALL "defined\\([A-Z_]+\\)\n *// error: [^\n]+" cases "${source}")
foreach(case IN LISTS cases)
  string(REGEX MATCH "\\(([A-Z_]+)\\)\n *// error: (.+)" unused "${case}")
  set(name "${CMAKE_MATCH_1}")
  set(message "${CMAKE_MATCH_2}")
  add_library(misuse_${name} OBJECT EXCLUDE_FROM_ALL misuses.cpp)
  target_link_libraries(misuse_${name} PRIVATE test_base)
  target_precompile_headers(misuse_${name} REUSE_FROM test_base)
  target_compile_options(misuse_${name} PRIVATE -D${name} -w)
  set_target_properties(misuse_${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  add_test(NAME "does not compile: ${name}"
    COMMAND "${CMAKE_COMMAND}" "-DBUILD=${PROJECT_BINARY_DIR}" -DTARGET=misuse_${name} "-DMESSAGE=${message}"
      -P "${CMAKE_CURRENT_SOURCE_DIR}/ExpectError.cmake")
  # They run one at a time, so they start first, beside the other tests.
  set_tests_properties("does not compile: ${name}" PROPERTIES RESOURCE_LOCK build_tree COST 100)
endforeach()

# With no case chosen it compiles, so each failure is the misuse's own.
add_library(no_misuse OBJECT misuses.cpp)
target_link_libraries(no_misuse PRIVATE test_base)
target_precompile_headers(no_misuse REUSE_FROM test_base)
