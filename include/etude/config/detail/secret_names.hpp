// Which keys are secrets. etude-export has the same list of names.
#pragma once

#include <algorithm>
#include <cctype>
#include <initializer_list>
#include <string>

#include "etude/core/detail/text.hpp"

namespace etude::detail {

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

/// Decides by the ending of any part of a dotted key, in any case. A tokenizer's token, such as "unk_token", is no
/// secret.
inline bool is_secret(const std::string& key) { return std::ranges::any_of(split(key, '.'), is_secret_name); }

}  // namespace etude::detail
