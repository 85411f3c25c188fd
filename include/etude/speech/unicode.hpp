// One form for each letter of a transcript. Not part of etude.hpp, since it needs utf8proc.
#pragma once

#include <utf8proc.h>

#include <cstdlib>
#include <memory>
#include <new>
#include <string>
#include <string_view>
#include <vector>

#include "etude/speech/detail/code_points.hpp"

namespace etude {

/// What `normalize_text` gives.
struct NormalizedText {
  /// The normalised text.
  std::string text{};
  /// The control characters, and the marks that change no letter, that were taken out.
  std::vector<char32_t> removed{};
};

/// The text in Unicode's form NFC, with one plain space between each two words, and without control characters. Case
/// and width stay as they are. Text that is not UTF-8 is an InputError.
inline NormalizedText normalize_text(std::string_view text) {
  NormalizedText result;
  std::u32string kept;
  bool after_space = false;
  for (const char32_t code : detail::code_points(text)) {
    if (detail::is_white_space(code)) {
      after_space = !kept.empty();
    } else if (detail::is_control(code)) {
      result.removed.push_back(code);
    } else {
      kept.append(after_space ? U" " : U"").push_back(code);
      after_space = false;
    }
  }
  const std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> composed(
      utf8proc_NFC(reinterpret_cast<const utf8proc_uint8_t*>(detail::to_utf8(kept).c_str())), std::free);
  if (!composed) {
    throw std::bad_alloc();
  }
  result.text = reinterpret_cast<const char*>(composed.get());
  return result;
}

/// The text case-folded and in Unicode's form NFKC, with a space for each punctuation mark. An apostrophe goes without
/// a trace, and symbols such as "$" stay. Text that is not UTF-8 is an InputError.
inline std::string without_case_and_punctuation(std::string_view text) {
  const std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> folded(
      utf8proc_NFKC_Casefold(reinterpret_cast<const utf8proc_uint8_t*>(normalize_text(text).text.c_str())), std::free);
  if (!folded) {
    throw std::bad_alloc();
  }
  std::u32string kept;
  for (const char32_t code : detail::code_points(reinterpret_cast<const char*>(folded.get()))) {
    const utf8proc_category_t category = detail::category_of(code);
    if (code != U'\'' && code != U'\u2019') {
      kept += category >= UTF8PROC_CATEGORY_PC && category <= UTF8PROC_CATEGORY_PO ? U' ' : code;
    }
  }
  return normalize_text(detail::to_utf8(kept)).text;
}

}  // namespace etude
