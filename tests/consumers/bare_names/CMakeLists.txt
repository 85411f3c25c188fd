# A host that has no targets for LibTorch and nlohmann_json, but sets their folders and links by bare names.
cmake_minimum_required(VERSION 3.18)
project(consumer CXX)
set(TARGET_OF_ETUDE etude::etude CACHE STRING "etude::etude or etude::compiled")
include_directories(SYSTEM "${TORCH}/include" "${TORCH}/include/torch/csrc/api/include" "${JSON}")
link_directories("${TORCH}/lib")

set(ETUDE_HOST_PROVIDES Torch nlohmann_json)
find_package(etude 0.1 REQUIRED)
if(TARGET torch OR TARGET nlohmann_json::nlohmann_json)
  message(FATAL_ERROR "etude has looked for what the host provides")
endif()

add_executable(consumer ../train.cpp)
target_link_libraries(consumer PRIVATE ${TARGET_OF_ETUDE} torch_cpu c10)
