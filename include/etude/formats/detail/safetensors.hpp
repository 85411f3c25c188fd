// The safetensors format: the length of a JSON header, the header, and the tensors' bytes without gaps.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "etude/core/detail/bytes.hpp"
#include "etude/formats/detail/dtypes.hpp"
#include "etude/formats/detail/stored_tensor.hpp"

namespace etude::detail {

using Metadata = std::map<std::string, std::string>;

struct SafetensorsHeader {
  TensorIndex tensors{};
  Metadata metadata{};
};

inline void write_safetensors(const std::function<void(std::string_view)>& write, NamedTensors tensors,
                              Metadata metadata = {}) {
  // With the widest elements first, each tensor is aligned for those who map the file.
  std::ranges::stable_sort(tensors, std::greater(), [](const auto& entry) { return entry.second.element_size(); });
  metadata["format"] = "pt";
  nlohmann::json header{{"__metadata__", metadata}};
  std::uint64_t end = 0;
  for (const auto& [name, tensor] : tensors) {
    if (header.contains(name)) {
      throw Error("cannot save two tensors as '" + name + "': rename one");
    }
    header[name] = {{"dtype", dtype_names(&DtypeNames::safetensors, name, tensor).safetensors},
                    {"shape", tensor.sizes().vec()},
                    {"data_offsets", {end, end + tensor.nbytes()}}};
    end += tensor.nbytes();
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  write(little_endian<std::uint64_t>(text.size()) + text);
  for (const auto& [name, tensor] : tensors) {
    write(bytes_of(in_file_order(tensor)));
  }
}

/// A list of whole numbers from 0 to kMaxElements, or nothing.
inline std::optional<Shape> sizes_in(const nlohmann::json& object, const char* key) {
  const auto is_size = [](const nlohmann::json& item) {
    return item.is_number_unsigned() && item.get<std::uint64_t>() <= kMaxElements;
  };
  const auto list = object.find(key);
  if (list == object.end() || !list->is_array() || !std::all_of(list->begin(), list->end(), is_size)) {
    return std::nullopt;
  }
  return list->get<Shape>();
}

inline StoredTensor safetensors_entry(const InputFile& file, const std::string& name, const nlohmann::json& entry,
                                      std::uint64_t start) {
  const std::string what = "the entry for '" + name + "'";
  const std::optional<Shape> shape = sizes_in(entry, "shape");
  const std::optional<Shape> range = sizes_in(entry, "data_offsets");
  file.expect(shape && is_sane(*shape) && range && range->size() == 2, what);
  file.expect(entry.contains("dtype") && entry.at("dtype").is_string(), what);
  const DtypeNames* type = dtype_called(&DtypeNames::safetensors, entry.at("dtype").get<std::string>());
  if (type == nullptr) {
    file.fail(concat("'", name, "' has the type ", entry.at("dtype").dump(), ", which etude cannot read: convert it"));
  }
  StoredTensor stored{.dtype = type->dtype, .shape = *shape, .strides = Shape(shape->size(), 1)};
  for (std::size_t i = shape->size(); i > 1; --i) {
    stored.strides[i - 2] = stored.strides[i - 1] * std::max<std::int64_t>((*shape)[i - 1], 1);
  }
  stored.offset = start + range->front();
  stored.bytes = c10::multiply_integers(*shape) * at::elementSize(type->dtype);
  file.expect(std::cmp_equal(range->back() - range->front(), stored.bytes), what);
  file.expect_range(stored.offset, stored.bytes, "the data of '" + name + "'");
  return stored;
}

inline SafetensorsHeader read_safetensors_header(const InputFile& file) {
  constexpr std::uint64_t max_bytes = 100'000'000;  // the format's own limit
  constexpr std::int64_t max_values = 4'000'000;    // which bounds the parser's memory
  const auto length = number_at<std::uint64_t>(file.read(0, 8, "the header"));
  file.expect(length <= max_bytes, "the header");
  const std::string text = file.read(8, length, "the header");
  file.expect(std::ranges::count_if(text, [](char c) { return c == ',' || c == '[' || c == '{'; }) <= max_values,
              "the header");
  const nlohmann::json header = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  file.expect(header.is_object(), "the header");

  SafetensorsHeader result;
  std::vector<std::pair<std::uint64_t, std::uint64_t>> ranges;
  for (const auto& [name, entry] : header.items()) {
    if (name != "__metadata__") {
      const StoredTensor& stored = result.tensors[name] = safetensors_entry(file, name, entry, 8 + length);
      ranges.emplace_back(stored.offset, stored.bytes);
    } else if (!entry.is_null()) {
      file.expect(entry.is_object() && std::all_of(entry.begin(), entry.end(), std::mem_fn(&nlohmann::json::is_string)),
                  "the metadata");
      result.metadata = entry.get<Metadata>();
    }
  }
  std::ranges::sort(ranges);
  std::uint64_t end = 8 + length;
  for (const auto& [offset, bytes] : ranges) {
    file.expect(offset == std::exchange(end, offset + bytes), "the layout of the tensors");
  }
  file.expect(end == file.size(), "the layout of the tensors");
  return result;
}

}  // namespace etude::detail
