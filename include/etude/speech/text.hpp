// Transcripts as words and characters, and error rates over them.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace etude {

/// The parts between ASCII white space.
inline std::vector<std::string> split_words(const std::string& text);

/// The words, with one space between each two.
inline std::string collapse_spaces(const std::string& text);

/// The UTF-8 characters of that, spaces included.
inline std::vector<std::string> split_characters(const std::string& text);

/// Edit distances, and the lengths of the references that they are shares of.
struct ErrorCounts {
  /// The edit distance in characters.
  std::size_t character_errors = 0;
  /// The references' characters.
  std::size_t characters = 0;
  /// The edit distance in words.
  std::size_t word_errors = 0;
  /// The references' words.
  std::size_t words = 0;

  /// Counts one utterance.
  void add(const std::string& reference, const std::string& hypothesis);

  /// The character error rate, in percent. It counts spaces.
  double cer() const { return 100 * static_cast<double>(character_errors) / static_cast<double>(characters); }
  /// The word error rate, in percent.
  double wer() const { return 100 * static_cast<double>(word_errors) / static_cast<double>(words); }
};

}  // namespace etude

#include "etude/speech/detail/text_impl.hpp"
