# A C++14 speech runtime with its own LibTorch, glog and gflags, of which one library trains.
cmake_minimum_required(VERSION 3.25)
project(host CXX)
set(TARGET_OF_ETUDE etude::etude CACHE STRING "etude::etude or etude::compiled")
set(CMAKE_CXX_STANDARD 14)
find_package(Torch REQUIRED)
find_package(gflags REQUIRED)
find_library(GLOG glog REQUIRED)

set(flags_before "${CMAKE_CXX_FLAGS} ${CMAKE_CXX_STANDARD} ${CMAKE_BUILD_TYPE}")
add_subdirectory("${ETUDE_DIR}" etude)
if(NOT flags_before STREQUAL "${CMAKE_CXX_FLAGS} ${CMAKE_CXX_STANDARD} ${CMAKE_BUILD_TYPE}")
  message(FATAL_ERROR "etude has changed the host's flags")
endif()

add_library(training STATIC glog_first.cpp glog_last.cpp)
add_compile_definitions(GLOG_USE_GLOG_EXPORT) # which glog 0.7 needs, if its CMake package is not used
target_link_libraries(training PRIVATE ${TARGET_OF_ETUDE} "${GLOG}" gflags)
add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE training "${GLOG}" gflags)
