// Tokens that are the characters of the training transcripts.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "etude/speech/tokenizer.hpp"

namespace etude {

/// One token for each character, the space too. The first two are CTC's blank, and the one for any other character.
class AlphabetTokenizer : public Tokenizer {
 public:
  /// CTC's blank.
  static constexpr std::int64_t kBlank = 0;
  /// What a character outside the alphabet becomes.
  static constexpr std::int64_t kUnknown = 1;

  /// `symbols` starts with those two.
  explicit AlphabetTokenizer(std::vector<std::string> symbols);

  /// Puts those two before the characters.
  static AlphabetTokenizer from(std::set<std::string> characters);

  std::int64_t size() const override { return std::ssize(symbols_); }
  std::optional<std::int64_t> unknown_id() const override { return kUnknown; }
  TokenIds encode(const std::string& text) const override;
  std::string decode(std::span<const std::int64_t> ids) const override;

  /// Each token's text, by its number.
  const std::vector<std::string>& symbols() const { return symbols_; }
  /// Whether it is one of them.
  bool has(const std::string& symbol) const { return ids_.contains(symbol); }

 private:
  std::vector<std::string> symbols_;
  std::map<std::string, std::int64_t> ids_;
};

}  // namespace etude

#include "etude/speech/detail/alphabet_tokenizer_impl.hpp"
