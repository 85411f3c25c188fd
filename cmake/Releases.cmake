# Provides a dependency from its makers' own release. For a mirror or a local copy, set ETUDE_<name>_URL.

set(ETUDE_nlohmann_json_URL "https://github.com/nlohmann/json/releases/download/v3.12.0/json.tar.xz" CACHE STRING "")
set(ETUDE_yaml-cpp_URL "https://github.com/jbeder/yaml-cpp/archive/refs/tags/0.8.0.tar.gz" CACHE STRING "")
set(ETUDE_CLI11_URL "https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.5.0.tar.gz" CACHE STRING "")
set(ETUDE_Catch2_URL "https://github.com/catchorg/Catch2/archive/refs/tags/v3.8.1.tar.gz" CACHE STRING "")
set(ETUDE_SndFile_URL "https://github.com/libsndfile/libsndfile/archive/refs/tags/1.2.2.tar.gz" CACHE STRING "")
if(APPLE)
  set(archive "libtorch-macos-arm64-${ETUDE_TORCH_VERSION}.zip")
else()
  set(archive "libtorch-shared-with-deps-${ETUDE_TORCH_VERSION}%2Bcpu.zip")
endif()
set(ETUDE_Torch_URL "https://download.pytorch.org/libtorch/cpu/${archive}" CACHE STRING "")

# Downloads and unpacks a release, and sets `out` to its top folder.
function(etude_unpack_release name out)
  set(folder "${PROJECT_BINARY_DIR}/_deps/${name}-release")
  if(NOT EXISTS "${folder}")
    message(STATUS "Downloading ${name} from ${ETUDE_${name}_URL}")
    file(DOWNLOAD "${ETUDE_${name}_URL}" "${folder}.archive" STATUS status TLS_VERIFY ON INACTIVITY_TIMEOUT 60)
    list(POP_FRONT status failed reason)
    if(failed)
      message(FATAL_ERROR "${name} is not installed, and ${ETUDE_${name}_URL} could not be downloaded: ${reason}.\n"
        "Do one of these: install ${name} and add its folder to CMAKE_PREFIX_PATH; put micromamba, mamba or conda on "
        "the PATH; or run `cmake --preset release -DETUDE_${name}_URL=file:///path/to/archive`.")
    endif()
    file(ARCHIVE_EXTRACT INPUT "${folder}.archive" DESTINATION "${folder}.part")
    file(REMOVE "${folder}.archive")
    file(RENAME "${folder}.part" "${folder}")
  endif()
  file(GLOB top "${folder}/*")
  set(${out} "${top}" PARENT_SCOPE)
endfunction()

function(etude_build_release name)
  etude_unpack_release(${name} source)
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW) # so that these variables override the releases' options
  set(CMAKE_POLICY_VERSION_MINIMUM 3.5)
  foreach(option IN ITEMS BUILD_TESTING BUILD_PROGRAMS BUILD_EXAMPLES ENABLE_CPACK YAML_CPP_BUILD_TOOLS)
    set(${option} OFF)
  endforeach()
  add_subdirectory("${source}" "${PROJECT_BINARY_DIR}/_deps/${name}-build" EXCLUDE_FROM_ALL SYSTEM)
  if(name STREQUAL "Catch2")
    set(CMAKE_MODULE_PATH ${CMAKE_MODULE_PATH} "${source}/extras" PARENT_SCOPE)
  elseif(name STREQUAL "yaml-cpp")
    target_compile_options(yaml-cpp PRIVATE -include cstdint) # 0.8.0 leaves it out, which g++ 15 notices
  endif()
endfunction()
