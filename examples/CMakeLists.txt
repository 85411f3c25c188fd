target_include_directories(etude_base PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(etude_base PUBLIC yaml-cpp::yaml-cpp CLI11::CLI11)

etude_add_program(etude-quickstart etude_base HEADER_ONLY quickstart/quickstart.cpp)
etude_add_program(etude-tutorial etude_base tutorial/tutorial.cpp)
# These and the TorchScript programs spend their time inside LibTorch. -Og compiles sooner, with the same precompiled header.
set(light "$<$<AND:$<CONFIG:Release>,$<CXX_COMPILER_ID:GNU>>:-Og>")
set_source_files_properties(quickstart/quickstart.cpp tutorial/tutorial.cpp torchscript/finetune.cpp torchscript/transcribe.cpp
  PROPERTIES COMPILE_OPTIONS "${light}")

etude_add_program(etude-bench etude_base bench/main.cpp bench/losses.cpp bench/manifests.cpp bench/overhead.cpp
  bench/ranks.cpp bench/recipes/recipes.cpp bench/recipes/worker.cpp bench/saves.cpp bench/steps.cpp bench/worker.cpp)
set_target_properties(etude-bench PROPERTIES UNITY_BUILD_BATCH_SIZE 0 EXCLUDE_FROM_ALL ON)
target_compile_definitions(etude-bench PRIVATE "ETUDE_PEERS_SCRIPT=\"${CMAKE_CURRENT_SOURCE_DIR}/bench/peers.py\"")

configure_file(wandb/follow.py "${PROJECT_BINARY_DIR}/share/etude/follow.py" COPYONLY)

if(TARGET SndFile::sndfile)
  etude_add_program(etude-asr etude_base asr/main.cpp asr/decode.cpp asr/index.cpp asr/inspect.cpp asr/prepare.cpp
    asr/report.cpp asr/train.cpp)
  # Two units, which compile side by side. The first has the work on each batch, and the second only waits for files.
  set_target_properties(etude-asr PROPERTIES UNITY_BUILD_MODE GROUP)
  set_source_files_properties(asr/decode.cpp asr/train.cpp PROPERTIES UNITY_GROUP models)
  set_source_files_properties(asr/main.cpp asr/index.cpp asr/inspect.cpp asr/prepare.cpp asr/report.cpp
    PROPERTIES UNITY_GROUP tools)
  target_compile_options(etude-asr PRIVATE "$<$<CONFIG:Release>:-O1>")
  target_link_libraries(etude-asr PRIVATE SndFile::sndfile utf8proc::utf8proc)
  if(TARGET SentencePiece::sentencepiece)
    target_link_libraries(etude-asr PRIVATE SentencePiece::sentencepiece)
  else()
    message(STATUS "etude-asr will not read SentencePiece models: for those, add that library to CMAKE_PREFIX_PATH")
  endif()
  if(TARGET Archive::archive)
    target_link_libraries(etude-asr PRIVATE Archive::archive)
    target_sources(etude-bench PRIVATE bench/corpora.cpp)
    target_link_libraries(etude-bench PRIVATE Archive::archive SndFile::sndfile)
  else()
    message(STATUS "etude-asr will not read shards: for those, add libarchive to CMAKE_PREFIX_PATH")
  endif()
  target_link_libraries(etude-asr PRIVATE "$<TARGET_NAME_IF_EXISTS:HDF5::hdf5>")

  etude_add_program(etude-finetune etude_base torchscript/finetune.cpp)
  etude_add_program(etude-transcribe etude_base torchscript/transcribe.cpp)
  target_link_libraries(etude-finetune PRIVATE SndFile::sndfile)
  target_link_libraries(etude-transcribe PRIVATE SndFile::sndfile)
  set_target_properties(etude-finetune etude-transcribe PROPERTIES EXCLUDE_FROM_ALL ON)
  add_custom_target(demo
    COMMAND "${CMAKE_COMMAND}" "-DASR=$<TARGET_FILE:etude-asr>" "-DWORK=${PROJECT_BINARY_DIR}/demo"
      -P "${CMAKE_CURRENT_SOURCE_DIR}/asr/demo/Demo.cmake"
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
    DEPENDS etude-asr
    USES_TERMINAL VERBATIM)
endif()
