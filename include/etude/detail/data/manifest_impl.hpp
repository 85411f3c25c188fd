// The definitions for etude/data/manifest.hpp.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "etude/data/manifest.hpp"

namespace etude {

ETUDE_INLINE nlohmann::json Utterance::extras() const {
  return extra_text.empty() ? nlohmann::json::object() : nlohmann::json::parse(extra_text);
}

ETUDE_INLINE std::filesystem::path Utterance::audio_path() const {
  std::error_code code;
  if (!file || (!beside_manifest_first && std::filesystem::exists(source, code))) {
    return source;
  }
  const std::filesystem::path beside = std::filesystem::path(*file).parent_path() / source;
  return std::filesystem::exists(beside, code) ? beside : std::filesystem::path(source);
}

ETUDE_INLINE void Manifest::limit_lengths(const LengthLimits& limits) {
  using detail::concat;
  reject_if(concat("shorter than min_source_length ", limits.min_source_length),
            [&](const Utterance& u) { return u.source_len < limits.min_source_length; });
  reject_if(concat("longer than max_source_length ", limits.max_source_length),
            [&](const Utterance& u) { return u.source_len > limits.max_source_length; });
  reject_if(concat("shorter than min_target_length ", limits.min_target_length),
            [&](const Utterance& u) { return u.target_len < limits.min_target_length; });
  reject_if(concat("longer than max_target_length ", limits.max_target_length),
            [&](const Utterance& u) { return u.target_len > limits.max_target_length; });
  reject_if(concat("longer than max_token_length ", limits.max_token_length),
            [&](const Utterance& u) { return u.source_len > limits.max_token_length - u.target_len; });
}

}  // namespace etude
