// The interface that turns a transcript into a model's targets, and the model's output into text.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "etude/core/error.hpp"

namespace etude {

/// A transcript's tokens, by their numbers.
using TokenIds = std::vector<std::int64_t>;

/// The tokens of a CTC path, which has one token for each frame: repeats merge, and then blanks go.
inline TokenIds merge_ctc_path(std::span<const std::int64_t> path, std::int64_t blank = 0) {
  TokenIds ids(path.begin(), path.end());
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  std::erase(ids, blank);
  return ids;
}

/// A loader's workers call a tokenizer from several threads at once.
class Tokenizer {
 public:
  virtual ~Tokenizer() = default;

  /// One more than the highest number of a token.
  virtual std::int64_t size() const = 0;
  /// The token that stands for text that the other tokens cannot spell, if there is one.
  virtual std::optional<std::int64_t> unknown_id() const = 0;

  /// The tokens of a UTF-8 text, with none added around them.
  virtual TokenIds encode(const std::string& text) const = 0;
  /// The text of some tokens. A number that is no token's is an InputError.
  virtual std::string decode(std::span<const std::int64_t> ids) const = 0;

  /// A transcript in the case and the spacing that `decode` gives, to score against. Unknown characters are kept.
  virtual std::string normalize(const std::string& text) const { return text; }

  /// The text as the tokenizer's toolkit writes a decoder's result, if that is not as `decode` writes it.
  virtual std::string decode_sentence(std::span<const std::int64_t> ids) const { return decode(ids); }

  /// The text of a CTC path.
  std::string decode_ctc(std::span<const std::int64_t> path, std::int64_t blank = 0) const {
    return decode(merge_ctc_path(path, blank));
  }

  /// The number of a text that is one known token.
  std::optional<std::int64_t> token_of(const std::string& text) const {
    const TokenIds ids = encode(text);
    return ids.size() == 1 && ids.front() != unknown_id() ? std::optional(ids.front()) : std::nullopt;
  }
};

}  // namespace etude
