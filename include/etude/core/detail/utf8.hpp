// The one walk over UTF-8.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>

namespace etude::detail {

struct Utf8Character {
  std::string_view bytes{};
  /// The code point; U+FFFD, the replacement character, for a broken sequence.
  char32_t code = 0xfffd;
  bool valid = false;
};

/// Removes the first character from a text that is not empty. A broken sequence counts as one character.
inline Utf8Character take_character(std::string_view& text) {
  const auto byte = [&](std::size_t i) { return i < text.size() ? static_cast<unsigned char>(text[i]) : 0U; };
  const unsigned lead = byte(0);
  Utf8Character character{.bytes = text.substr(0, 1), .code = lead, .valid = true};
  if (lead >= 0x80) {
    const std::size_t length = 2 + (lead >= 0xe0 ? 1 : 0) + (lead >= 0xf0 ? 1 : 0);
    char32_t code = lead & (0xffU >> (length + 1));
    std::size_t end = 1;
    for (; end < length && (byte(end) & 0xc0U) == 0x80; ++end) {
      code = (code << 6U) | (byte(end) & 0x3fU);
    }
    const bool overlong = lead < 0xc2 || (length == 3 && code < 0x800) || (length == 4 && code < 0x10000);
    const bool surrogate = code >= 0xd800 && code <= 0xdfff;
    if (end == length && !overlong && !surrogate && lead <= 0xf4 && code <= 0x10ffff) {
      character = {.bytes = text.substr(0, length), .code = code, .valid = true};
    } else {
      character = {.bytes = text.substr(0, lead < 0xe0 ? 1 : std::min<std::size_t>(end, 3))};
    }
  }
  text.remove_prefix(character.bytes.size());
  return character;
}

/// Whether `text` is UTF-8 without NUL bytes, which betray UTF-16.
inline bool is_utf8_text(std::string_view text) {
  while (!text.empty()) {
    if (const Utf8Character character = take_character(text); !character.valid || character.code == 0) {
      return false;
    }
  }
  return true;
}

}  // namespace etude::detail
