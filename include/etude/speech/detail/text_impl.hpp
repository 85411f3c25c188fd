// The definitions for etude/speech/text.hpp.
#pragma once

#include <sstream>

#include "etude/core/detail/utf8.hpp"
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
  const std::string collapsed = collapse_spaces(text);
  for (std::string_view rest = collapsed; !rest.empty();) {
    characters.emplace_back(detail::take_character(rest).bytes);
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
