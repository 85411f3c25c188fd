# The demo: get speech, train on it, and decode the test set. Run as a script, with ASR (the program) and WORK (a folder).
cmake_minimum_required(VERSION 3.25)
include("${CMAKE_CURRENT_LIST_DIR}/Synthesise.cmake")

set(an4_commit b567d132)
set(an4_repository "https://github.com/cmusphinx/an4")
if(DEFINED ENV{ETUDE_AN4_REPOSITORY})
  set(an4_repository "$ENV{ETUDE_AN4_REPOSITORY}")
endif()

# Clones AN4 into `folder`, or says why not and leaves no folder.
function(clone_an4 folder)
  message("Fetching AN4 from ${an4_repository}")
  set(ENV{GIT_TERMINAL_PROMPT} 0)
  file(REMOVE_RECURSE "${folder}.part")
  execute_process(
    COMMAND git -c http.lowSpeedLimit=1000 -c http.lowSpeedTime=20
      clone --quiet --no-checkout -- "${an4_repository}" "${folder}.part"
    RESULT_VARIABLE failed ERROR_VARIABLE reason TIMEOUT 600)
  if(NOT failed)
    execute_process(COMMAND git -C "${folder}.part" checkout --quiet ${an4_commit}
      RESULT_VARIABLE failed ERROR_VARIABLE reason)
  endif()
  if(failed)
    string(STRIP "${reason} (${failed})" reason)
    message("AN4 could not be fetched: ${reason}")
  else()
    file(RENAME "${folder}.part" "${folder}")
  endif()
endfunction()

file(MAKE_DIRECTORY "${WORK}")
set(label "AN4's test set")
if(NOT "$ENV{ETUDE_AN4_DIR}" STREQUAL "")
  set(corpus "$ENV{ETUDE_AN4_DIR}")
  if(NOT EXISTS "${corpus}/etc/an4_train.fileids")
    message(FATAL_ERROR "ETUDE_AN4_DIR is ${corpus}, which has no etc/an4_train.fileids. Name a copy of AN4, or unset it.")
  endif()
else()
  set(corpus "${WORK}/an4")
  if(NOT EXISTS "${corpus}")
    clone_an4("${corpus}")
  endif()
  if(NOT EXISTS "${corpus}")
    message("Training on SYNTHETIC speech instead. For real speech, set ETUDE_AN4_DIR to a copy of AN4.")
    set(corpus "${WORK}/synthetic")
    set(label "SYNTHETIC speech from flite, in the training voices; this says nothing about real speech")
    synthesise_corpus("${corpus}")
    set(epochs 24) # four voices take less learning than AN4's
  endif()
endif()

if(NOT "$ENV{ETUDE_DEMO_EPOCHS}" STREQUAL "")
  if(NOT "$ENV{ETUDE_DEMO_EPOCHS}" MATCHES "^([5-9]|[1-9][0-9]+)$")
    message(FATAL_ERROR "ETUDE_DEMO_EPOCHS is $ENV{ETUDE_DEMO_EPOCHS}. Give a whole number of at least 5, or unset it.")
  endif()
  set(epochs "$ENV{ETUDE_DEMO_EPOCHS}")
endif()

file(REMOVE_RECURSE "${WORK}/exp")
execute_process(COMMAND "${ASR}" prepare an4 "${corpus}" "${WORK}/data" COMMAND_ERROR_IS_FATAL ANY)
set(train "${ASR}" train --config "${CMAKE_CURRENT_LIST_DIR}/../conf/an4.yaml" "++output_dir=${WORK}/exp"
  "++train_data_set_list=${WORK}/data/train.jsonl" "++valid_data_set_list=${WORK}/data/dev.jsonl")

# The recipe's schedule is for its own epochs of AN4. Any other run gets one for the batches that a dry run counts.
if(DEFINED epochs)
  execute_process(COMMAND ${train} --dry-run OUTPUT_VARIABLE report COMMAND_ERROR_IS_FATAL ANY)
  if(NOT report MATCHES "training: [^\n]* ([0-9]+) batches")
    message(FATAL_ERROR "The dry run did not give the number of batches:\n${report}")
  endif()
  math(EXPR total "${epochs} * ${CMAKE_MATCH_1}")
  math(EXPR warmup "${total} / 15")
  list(APPEND train "++train_conf.max_epoch=${epochs}" "++scheduler_conf.total_steps=${total}"
    "++scheduler_conf.warmup_steps=${warmup}")
endif()
execute_process(COMMAND ${train} COMMAND_ERROR_IS_FATAL ANY)

message("\nDecoding ${label}, with the recommended weights and an n-gram model of the training transcripts:")
execute_process(
  COMMAND "${ASR}" decode --model-dir "${WORK}/exp" --lm "${WORK}/data/train.jsonl" --show 6
    "${WORK}/data/test.jsonl"
  COMMAND_ERROR_IS_FATAL ANY)
