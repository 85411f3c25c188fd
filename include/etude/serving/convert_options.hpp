// The options that all conversions share.
#pragma once

#include <filesystem>
#include <vector>

namespace etude {

/// The options of `convert_into` and `save_ggml`.
struct ConvertOptions {
  /// Further files that no output may replace, such as those that the weights were read from.
  std::vector<std::filesystem::path> inputs{};
};

}  // namespace etude
