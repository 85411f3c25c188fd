// The definitions for etude/speech/text.hpp.
#pragma once

#include <sstream>

#include "etude/core/edit_distance.hpp"
#include "etude/speech/text.hpp"

namespace etude {

inline std::vector<std::string> split_words(const std::string& text) {
  std::vector<std::string> words;
  std::istringstream in(text);
  for (std::string word; in >> word;) {
    words.push_back(word);
  }
  return words;
}

inline std::string collapse_spaces(const std::string& text) {
  std::string result;
  for (const std::string& word : split_words(text)) {
    result += (result.empty() ? "" : " ") + word;
  }
  return result;
}

inline std::vector<std::string> split_characters(const std::string& text) {
  std::vector<std::string> characters;
  for (const char byte : collapse_spaces(text)) {
    const bool continues = !characters.empty() && (static_cast<unsigned char>(byte) & 0xc0U) == 0x80;
    (continues ? characters.back() : characters.emplace_back()) += byte;
  }
  return characters;
}

inline void ErrorCounts::add(const std::string& reference, const std::string& hypothesis) {
  character_errors += edit_distance(split_characters(reference), split_characters(hypothesis));
  characters += split_characters(reference).size();
  word_errors += edit_distance(split_words(reference), split_words(hypothesis));
  words += split_words(reference).size();
}

}  // namespace etude
