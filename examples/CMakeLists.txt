add_library(example_base INTERFACE)
target_include_directories(example_base INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(example_base INTERFACE yaml-cpp::yaml-cpp CLI11::CLI11)

etude_add_program(etude-quickstart example_base HEADER_ONLY quickstart/quickstart.cpp)
etude_add_program(etude-tutorial example_base tutorial/tutorial.cpp)

etude_add_program(etude-bench example_base OPTIMISED bench/main.cpp bench/kernels/kernels.cpp bench/launches/launches.cpp bench/losses.cpp
  bench/manifests.cpp bench/overhead.cpp bench/ranks.cpp bench/recipes/recipes.cpp bench/recipes/worker.cpp bench/saves.cpp bench/steps.cpp bench/worker.cpp)
set_target_properties(etude-bench PROPERTIES UNITY_BUILD_BATCH_SIZE 0 EXCLUDE_FROM_ALL ON)
target_link_libraries(etude-bench PRIVATE utf8proc::utf8proc)
target_compile_definitions(etude-bench PRIVATE "ETUDE_PEERS_SCRIPT=\"${CMAKE_CURRENT_SOURCE_DIR}/bench/peers.py\"")

configure_file(wandb/follow.py "${PROJECT_BINARY_DIR}/share/etude/follow.py" COPYONLY)

if(TARGET SndFile::sndfile)
  add_executable(etude-asr asr/main.cpp asr/convert.cpp asr/decode.cpp asr/index.cpp asr/inspect.cpp asr/prepare.cpp asr/report.cpp asr/train.cpp)
  set_target_properties(etude-asr PROPERTIES UNITY_BUILD ON)
  target_compile_options(etude-asr PRIVATE "${etude_lightly_optimised}")
  target_include_directories(etude-asr PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
  target_link_libraries(etude-asr PRIVATE etude_program etude::compiled yaml-cpp::yaml-cpp CLI11::CLI11 SndFile::sndfile
    utf8proc::utf8proc)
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
  if(TARGET Parquet::parquet)
    target_link_libraries(etude-asr PRIVATE Parquet::parquet)
  else()
    message(STATUS "etude-asr will not read Parquet files: for those, add Arrow's libparquet to CMAKE_PREFIX_PATH")
  endif()
  if(TARGET FFmpeg::avformat)
    target_link_libraries(etude-asr PRIVATE FFmpeg::avformat)
  else()
    message(STATUS "etude-asr will not read M4A, AAC or WebM: for those, add FFmpeg's libraries to CMAKE_PREFIX_PATH")
  endif()
  target_link_libraries(etude-asr PRIVATE "$<TARGET_NAME_IF_EXISTS:HDF5::hdf5>" "$<TARGET_NAME_IF_EXISTS:protozero::protozero>")

  etude_add_program(etude-finetune example_base torchscript/finetune.cpp)
  etude_add_program(etude-transcribe example_base torchscript/transcribe.cpp)
  target_link_libraries(etude-finetune PRIVATE SndFile::sndfile)
  target_link_libraries(etude-transcribe PRIVATE SndFile::sndfile)
  set_target_properties(etude-finetune etude-transcribe PROPERTIES EXCLUDE_FROM_ALL ON)
  etude_add_program(etude-service example_base OPTIMISED service/service.cpp)
  target_link_libraries(etude-service PRIVATE SndFile::sndfile utf8proc::utf8proc)
  set_target_properties(etude-service PROPERTIES EXCLUDE_FROM_ALL ON)
  add_custom_target(demo
    COMMAND "${CMAKE_COMMAND}" "-DASR=$<TARGET_FILE:etude-asr>" "-DWORK=${PROJECT_BINARY_DIR}/demo"
      -P "${CMAKE_CURRENT_SOURCE_DIR}/asr/demo/Demo.cmake"
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
    DEPENDS etude-asr
    USES_TERMINAL VERBATIM)
endif()
