// The text that FunASR's `sentence_postprocess` makes of a decoder's tokens.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "etude/speech/detail/code_points.hpp"

namespace etude::detail {

/// FunASR compares whole tokens with these bounds, and takes digits and "@" for Chinese.
inline bool counts_as_chinese(const std::u32string& token) {
  return (token >= U"\u4e00" && token <= U"\u9fff") || (token >= U"0" && token <= U"9") || token == U"@";
}

inline bool is_letter(char32_t code) {
  return category_of(code) >= UTF8PROC_CATEGORY_LU && category_of(code) <= UTF8PROC_CATEGORY_LO;
}

/// The words, with each space as an item of its own.
inline std::vector<std::u32string> funasr_words(const std::vector<std::u32string>& tokens) {
  if (std::ranges::all_of(tokens, counts_as_chinese)) {
    return tokens;
  }
  const auto is_chinese_code = [](char32_t code) { return counts_as_chinese({code}); };
  const auto is_spelling = [&](char32_t code) { return code == '\'' || (is_letter(code) && !is_chinese_code(code)); };
  std::vector<std::u32string> words;
  std::u32string begun;
  bool after_word = false;
  for (std::u32string token : tokens) {
    if (std::ranges::all_of(token, is_chinese_code)) {
      words.resize(words.size() - (std::exchange(after_word, false) ? 1 : 0));
      words.push_back(token);
    } else if (token.find(U"@@") != std::u32string::npos) {
      for (std::size_t mark = token.find(U"@@"); mark != std::u32string::npos; mark = token.find(U"@@", mark)) {
        token.erase(mark, 2);
      }
      begun += token;
      after_word = false;
    } else if (std::ranges::all_of(token, is_spelling)) {
      words.insert(words.end(), {std::exchange(begun, {}) + token, U" "});
      after_word = true;
    } else {
      words.push_back(token);
    }
  }
  return words;
}

/// Special tokens go, pieces join, Chinese has no spaces, and single letters in a row become one word in capitals.
inline std::string funasr_sentence(const std::vector<std::string>& tokens) {
  std::vector<std::u32string> kept;
  for (const std::string& token : tokens) {
    if (token != "<s>" && token != "</s>" && token != "<unk>" && token != "<OOV>" && !token.empty()) {
      kept.push_back(code_points(token));
    }
  }
  const std::vector<std::u32string> words = funasr_words(kept);
  const auto is_single = [&](std::size_t i) {
    return words[i].size() == 1 && words[i][0] < 0x80 && is_letter(words[i][0]);
  };
  const auto parts_singles = [&](std::size_t i) {
    return i > 0 && i + 1 < words.size() && words[i] == U" " && is_single(i - 1) && is_single(i + 1);
  };
  std::u32string text;
  for (std::size_t i = 0; i < words.size(); ++i) {
    if (!parts_singles(i)) {
      text += parts_singles(i + 1) || (i > 0 && parts_singles(i - 1)) ? to_upper(words[i]) : words[i];
    }
  }
  return to_utf8(lstrip(rstrip(text)));
}

}  // namespace etude::detail
