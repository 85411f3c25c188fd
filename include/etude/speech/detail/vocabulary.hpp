// Tokens by their text and by their number.
#pragma once

#include <algorithm>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "etude/core/error.hpp"

namespace etude::detail {

inline std::size_t checked_id(std::int64_t id, std::int64_t size) {
  if (id < 0 || id >= size) {
    throw InputError(
        concat("there is no token ", id, " among ", size, ": use the tokenizer that the model was made for"));
  }
  return id;
}

class Vocabulary {
 public:
  void add(const std::string& token, std::int64_t id) {
    constexpr std::int64_t most = 1 << 22;
    if (id < 0 || id >= most) {
      throw InputError(
          concat("the token '", token, "' has the number ", id, ": number the tokens from 0 to ", most - 1));
    }
    ids_[token] = id;
    tokens_.resize(std::max(size(), id + 1));
    tokens_[id] = token;
  }

  /// Adds a JSON object from tokens to their numbers.
  void add_all(const nlohmann::json& numbers) {
    if (!numbers.is_object()) {
      throw InputError(
          "the vocabulary is not an object that gives each token's number: check that this is the right file");
    }
    for (const auto& [token, id] : numbers.items()) {
      if (!id.is_number_integer()) {
        throw InputError("the token '" + token + "' has no whole number: give it one");
      }
      add(token, id.get<std::int64_t>());
    }
  }

  std::int64_t size() const { return std::ssize(tokens_); }

  std::optional<std::int64_t> find(const std::string& token) const {
    const auto found = ids_.find(token);
    return found == ids_.end() ? std::nullopt : std::optional(found->second);
  }

  /// Empty for a number that the vocabulary leaves out.
  const std::string& operator[](std::int64_t id) const { return tokens_[checked_id(id, size())]; }

 private:
  std::unordered_map<std::string, std::int64_t> ids_;
  std::vector<std::string> tokens_;
};

}  // namespace etude::detail
