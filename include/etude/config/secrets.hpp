// Keeps passwords, keys and tokens out of what is saved or printed. etude-export tells a secret by the same names.
#pragma once

#include <algorithm>
#include <cctype>
#include <initializer_list>
#include <iterator>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "etude/core/detail/text.hpp"

namespace etude {
namespace detail {

inline bool is_secret_name(const std::string& name) {
  std::string letters;
  std::string words = "_";
  for (const unsigned char character : name) {
    const auto lower = static_cast<char>(std::tolower(character));
    if (std::isalnum(character) != 0) {
      letters += lower;
    }
    words += std::isalnum(character) != 0 ? lower : '_';
  }
  for (const char* word : {"unk",       "pad",     "bos",   "eos", "sos",   "sep",   "cls", "mask", "blank", "space",
                           "delimiter", "special", "start", "end", "audio", "image", "max", "min",  "num",   "per"}) {
    if (words.ends_with(concat("_", word, "_token"))) {
      return false;
    }
  }
  const std::initializer_list<const char*> endings{
      "token",      "secret",      "secrets",       "password",  "passwd",    "passphrase",
      "credential", "credentials", "authorization", "apikey",    "accesskey", "accesskeyid",
      "accountkey", "authkey",     "privatekey",    "secretkey", "sshkey",    "wandbkey"};
  return std::ranges::any_of(endings, [&](const char* ending) { return letters.ends_with(ending); });
}

/// By the ending of any part of a dotted key, in any case. A tokenizer's token, such as "unk_token", is no secret.
inline bool is_secret(const std::string& key) { return std::ranges::any_of(split(key, '.'), is_secret_name); }

}  // namespace detail

/// The values without tokens, passwords and access keys, at any depth. A switch is never a secret.
inline nlohmann::json without_secrets(nlohmann::json values) {
  for (auto item = values.begin(); values.is_structured() && item != values.end();) {
    *item = without_secrets(std::move(*item));
    const bool secret = values.is_object() && !item->is_boolean() && detail::is_secret(item.key());
    item = secret ? values.erase(item) : std::next(item);
  }
  return values;
}

/// A command-line argument, or a message that quotes one, with "..." in place of all that follows a secret's key.
inline std::string cut_at_secret(const std::string& text) {
  constexpr const char* separators = "=:,{}[] \t\n";
  for (std::size_t start = 0, end = text.find_first_of(separators); end != std::string::npos;
       start = end + 1, end = text.find_first_of(separators, start)) {
    const std::string key = text.substr(start, end - start);
    // A misspelt key's value is as secret as the right one's.
    const bool secret = detail::is_secret(key) || key.find("wandb_t") != std::string::npos;
    if (secret && std::string_view("=: ").find(text[end]) != std::string_view::npos) {
      return text.substr(0, end + 1) + "...";
    }
  }
  return text;
}

}  // namespace etude
