// Transcripts as words and characters, and error rates over them.
#pragma once

#include <cstdint>
#include <sstream>
#include <string>
#include <vector>

#include "etude/core/edit_distance.hpp"

namespace asr {

inline std::vector<std::string> words_of(const std::string& text) {
  std::vector<std::string> words;
  std::istringstream in(text);
  for (std::string word; in >> word;) {
    words.push_back(word);
  }
  return words;
}

/// The words, with one space between each two.
inline std::string normalised(const std::string& text) {
  std::string result;
  for (const std::string& word : words_of(text)) {
    result += (result.empty() ? "" : " ") + word;
  }
  return result;
}

/// The UTF-8 characters of the normalised text, spaces included.
inline std::vector<std::string> characters_of(const std::string& text) {
  std::vector<std::string> characters;
  for (const char byte : normalised(text)) {
    const bool continues = !characters.empty() && (static_cast<unsigned char>(byte) & 0xc0U) == 0x80;
    (continues ? characters.back() : characters.emplace_back()) += byte;
  }
  return characters;
}

/// Edit distances, and the lengths of the references that they are shares of.
struct Errors {
  std::size_t character_errors = 0;
  std::size_t characters = 0;
  std::size_t word_errors = 0;
  std::size_t words = 0;

  void add(const std::string& reference, const std::string& hypothesis) {
    character_errors += etude::edit_distance(characters_of(reference), characters_of(hypothesis));
    characters += characters_of(reference).size();
    word_errors += etude::edit_distance(words_of(reference), words_of(hypothesis));
    words += words_of(reference).size();
  }

  /// In percent.
  double cer() const { return 100 * static_cast<double>(character_errors) / static_cast<double>(characters); }
  double wer() const { return 100 * static_cast<double>(word_errors) / static_cast<double>(words); }
};

}  // namespace asr
