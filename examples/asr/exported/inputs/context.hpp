// What each kind of further inputs is made from.
#pragma once

#include "asr/exported/model.hpp"
#include "etude/speech/dataset_options.hpp"

namespace asr {

struct InputContext {
  const ExportedModel& model;
  const etude::Tokenizer& tokenizer;
  /// The run's keys that nothing else has read. It lives only while the config is read.
  etude::Section& dataset_conf;
};

}  // namespace asr
