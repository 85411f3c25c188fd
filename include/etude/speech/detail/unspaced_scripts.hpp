// The scripts that are written without spaces between words.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "etude/core/detail/utf8.hpp"

namespace etude::detail {

/// Whether a text that is not empty begins with a character of such a script.
inline bool is_unspaced(std::string_view text) {
  static constexpr std::array<std::pair<char32_t, char32_t>, 11> blocks{{
      {0x0e00, 0x0fff},    // Thai, Lao and Tibetan
      {0x1000, 0x109f},    // Myanmar
      {0x1780, 0x17ff},    // Khmer
      {0x2e80, 0x312f},    // radicals, CJK punctuation, kana and Bopomofo
      {0x3190, 0x31ff},    // more Bopomofo and kana; Korean, which lies between, has spaces
      {0x3400, 0xa4cf},    // Han and Yi
      {0xf900, 0xfaff},    // Han for compatibility
      {0xff01, 0xff0f},    // wide punctuation
      {0xff1a, 0xff20},    // more wide punctuation
      {0xff5b, 0xff9f},    // narrow kana
      {0x20000, 0x3ffff},  // rare Han
  }};
  const char32_t code = take_character(text).code;
  return std::ranges::any_of(blocks, [code](const auto& block) { return code >= block.first && code <= block.second; });
}

}  // namespace etude::detail
