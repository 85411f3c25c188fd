// The definitions for etude/speech/alphabet_tokenizer.hpp.
#pragma once

#include <utility>

#include "etude/speech/alphabet_tokenizer.hpp"
#include "etude/speech/text.hpp"

namespace etude {

inline AlphabetTokenizer::AlphabetTokenizer(std::vector<std::string> symbols) : symbols_(std::move(symbols)) {
  for (std::int64_t id = 0; id < std::ssize(symbols_); ++id) {
    ids_[symbols_[id]] = id;
  }
}

inline AlphabetTokenizer AlphabetTokenizer::from(std::set<std::string> characters) {
  // The replacement character stands for any other, so that it counts as one character in the error rate.
  std::vector<std::string> symbols{"<blank>", "\uFFFD"};
  characters.erase(symbols[kUnknown]);
  symbols.insert(symbols.end(), characters.begin(), characters.end());
  return AlphabetTokenizer(std::move(symbols));
}

inline TokenIds AlphabetTokenizer::encode(const std::string& text) const {
  TokenIds ids;
  for (const std::string& character : split_characters(text)) {
    const auto found = ids_.find(character);
    ids.push_back(found == ids_.end() ? kUnknown : found->second);
  }
  return ids;
}

inline std::string AlphabetTokenizer::decode(std::span<const std::int64_t> ids) const {
  std::string text;
  for (const std::int64_t id : ids) {
    text += symbols_[detail::checked_id(id, size())];
  }
  return collapse_spaces(text);
}

}  // namespace etude
