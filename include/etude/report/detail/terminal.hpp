// The width and the abilities of the terminal behind a stream.
#pragma once

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <iostream>
#include <string>
#include <string_view>

namespace etude::detail {

inline constexpr const char* kEraseLine = "\r\033[K";

/// 0 if the stream is no terminal. mpirun gives each rank a terminal of no width, even when mpirun's output goes to a
/// file.
inline std::size_t terminal_columns(const std::ostream& stream) {
  int descriptor = &stream == &std::cout ? STDOUT_FILENO : -1;
  if (&stream == &std::cerr || &stream == &std::clog) {
    descriptor = STDERR_FILENO;
  }
  winsize window{};
  return ::ioctl(descriptor, TIOCGWINSZ, &window) == 0 ? window.ws_col : 0;
}

/// Whether a line can be erased and drawn again.
inline bool is_terminal(const std::ostream& stream) {
  const char* term = std::getenv("TERM");
  return terminal_columns(stream) > 0 && (term == nullptr || std::string_view(term) != "dumb");
}

/// Whether to use colour, which the variable NO_COLOR turns off.
inline bool has_colour(const std::ostream& stream) {
  const char* off = std::getenv("NO_COLOR");
  return is_terminal(stream) && (off == nullptr || *off == '\0');
}

/// "[####............] 25%"
inline std::string bar_of(double share) {
  constexpr std::size_t cells = 16;
  share = std::clamp(share, 0.0, 1.0);
  const auto filled = static_cast<std::size_t>(share * cells);
  return "[" + std::string(filled, '#') + std::string(cells - filled, '.') + "] " +
         std::to_string(static_cast<int>(100 * share)) + "%";
}

}  // namespace etude::detail
