// Transcripts as words and characters, and error rates over them.
#pragma once

#include <c10/util/StringUtil.h>

#include <cstddef>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "etude/core/detail/utf8.hpp"
#include "etude/core/edit_distance.hpp"

namespace etude {

/// The parts between ASCII white space.
inline std::vector<std::string> split_words(const std::string& text) {
  std::vector<std::string> words;
  std::istringstream in(text);
  for (std::string word; in >> word;) {
    words.push_back(word);
  }
  return words;
}

/// The words, with one space between each two.
inline std::string collapse_spaces(const std::string& text) { return c10::Join(" ", split_words(text)); }

/// The UTF-8 characters of `collapse_spaces(text)`, spaces included.
inline std::vector<std::string> split_characters(const std::string& text) {
  std::vector<std::string> characters;
  const std::string collapsed = collapse_spaces(text);
  for (std::string_view rest = collapsed; !rest.empty();) {
    characters.emplace_back(detail::take_character(rest).bytes);
  }
  return characters;
}

/// Edit distances, and the lengths of the references that the error rates divide by.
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
  void add(const std::string& reference, const std::string& hypothesis) {
    character_errors += edit_distance(split_characters(reference), split_characters(hypothesis));
    characters += split_characters(reference).size();
    word_errors += edit_distance(split_words(reference), split_words(hypothesis));
    words += split_words(reference).size();
  }

  /// The character error rate, in percent. Spaces count as characters.
  double cer() const { return 100 * static_cast<double>(character_errors) / static_cast<double>(characters); }
  /// The word error rate, in percent.
  double wer() const { return 100 * static_cast<double>(word_errors) / static_cast<double>(words); }
};

}  // namespace etude
