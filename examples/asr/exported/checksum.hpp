// Checksums that tell one export's files and weights from another's.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string>

#include "etude/core/module_view.hpp"

namespace asr {

inline constexpr std::uint64_t kFnvBasis = 0xcbf29ce484222325ULL;
inline constexpr std::uint64_t kFnvPrime = 0x100000001b3ULL;

/// FNV-1a
inline std::string checksum_of(const std::string& bytes) {
  std::uint64_t sum = kFnvBasis;
  for (const char byte : bytes) {
    sum = (sum ^ static_cast<unsigned char>(byte)) * kFnvPrime;
  }
  return std::to_string(sum);
}

/// Of all parameters, eight bytes at a time. LoRA's first matrix is left out, since each export draws it anew.
inline std::string checksum_of(const etude::NamedTensors& parameters) {
  std::uint64_t sum = kFnvBasis;
  for (const auto& [name, parameter] : parameters) {
    if (name.find("lora_A") != std::string::npos) {
      continue;
    }
    const torch::Tensor values = parameter.detach().cpu().contiguous();
    const auto* bytes = static_cast<const char*>(values.const_data_ptr());
    const std::size_t size = values.nbytes();
    const auto add = [&](std::size_t place, std::size_t count) {
      std::uint64_t word = 0;
      std::memcpy(&word, bytes + place, count);
      sum = (std::rotl(sum, 29) ^ word) * kFnvPrime;
    };
    for (std::size_t place = 0; place + 8 <= size; place += 8) {
      add(place, 8);
    }
    if (size % 8 > 0) {
      add(size - (size % 8), size % 8);
    }
  }
  return std::to_string(sum);
}

inline std::string checksum_of(const etude::ModuleView& module) { return checksum_of(module.parameters()); }

}  // namespace asr
