// A run's front end and tokenizer, with the files that they were made from.
#pragma once

#include <nlohmann/json.hpp>

#include "asr/run_folder.hpp"
#include "etude/speech/processor.hpp"

namespace asr {

struct RunProcessor {
  etude::Processor parts;
  /// The files that give the features and the tokens their meaning, under their names in a model's folder.
  Files files{};
  /// Those names in the place of a config's keys, as in `{"frontend_conf": {"cmvn_file": "am.mvn"}}`.
  nlohmann::json file_keys = nlohmann::json::object();

  const etude::Tokenizer& tokenizer() const { return *parts.tokenizer(); }
};

}  // namespace asr
