// How much memory this process holds.
#pragma once

#include <fstream>
#include <string>

namespace support {

/// A figure from the kernel, in bytes: "VmRSS" is the resident memory now, and "VmHWM" its peak.
inline double memory_figure(const std::string& name) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(name + ":")) {
      return 1024 * std::stod(line.substr(name.size() + 1));
    }
  }
  return 0;
}

/// Makes the peak start again from what is resident now.
inline void reset_peak_memory() { std::ofstream("/proc/self/clear_refs") << "5"; }

}  // namespace support
