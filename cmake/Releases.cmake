# Provides a dependency from its makers' own release. For a mirror or a local copy, set ETUDE_<name>_URL, and to have
# that checked, ETUDE_<name>_SHA256.
include(FetchContent)

# For each package: where its release is, and that file's SHA-256. PyTorch publishes none for LibTorch's archives.
set(etude_nlohmann_json_release https://github.com/nlohmann/json/releases/download/v3.12.0/json.tar.xz
  42f6e95cad6ec532fd372391373363b62a14af6d771056dbfc86160e6dfff7aa)
set(etude_yaml-cpp_release https://github.com/jbeder/yaml-cpp/archive/refs/tags/0.8.0.tar.gz
  fbe74bbdcee21d656715688706da3c8becfd946d92cd44705cc6098bb23b3a16)
set(etude_CLI11_release https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.5.0.tar.gz
  17e02b4cddc2fa348e5dbdbb582c59a3486fa2b2433e70a0c3bacb871334fd55)
set(etude_Catch2_release https://github.com/catchorg/Catch2/archive/refs/tags/v3.8.1.tar.gz
  18b3f70ac80fccc340d8c6ff0f339b2ae64944782f8d2fca2bd705cf47cadb79)
set(etude_SndFile_release https://github.com/libsndfile/libsndfile/archive/refs/tags/1.2.2.tar.gz
  ffe12ef8add3eaca876f04087734e6e8e029350082f3251f565fa9da55b52121)
set(etude_utf8proc_release https://github.com/JuliaStrings/utf8proc/archive/refs/tags/v2.11.3.tar.gz
  abfed50b6d4da51345713661370290f4f4747263ee73dc90356299dfc7990c78)
set(etude_protozero_release https://github.com/mapbox/protozero/archive/refs/tags/v1.7.1.tar.gz
  27e0017d5b3ba06d646a3ec6391d5ccc8500db821be480aefd2e4ddc3de5ff99)
set(etude_platform "${CMAKE_SYSTEM_NAME} on ${CMAKE_SYSTEM_PROCESSOR}")
if(etude_platform STREQUAL "Darwin on arm64")
  set(etude_Torch_release "https://download.pytorch.org/libtorch/cpu/libtorch-macos-arm64-${ETUDE_TORCH_VERSION}.zip")
elseif(etude_platform STREQUAL "Linux on x86_64")
  set(etude_Torch_release "https://download.pytorch.org/libtorch/cpu/libtorch-shared-with-deps-${ETUDE_TORCH_VERSION}%2Bcpu.zip")
endif()

# Downloads and unpacks a release, unless that very one is there already, and sets `out` to its top folder.
function(etude_unpack_release name out)
  set(url "")
  set(hash "")
  list(POP_FRONT etude_${name}_release url hash)
  if(ETUDE_${name}_URL AND NOT ETUDE_${name}_URL STREQUAL url)
    set(url "${ETUDE_${name}_URL}")
    set(hash "")
  endif()
  if(ETUDE_${name}_SHA256)
    set(hash "${ETUDE_${name}_SHA256}")
  endif()
  set(advice "Install ${name} and add its folder to CMAKE_PREFIX_PATH; or put micromamba, mamba or conda on the PATH; or "
    "run `cmake --preset release -DETUDE_${name}_URL=file:///path/to/archive`.")
  if(NOT url)
    message(FATAL_ERROR "${name} is not installed, and its makers have no release for ${etude_platform}. " ${advice})
  endif()
  if(hash)
    set(hash URL_HASH "SHA256=${hash}")
  endif()
  message(STATUS "${name} is not installed, and is taken from ${url}. If that fails: " ${advice})
  # A SOURCE_SUBDIR that does not exist keeps FetchContent from adding the project, which is the caller's choice.
  FetchContent_Declare(etude_${name} URL "${url}" ${hash} TLS_VERIFY ON INACTIVITY_TIMEOUT 60
    DOWNLOAD_EXTRACT_TIMESTAMP OFF SOURCE_SUBDIR none)
  FetchContent_MakeAvailable(etude_${name})
  FetchContent_GetProperties(etude_${name} SOURCE_DIR source)
  set(${out} "${source}" PARENT_SCOPE)
endfunction()

function(etude_build_release name)
  etude_unpack_release(${name} source)
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW) # so that these variables override the releases' options
  set(CMAKE_POLICY_VERSION_MINIMUM 3.5)
  foreach(option IN ITEMS BUILD_TESTING BUILD_PROGRAMS BUILD_EXAMPLES ENABLE_CPACK YAML_CPP_BUILD_TOOLS UTF8PROC_INSTALL)
    set(${option} OFF)
  endforeach()
  add_subdirectory("${source}" "${PROJECT_BINARY_DIR}/_deps/${name}-build" EXCLUDE_FROM_ALL SYSTEM)
  if(name STREQUAL "Catch2")
    set(CMAKE_MODULE_PATH ${CMAKE_MODULE_PATH} "${source}/extras" PARENT_SCOPE)
  elseif(name STREQUAL "yaml-cpp")
    target_compile_options(yaml-cpp PRIVATE -include cstdint) # 0.8.0 leaves it out, which g++ 15 notices
  elseif(name STREQUAL "utf8proc" AND NOT TARGET utf8proc::utf8proc)
    add_library(utf8proc::utf8proc ALIAS utf8proc)
  endif()
endfunction()
