// Keeps passwords, keys and tokens out of what is saved or printed.
#pragma once

#include <iterator>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>

#include "etude/config/detail/secret_names.hpp"

namespace etude {

/// The values without tokens, passwords and access keys, at any depth. A switch is never a secret.
inline nlohmann::json without_secrets(nlohmann::json values) {
  for (auto item = values.begin(); values.is_structured() && item != values.end();) {
    *item = without_secrets(std::move(*item));
    const bool secret = values.is_object() && !item->is_boolean() && detail::is_secret(item.key());
    item = secret ? values.erase(item) : std::next(item);
  }
  return values;
}

/// A command-line argument, or a message that quotes an argument, with "..." in place of all that follows a secret's
/// key.
inline std::string cut_at_secret(const std::string& text) {
  constexpr const char* separators = "=:,{}[] \t\n";
  for (std::size_t start = 0, end = text.find_first_of(separators); end != std::string::npos;
       start = end + 1, end = text.find_first_of(separators, start)) {
    const std::string key = text.substr(start, end - start);
    // A misspelt key's value is as secret as the right key's.
    const bool secret = detail::is_secret(key) || key.find("wandb_t") != std::string::npos;
    if (secret && std::string_view("=: ").find(text[end]) != std::string_view::npos) {
      return text.substr(0, end + 1) + "...";
    }
  }
  return text;
}

}  // namespace etude
