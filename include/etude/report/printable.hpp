// Makes text from a corpus safe to show in a terminal.
#pragma once

#include <string>
#include <string_view>

#include "etude/core/detail/utf8.hpp"

namespace etude {

/// UTF-8 text with a question mark for each control character but the line end. A key or a path may have such
/// characters, and a terminal would obey them.
inline std::string printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const auto [bytes, code, valid] = detail::take_character(text);
    const bool control = (code < 0x20 && code != '\n') || (code >= 0x7f && code < 0xa0);
    shown += control ? "?" : bytes;
  }
  return shown;
}

}  // namespace etude
