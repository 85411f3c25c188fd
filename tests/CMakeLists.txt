add_library(test_base INTERFACE)
target_include_directories(test_base INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/examples")
target_link_libraries(test_base INTERFACE etude_program Catch2::Catch2 yaml-cpp::yaml-cpp utf8proc::utf8proc)
target_compile_definitions(test_base INTERFACE "ETUDE_RCLONE=\"${ETUDE_RCLONE}\"" "ETUDE_CMAKE=\"${CMAKE_COMMAND}\""
  "ETUDE_FFMPEG=\"${ETUDE_FFMPEG}\"" "ETUDE_SOURCE_DIR=\"${PROJECT_SOURCE_DIR}\""
  "ETUDE_PROGRAM_DIR=\"${CMAKE_RUNTIME_OUTPUT_DIRECTORY}\"")

# The GPU's kernels, as C++ without LibTorch. The emulator answers the alignment sanitizer itself.
foreach(name IN ITEMS emulator sanitized_emulator)
  add_library(${name} OBJECT EXCLUDE_FROM_ALL emulator/emulator.cpp)
  target_include_directories(${name} PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
  target_link_libraries(${name} PRIVATE etude_program)
  target_compile_options(${name} PRIVATE -O1 -fsanitize=alignment)
endforeach()

# For scripts/sanitize.sh.
target_compile_options(sanitized_emulator PRIVATE -fsanitize=address -g1)
target_link_options(sanitized_emulator INTERFACE -fsanitize=address)
etude_add_program(etude-sanitized-tests test_base main.cpp cuda/kernel_check_test.cpp kernels/emulator_test.cpp
  kernels/operators_test.cpp loss/ctc_test.cpp loss/transducer_test.cpp)
target_link_libraries(etude-sanitized-tests PRIVATE sanitized_emulator)
set_target_properties(etude-sanitized-tests PROPERTIES EXCLUDE_FROM_ALL ON EXPORT_COMPILE_COMMANDS OFF)

file(GLOB sources CONFIGURE_DEPENDS */*_test.cpp)
if(NOT TARGET etude-asr)
  list(FILTER sources EXCLUDE REGEX "/tests/(asr|speech)/|/stored_runs_test|/ggml_test")
endif()
if(NOT TARGET etude-asr OR NOT TARGET Archive::archive OR NOT TARGET HDF5::hdf5)
  message(WARNING "The tests of indexed corpora are left out: they need libsndfile, libarchive and HDF5")
  list(FILTER sources EXCLUDE REGEX "/tests/corpus/|/recordings_test")
endif()
if(NOT TARGET Parquet::parquet)
  message(WARNING "The tests of Parquet files are left out: they need Arrow")
  list(FILTER sources EXCLUDE REGEX "/parquet_test.cpp$")
endif()
if(NOT TARGET FFmpeg::avformat OR NOT ETUDE_FFMPEG)
  message(WARNING "The tests of M4A, AAC and WebM are left out: they need FFmpeg's libraries, and its program in ETUDE_FFMPEG")
  list(FILTER sources EXCLUDE REGEX "/ffmpeg_test.cpp$")
endif()
if(NOT ETUDE_INSTALL)
  list(FILTER sources EXCLUDE REGEX "/package_test.cpp$")
endif()
if(NOT ETUDE_RCLONE)
  message(WARNING "The mirror's tests are left out: install rclone 1.65 or later, or name it in ETUDE_RCLONE")
  list(FILTER sources EXCLUDE REGEX "/(mirror|shared_mirror)_test.cpp$")
endif()
set(media_sources ${sources})
list(FILTER media_sources INCLUDE REGEX "/(parquet|ffmpeg)_test.cpp$")
list(FILTER sources EXCLUDE REGEX "/(parquet|ffmpeg)_test.cpp$")
etude_add_program(etude-tests test_base main.cpp many_processes.cpp ${sources})
target_link_libraries(etude-tests PRIVATE emulator "$<TARGET_NAME_IF_EXISTS:protozero::protozero>")
list(LENGTH sources count)
math(EXPR half "${count} / 2 + 2")
set_target_properties(etude-tests PROPERTIES UNITY_BUILD_BATCH_SIZE ${half})
add_dependencies(etude-tests etude-quickstart etude-tutorial)
if(TARGET etude-asr)
  add_dependencies(etude-tests etude-asr)
  target_link_libraries(etude-tests PRIVATE SndFile::sndfile utf8proc::utf8proc
    "$<TARGET_NAME_IF_EXISTS:SentencePiece::sentencepiece>" "$<TARGET_NAME_IF_EXISTS:Archive::archive>"
    "$<TARGET_NAME_IF_EXISTS:HDF5::hdf5>")
endif()

# The part of them that scripts/gpu.sh takes to another machine. It reads no file of the sources or of the build.
file(GLOB gpu_sources CONFIGURE_DEPENDS cuda/*_test.cpp kernels/operators_test.cpp loss/ctc_test.cpp loss/gpu_test.cpp
  loss/training_test.cpp loss/transducer_test.cpp optim/muon_test.cpp)
etude_add_program(etude-gpu-tests test_base main.cpp ${gpu_sources} parallel/sharding_test.cpp segment/graphed_test.cpp)
target_link_libraries(etude-gpu-tests PRIVATE emulator)
set_target_properties(etude-gpu-tests PROPERTIES EXCLUDE_FROM_ALL ON UNITY_BUILD_BATCH_SIZE 0 EXPORT_COMPILE_COMMANDS OFF)

include(Catch)
catch_discover_tests(etude-tests TEST_SPEC "~[torchscript programs]" PROPERTIES SKIP_RETURN_CODE 4)

# Arrow's and FFmpeg's libraries would make each start of etude-tests half as long again, so their tests are apart.
if(media_sources)
  etude_add_program(etude-media-tests test_base ${media_sources})
  target_link_libraries(etude-media-tests PRIVATE Catch2::Catch2WithMain SndFile::sndfile utf8proc::utf8proc Archive::archive HDF5::hdf5
    "$<TARGET_NAME_IF_EXISTS:Parquet::parquet>" "$<TARGET_NAME_IF_EXISTS:FFmpeg::avformat>")
  add_dependencies(etude-media-tests etude-asr)
  catch_discover_tests(etude-media-tests PROPERTIES SKIP_RETURN_CODE 4)
endif()

# A simulated GPU lasts for its process, so the tests that can use one run again in a few processes that have one.
foreach(shard RANGE 2)
  math(EXPR part "${shard} + 1")
  add_test(NAME "on a simulated GPU, part ${part}" COMMAND etude-tests "[simulated]"
    --order decl --shard-count 3 --shard-index ${shard})
  set_tests_properties("on a simulated GPU, part ${part}" PROPERTIES ENVIRONMENT ETUDE_TEST_DEVICE=simulated SKIP_RETURN_CODE 4 COST 50)
endforeach()

# These programs are outside the default build, so the tests build them.
if(TARGET etude-asr)
  add_test(NAME "the TorchScript programs build"
    COMMAND "${CMAKE_COMMAND}" --build "${PROJECT_BINARY_DIR}" --target etude-finetune etude-transcribe --parallel 1)
  set_tests_properties("the TorchScript programs build" PROPERTIES FIXTURES_SETUP torchscript RESOURCE_LOCK build_tree COST 100)
  catch_discover_tests(etude-tests TEST_SPEC "[torchscript programs]" PROPERTIES FIXTURES_REQUIRED torchscript)
endif()

find_program(ETUDE_PYTHON3 python3)
if(ETUDE_PYTHON3)
  add_test(NAME "the GPU script outlasts steps that crash or hang"
    COMMAND "${ETUDE_PYTHON3}" -B "${CMAKE_CURRENT_SOURCE_DIR}/gpu_script/runner_test.py")
  set_tests_properties("the GPU script outlasts steps that crash or hang" PROPERTIES COST 10) # it would wait alone at the end
  add_test(NAME "the wandb follower sends each row once"
    COMMAND "${ETUDE_PYTHON3}" -B "${CMAKE_CURRENT_SOURCE_DIR}/wandb/follow_test.py")
  add_test(NAME "the manual's links and quoted messages are real"
    COMMAND "${ETUDE_PYTHON3}" -B "${CMAKE_CURRENT_SOURCE_DIR}/docs/pages_test.py")
else()
  message(WARNING "The tests of the Python scripts are left out: they need python3")
endif()

add_subdirectory(compile_fail)
add_subdirectory(docs)
