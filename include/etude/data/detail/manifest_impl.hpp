// The definitions for etude/data/manifest.hpp.
#pragma once

#include "etude/data/manifest.hpp"
#include "etude/formats/detail/input_file.hpp"

namespace etude {

ETUDE_INLINE nlohmann::json Utterance::extras() const {
  return extra_text.empty() ? nlohmann::json::object() : nlohmann::json::parse(extra_text);
}

ETUDE_INLINE std::filesystem::path Utterance::audio_path() const {
  if (!file || recording || source.starts_with('/')) {
    return source;
  }
  std::error_code code;
  std::filesystem::path beside = std::filesystem::path(*file).parent_path() / source;
  if (!std::filesystem::exists(beside, code)) {
    return source;
  }
  if (beside_manifest_first || !std::filesystem::exists(source, code)) {
    return beside;
  }
  if (reader_version > 1 && !detail::have_same_content(source, beside)) {
    throw InputError(detail::concat("'", source, "' is both in the working folder and beside ", *file,
                                    ", and the two differ: write the whole path, or start from another folder"));
  }
  return source;
}

ETUDE_INLINE bool Utterance::is_read_whole(detail::Internal /*unused*/) const {
  constexpr double bytes_per_second = 48000 * 2 * 2;  // more than most speech takes
  const bool from_start = start == 0 && first_frame == 0;
  return !is_packed && bytes > 0 && bytes <= (std::uint64_t{64} << 20U) && from_start &&
         (!duration || static_cast<double>(bytes) < (*duration + 0.1) * bytes_per_second);
}

ETUDE_INLINE void Manifest::limit_lengths(const LengthLimits& limits) {
  for (const auto& test : limits.tests({})) {
    reject_if(test.first, [&](const Utterance& u) { return test.second(u.source_len, u.target_len); });
  }
}

ETUDE_INLINE std::vector<std::pair<std::string, std::function<bool(std::int64_t, std::int64_t)>>> LengthLimits::tests(
    detail::Internal /*unused*/) const {
  using detail::concat;
  const LengthLimits limits = *this;
  return {{concat("shorter than min_source_length ", limits.min_source_length),
           [=](std::int64_t source, std::int64_t) { return source < limits.min_source_length; }},
          {concat("longer than max_source_length ", limits.max_source_length),
           [=](std::int64_t source, std::int64_t) { return source > limits.max_source_length; }},
          {concat("shorter than min_target_length ", limits.min_target_length),
           [=](std::int64_t, std::int64_t target) { return target < limits.min_target_length; }},
          {concat("longer than max_target_length ", limits.max_target_length),
           [=](std::int64_t, std::int64_t target) { return target > limits.max_target_length; }},
          {concat("longer than max_token_length ", limits.max_token_length),
           [=](std::int64_t source, std::int64_t target) { return source > limits.max_token_length - target; }}};
}

}  // namespace etude
