// The files beside a run's checkpoints: which they are, and how they are set aside together.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "etude/formats/files.hpp"

namespace etude::detail {

/// The number that makes up the rest of a name after `prefix`, if it is such a name.
inline std::optional<std::int64_t> number_after(std::string_view prefix, const std::string& name) {
  const bool matches = name.starts_with(prefix) && name.size() > prefix.size() && name.size() < prefix.size() + 19 &&
                       name.find_first_not_of("0123456789", prefix.size()) == std::string::npos;
  return matches ? std::optional(std::stoll(name.substr(prefix.size()))) : std::nullopt;
}

inline std::optional<std::int64_t> count_of_average(const std::string& name) {
  return number_after("model.pt.avg", name);
}

inline constexpr const char* kLatestWeights = "model.pt";
inline constexpr const char* kBestWeights = "model.pt.best";
inline constexpr const char* kInitialWeights = "model.pt.initial";
inline constexpr const char* kRecommendedWeights = "model.pt.recommended";

/// Whether the file holds weights that were chosen by their scores.
inline bool is_ranked_export(const std::string& name) {
  return name == kBestWeights || name == kRecommendedWeights || count_of_average(name);
}

inline bool is_export(const std::string& name) {
  return name == kLatestWeights || name == kInitialWeights || is_ranked_export(name);
}

/// The descriptions that are no JSON files: the config, and those of FunASR's and Hugging Face's model folders.
inline constexpr const char* kDescriptionNames =
    "config.yaml,am.mvn,bpe.model,seg_dict,tokens.txt,non_linguistic_symbols.txt,merges.txt";

/// Whether the file may be needed to use the weights, as a config or a list of tokens is.
inline bool is_model_description(const std::string& name) {
  return std::ranges::count(split(kDescriptionNames, ','), name) > 0 ||
         (name.ends_with(".json") && name != "summary.json" && name != "trace.json");
}

/// Whether the file is either kind, with the number that `set_aside_exports` gives.
inline bool is_set_aside_file(const std::string& name) {
  const std::string stem = name.substr(0, name.rfind('.'));
  return number_after(stem + ".", name) && (is_export(stem) || is_model_description(stem));
}

/// The names of a folder's plain files that are `wanted`, in order.
inline std::vector<std::string> files_in(const std::filesystem::path& dir, bool (*wanted)(const std::string&)) {
  std::vector<std::string> names;
  std::error_code code;
  for (const auto& item : std::filesystem::directory_iterator(dir, code)) {
    if (std::error_code ignored; wanted(item.path().filename()) && item.is_regular_file(ignored)) {
      names.push_back(item.path().filename());
    }
  }
  if (code) {
    fail_to("list", dir, code.value());
  }
  std::ranges::sort(names);
  return names;
}

/// Gives these exports a number, and copies of the model's description the same one. Gives the new names.
inline std::vector<std::string> set_aside_exports(const std::filesystem::path& dir, std::vector<std::string> exports) {
  const std::vector<std::string> descriptions = files_in(dir, is_model_description);
  const std::vector<std::string> earlier = files_in(dir, is_set_aside_file);
  std::string suffix;
  const auto has_suffix = [&](const std::string& name) { return name.ends_with(suffix); };
  for (int number = 1; suffix.empty() || std::ranges::any_of(earlier, has_suffix); ++number) {
    suffix = concat(".", number);
  }
  // Copies, since the new run may read these files. They come first, so that no kill leaves weights without them.
  for (const std::string& name : descriptions) {
    copy_path(dir / name, dir / (name + suffix));
  }
  for (const std::string& name : exports) {
    rename_path(dir / name, dir / (name + suffix));
  }
  exports.insert(exports.end(), descriptions.begin(), descriptions.end());
  std::ranges::for_each(exports, [&](std::string& name) { name += suffix; });
  return exports;
}

}  // namespace etude::detail
