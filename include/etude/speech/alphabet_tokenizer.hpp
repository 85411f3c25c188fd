// Tokens that are the characters of the training transcripts.
#pragma once

#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "etude/speech/detail/vocabulary.hpp"
#include "etude/speech/text.hpp"
#include "etude/speech/tokenizer.hpp"

namespace etude {

/// One token for each character, the space too. By default the first two tokens are `kBlank` and `kUnknown`.
class AlphabetTokenizer : public Tokenizer {
 public:
  /// CTC's blank.
  static constexpr std::int64_t kBlank = 0;
  /// The token for a character outside the alphabet.
  static constexpr std::int64_t kUnknown = 1;

  /// `symbols` has each token's text at the place of its number. `unknown` stands for any other character.
  explicit AlphabetTokenizer(std::vector<std::string> symbols, std::int64_t unknown = kUnknown)
      : symbols_(std::move(symbols)), unknown_(unknown) {
    for (std::int64_t id = 0; id < std::ssize(symbols_); ++id) {
      ids_[symbols_[id]] = id;
    }
  }

  /// Puts the blank and the unknown token before the characters.
  static AlphabetTokenizer from(std::set<std::string> characters) {
    // The replacement character stands for any other, so that it counts as one character in the error rate.
    std::vector<std::string> symbols{"<blank>", "\uFFFD"};
    characters.erase(symbols[kUnknown]);
    symbols.insert(symbols.end(), characters.begin(), characters.end());
    return AlphabetTokenizer(std::move(symbols));
  }

  std::int64_t size() const override { return std::ssize(symbols_); }
  std::optional<std::int64_t> unknown_id() const override { return unknown_; }
  TokenIds encode(const std::string& text) const override {
    TokenIds ids;
    for (const std::string& character : split_characters(text)) {
      const auto found = ids_.find(character);
      ids.push_back(found == ids_.end() ? unknown_ : found->second);
    }
    return ids;
  }

  std::string decode(std::span<const std::int64_t> ids) const override {
    std::string text;
    for (const std::int64_t id : ids) {
      text += symbols_[detail::checked_id(id, size())];
    }
    return collapse_spaces(text);
  }

  /// Each token's text, by its number.
  const std::vector<std::string>& symbols() const { return symbols_; }
  /// Whether a token has this text.
  bool has(const std::string& symbol) const { return ids_.contains(symbol); }

 private:
  std::vector<std::string> symbols_;
  std::int64_t unknown_;
  std::map<std::string, std::int64_t> ids_;
};

}  // namespace etude
