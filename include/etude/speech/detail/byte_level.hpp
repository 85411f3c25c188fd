// GPT-2's way to hand text to BPE: split into words, with a printable character for each byte.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "etude/speech/detail/code_points.hpp"

namespace etude::detail {

/// A byte that is a visible character of Latin-1 stands for itself, and the others take the characters from U+0100 on.
inline constexpr std::array<char32_t, 256> kByteCharacters = [] {
  std::array<char32_t, 256> characters{};
  char32_t spare = 0x100;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool visible = (byte > ' ' && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
    characters[byte] = visible ? byte : spare++;
  }
  return characters;
}();

/// A token that has any other character is an added token, and stands for its own text.
inline std::string bytes_of_token(const std::string& token) {
  std::string bytes;
  for (const char32_t code : code_points(token)) {
    const auto* found = std::ranges::find(kByteCharacters, code);
    if (found == kByteCharacters.end()) {
      return token;
    }
    bytes.push_back(static_cast<char>(found - kByteCharacters.begin()));
  }
  return bytes;
}

enum class CharacterKind : std::uint8_t { letter, number, space, other };

inline CharacterKind kind_of(char32_t code) {
  const utf8proc_category_t category = category_of(code);
  if (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO) {
    return CharacterKind::letter;
  }
  if (category >= UTF8PROC_CATEGORY_ND && category <= UTF8PROC_CATEGORY_NO) {
    return CharacterKind::number;
  }
  return is_white_space(code) ? CharacterKind::space : CharacterKind::other;
}

inline constexpr std::array<std::u32string_view, 7> kContractions{U"'s", U"'t", U"'re", U"'ve", U"'m", U"'ll", U"'d"};

/// The length of the word that a text starts with: an English contraction, or a run of one kind with the space before
/// it. A run of white space leaves its last character to the next word.
inline std::size_t first_word_length(std::u32string_view text) {
  for (const std::u32string_view ending : kContractions) {
    if (text.starts_with(ending)) {
      return ending.size();
    }
  }
  std::size_t end = text.size() > 1 && text[0] == ' ' ? 1 : 0;
  const CharacterKind kind = kind_of(text[end]);
  while (end < text.size() && kind_of(text[end]) == kind) {
    ++end;
  }
  return kind == CharacterKind::space && end > 1 && end < text.size() ? end - 1 : end;
}

}  // namespace etude::detail
