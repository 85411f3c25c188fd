// The safetensors format: the length of a JSON header, the header, and the tensors' bytes without gaps.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "etude/core/state.hpp"
#include "etude/formats/detail/input_file.hpp"
#include "etude/formats/detail/stored_tensor.hpp"
#include "etude/formats/files.hpp"

namespace etude::detail {

using Metadata = std::map<std::string, std::string>;

void write_safetensors(const std::function<void(std::string_view)>& write, NamedTensors tensors,
                       Metadata metadata = {});

struct SafetensorsHeader {
  TensorIndex tensors{};
  Metadata metadata{};
};

/// A list of whole numbers from 0 to kMaxElements, or nothing.
std::optional<Shape> sizes_in(const nlohmann::json& object, const char* key);

SafetensorsHeader read_safetensors_header(const InputFile& file);

}  // namespace etude::detail
