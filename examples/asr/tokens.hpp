// The model's alphabet: the characters of the training transcripts.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "asr/text.hpp"

namespace asr {

class Tokens {
 public:
  static constexpr std::int64_t kBlank = 0;
  static constexpr std::int64_t kUnknown = 1;

  explicit Tokens(std::vector<std::string> symbols) : symbols_(std::move(symbols)) {
    for (std::int64_t id = 0; id < size(); ++id) {
      ids_[symbols_[id]] = id;
    }
  }

  static Tokens from(std::set<std::string> seen) {
    // The replacement character stands for any other, so that it counts as one character in the error rate.
    std::vector<std::string> symbols{"<blank>", "\uFFFD"};
    seen.erase(symbols[kUnknown]);
    symbols.insert(symbols.end(), seen.begin(), seen.end());
    return Tokens(std::move(symbols));
  }

  std::int64_t size() const { return std::ssize(symbols_); }
  const std::vector<std::string>& symbols() const { return symbols_; }
  bool has(const std::string& symbol) const { return ids_.contains(symbol); }

  std::vector<std::int64_t> encode(const std::string& text) const {
    std::vector<std::int64_t> ids;
    for (const std::string& character : characters_of(text)) {
      const auto found = ids_.find(character);
      ids.push_back(found == ids_.end() ? kUnknown : found->second);
    }
    return ids;
  }

  std::string decode(std::span<const std::int64_t> ids) const {
    std::string text;
    for (const std::int64_t id : ids) {
      text += symbols_.at(id);
    }
    return normalised(text);
  }

  /// The text of a CTC path, which has one token per frame: repeats merge, and then blanks go.
  std::string decode_path(std::span<const std::int64_t> path) const {
    std::vector<std::int64_t> ids(path.begin(), path.end());
    ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
    std::erase(ids, kBlank);
    return decode(ids);
  }

 private:
  std::vector<std::string> symbols_;
  std::map<std::string, std::int64_t> ids_;
};

}  // namespace asr
