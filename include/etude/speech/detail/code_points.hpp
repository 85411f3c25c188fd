// Text as Python's str has it: a sequence of code points, with its rules for white space and for case.
#pragma once

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "etude/core/detail/utf8.hpp"
#include "etude/core/error.hpp"

namespace etude::detail {

inline utf8proc_category_t category_of(char32_t code) { return utf8proc_category(static_cast<utf8proc_int32_t>(code)); }

inline bool is_white_space(char32_t code) {
  const utf8proc_category_t category = category_of(code);
  return (code >= '\t' && code <= '\r') || code == 0x85 || category == UTF8PROC_CATEGORY_ZS ||
         category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP;
}

/// The two joiners and Mongolian's vowel separator are invisible too, but belong to the spelling of words.
inline bool is_control(char32_t code) {
  const utf8proc_category_t category = category_of(code);
  const bool spelling = code == 0x200c || code == 0x200d || code == 0x180e;
  return category == UTF8PROC_CATEGORY_CC ||
         (category == UTF8PROC_CATEGORY_CF &&
          utf8proc_get_property(static_cast<utf8proc_int32_t>(code))->ignorable != 0 && !spelling);
}

/// With `replace`, each broken sequence becomes U+FFFD. Otherwise a broken sequence is an InputError.
inline std::u32string code_points(std::string_view text, bool replace = false) {
  std::u32string codes;
  while (!text.empty()) {
    const Utf8Character character = take_character(text);
    if (!character.valid && !replace) {
      throw InputError("a transcript is not UTF-8 text: convert it, as with `iconv -f ENCODING -t UTF-8`");
    }
    codes.push_back(character.code);
  }
  return codes;
}

inline std::string to_utf8(std::u32string_view codes) {
  std::string text;
  for (const char32_t code : codes) {
    std::array<utf8proc_uint8_t, 4> bytes{};
    const utf8proc_ssize_t length = utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data());
    text.append(bytes.begin(), bytes.begin() + length);
  }
  return text;
}

/// Python counts the four separators of ASCII as white space, which Unicode does not.
inline bool is_python_space(char32_t code) { return is_white_space(code) || (code >= 0x1c && code <= 0x1f); }

using IsSpace = bool (*)(char32_t code);

inline std::u32string_view lstrip(std::u32string_view text, IsSpace is_space = is_python_space) {
  return text.substr(std::ranges::find_if_not(text, is_space) - text.begin());
}

inline std::u32string_view rstrip(std::u32string_view text, IsSpace is_space = is_python_space) {
  return text.substr(0, text.rend() - std::find_if_not(text.rbegin(), text.rend(), is_space));
}

/// `str.split()`
inline std::vector<std::string> split_on_space(std::u32string_view text) {
  std::vector<std::string> words;
  for (text = lstrip(text); !text.empty();) {
    const std::size_t length = std::ranges::find_if(text, is_python_space) - text.begin();
    words.push_back(to_utf8(text.substr(0, length)));
    text = lstrip(text.substr(length));
  }
  return words;
}

/// `str.lower()`, in which a dotted I keeps its dot, and a sigma has another form at the end of a word.
inline std::u32string to_lower(std::u32string_view text) {
  const auto is_cased = [&](std::size_t place) {
    return place < text.size() && category_of(text[place]) >= UTF8PROC_CATEGORY_LU &&
           category_of(text[place]) <= UTF8PROC_CATEGORY_LT;
  };
  std::u32string lower;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == U'\u0130') {
      lower += U"i\u0307";
    } else if (text[i] == U'\u03a3' && i > 0 && is_cased(i - 1) && !is_cased(i + 1)) {
      lower += U'\u03c2';
    } else {
      lower.push_back(utf8proc_tolower(static_cast<utf8proc_int32_t>(text[i])));
    }
  }
  return lower;
}

/// `str.upper()`. A letter whose capital is several letters, such as the sharp s, case-folds to their small forms.
inline std::u32string to_upper(std::u32string_view text) {
  std::u32string upper;
  for (const char32_t code : text) {
    std::array<utf8proc_int32_t, 4> folded{};
    utf8proc_ssize_t length =
        utf8proc_decompose_char(static_cast<utf8proc_int32_t>(code), folded.data(), 4, UTF8PROC_CASEFOLD, nullptr);
    if (length < 2 || length > 4 || category_of(code) != UTF8PROC_CATEGORY_LL) {
      folded[0] = static_cast<utf8proc_int32_t>(code);
      length = 1;
    }
    std::transform(folded.begin(), folded.begin() + length, std::back_inserter(upper), utf8proc_toupper);
  }
  return upper;
}

}  // namespace etude::detail
