// What the program prints outside a run.
#pragma once

#include <iostream>
#include <sstream>
#include <string>

#include "etude/report/console_reporter.hpp"
#include "etude/report/printable.hpp"

namespace asr {

/// Prints lines as a run's console does: wrapped to its width, and without control characters.
inline void print_lines(const std::string& text) {
  etude::ConsoleReporter console;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    console.on_notice({.message = line});
  }
}

inline void print_error(const std::string& message) {
  std::cout.flush();
  std::cerr << "etude-asr: " + etude::printable(message) + "\n";  // in one piece, beside other ranks
}

}  // namespace asr
