// Tokens that are found in a text as they are written, before the rest of the text is split.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "etude/speech/detail/code_points.hpp"

namespace etude::detail {

class AddedTokens {
 public:
  struct Token {
    std::u32string text{};
    std::int64_t id = 0;
    /// Whether the token absorbs the white space before it, and after it.
    bool lstrip = false;
    bool rstrip = false;
    IsSpace is_space = is_python_space;
  };

  /// One of the tokens, or the text between two.
  struct Part {
    std::u32string_view text{};
    std::optional<std::int64_t> id{};
  };

  /// The token takes the place of an earlier token with the same text.
  void add(Token token) {
    if (token.text.empty()) {
      return;
    }
    std::vector<Token>& rivals = by_first_[token.text.front()];
    const auto place = std::ranges::find_if(rivals, [&](const Token& t) { return t.text.size() <= token.text.size(); });
    rivals.insert(place, std::move(token));
  }

  /// The leftmost token wins, and of the tokens that start there the longest. No part is empty.
  std::vector<Part> split(std::u32string_view text) const {
    std::vector<Part> parts;
    for (std::size_t place = 0; place < text.size(); ++place) {
      while (const Token* token = match(text.substr(place))) {
        if (const auto before = token->lstrip ? rstrip(text.substr(0, place), token->is_space) : text.substr(0, place);
            !before.empty()) {
          parts.push_back({.text = before});
        }
        parts.push_back({.text = token->text, .id = token->id});
        text.remove_prefix(place + token->text.size());
        text = token->rstrip ? lstrip(text, token->is_space) : text;
        place = 0;
      }
    }
    if (!text.empty()) {
      parts.push_back({.text = text});
    }
    return parts;
  }

 private:
  const Token* match(std::u32string_view text) const {
    if (const auto rivals = text.empty() ? by_first_.end() : by_first_.find(text.front()); rivals != by_first_.end()) {
      const auto found = std::ranges::find_if(rivals->second, [&](const Token& t) { return text.starts_with(t.text); });
      return found != rivals->second.end() ? &*found : nullptr;
    }
    return nullptr;
  }

  std::map<char32_t, std::vector<Token>> by_first_;  // the longest first
};

}  // namespace etude::detail
