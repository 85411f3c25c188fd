// The form in which transcripts are scored, and when a word error rate means anything.
#pragma once

#include <functional>
#include <string>

#include "etude/speech/text.hpp"

namespace asr {

inline constexpr const char* kIgnoreCaseKey = "ignore_case_and_punctuation";
inline constexpr const char* kIgnoresCase = "the error rates ignore case and punctuation";

/// Brings a transcript to the form that a model writes.
using Normalize = std::function<std::string(const std::string&)>;

/// Whether the model's form drops the spaces between this transcript's words. WER would then count wrong sentences.
inline bool joins_words(const std::string& transcript, const Normalize& normalize) {
  const auto words = [&](const std::string& text) { return etude::scored_words(normalize(text)).size(); };
  std::size_t apart = 0;
  for (const std::string& word : etude::split_words(transcript)) {
    apart += words(word);
  }
  return words(transcript) < apart;
}

}  // namespace asr
