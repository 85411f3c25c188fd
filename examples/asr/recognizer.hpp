// What `etude-asr decode` needs of a kind of model.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "asr/commands.hpp"
#include "asr/preflight.hpp"
#include "asr/scores.hpp"
#include "etude/speech/transcribe.hpp"

namespace asr {

/// A trained model. The functions own it.
struct Recognizer {
  std::function<void(std::span<const etude::Utterance>, const etude::TranscriptCallback&)> transcribe;
  Normalize normalize;
  bool ignores_case_and_punctuation = false;
  std::function<UnknownTokens(const std::vector<etude::Utterance>&)> unknown_in;
};

inline void require_no_lm(const SearchOptions& options, const std::string& model) {
  if (!options.lm.empty()) {
    throw etude::InputError("--lm is for etude-asr's own CTC model, and this is " + model + ": decode without it");
  }
}

}  // namespace asr
