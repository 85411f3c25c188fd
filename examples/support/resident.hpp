// How much memory this process holds.
#pragma once

#include <fstream>
#include <string>

namespace support {

/// The number after a name in one of this process's files in /proc.
inline double process_figure(const std::string& file, const std::string& name) {
  std::ifstream figures("/proc/self/" + file);
  for (std::string line; std::getline(figures, line);) {
    if (line.starts_with(name + ":")) {
      return std::stod(line.substr(name.size() + 1));
    }
  }
  return 0;
}

/// In bytes: "VmRSS" is the resident memory now, and "VmHWM" its peak.
inline double memory_figure(const std::string& name) { return 1024 * process_figure("status", name); }

/// Makes the peak start again from what is resident now.
inline void reset_peak_memory() { std::ofstream("/proc/self/clear_refs") << "5"; }

}  // namespace support
