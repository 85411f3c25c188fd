// The messages of onnx.proto, as far as weights need them. Every view points into the file's bytes.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <optional>
#include <protozero/pbf_reader.hpp>
#include <string_view>
#include <utility>
#include <vector>

#include "etude/formats/detail/input_file.hpp"
#include "etude/formats/detail/stored_tensor.hpp"

namespace etude::detail::onnx {

// The fields' numbers, by message.
struct ModelField {
  static constexpr std::uint32_t kIrVersion = 1, kGraph = 7, kOpset = 8, kFunction = 25;
};
struct GraphField {
  static constexpr std::uint32_t kNode = 1, kInitializer = 5, kInput = 11, kOutput = 12, kValueInfo = 13, kSparse = 15;
};
struct FunctionField {
  static constexpr std::uint32_t kOutput = 5, kNode = 7;
};
struct NodeField {
  static constexpr std::uint32_t kInput = 1, kOutput = 2, kName = 3, kOp = 4, kAttribute = 5, kMetadata = 9;
};
struct AttributeField {
  static constexpr std::uint32_t kName = 1, kInt = 3, kTensor = 5, kGraph = 6, kTensors = 10, kGraphs = 11,
                                 kSparse = 22;
};
struct ValueField {
  static constexpr std::uint32_t kName = 1, kMetadata = 4;
};
struct EntryField {
  static constexpr std::uint32_t kKey = 1, kValue = 2;
};
struct TensorField {
  static constexpr std::uint32_t kDims = 1, kType = 2, kFloats = 4, kInts = 5, kName = 8, kRaw = 9, kDoubles = 10,
                                 kExternal = 13, kLocation = 14;
};

/// Calls `visit(field)` for each field of a message. `field` is a reader that stands at that field.
template <class Visit>
void for_each_field(std::string_view message, const Visit& visit) {
  for (protozero::pbf_reader reader(message.data(), message.size()); reader.next(); reader.skip()) {
    visit(protozero::pbf_reader(reader));
  }
}

inline bool has_bytes(const protozero::pbf_reader& field) {
  return field.wire_type() == protozero::pbf_wire_type::length_delimited;
}

inline bool has_varint(const protozero::pbf_reader& field) {
  return field.wire_type() == protozero::pbf_wire_type::varint;
}

inline std::string_view bytes_of(protozero::pbf_reader field) {
  const protozero::data_view view = field.get_view();
  return {view.data(), view.size()};
}

/// Calls `visit(bytes)` for each string or message that has this number. As in Protobuf, a field of another wire type
/// counts as unknown.
template <class Visit>
void for_each(std::string_view message, std::uint32_t number, const Visit& visit) {
  for_each_field(message, [&](const protozero::pbf_reader& field) {
    if (field.tag() == number && has_bytes(field)) {
      visit(bytes_of(field));
    }
  });
}

/// Of a field that is given twice, the last counts.
inline std::string_view text_field(std::string_view message, std::uint32_t number) {
  std::string_view text;
  for_each(message, number, [&](std::string_view bytes) { text = bytes; });
  return text;
}

inline std::optional<std::int64_t> int_field(std::string_view message, std::uint32_t number) {
  std::optional<std::int64_t> value;
  for_each_field(message, [&](protozero::pbf_reader field) {
    if (field.tag() == number && has_varint(field)) {
      value = field.get_int64();
    }
  });
  return value;
}

/// Calls `visit(value)` for each value of a repeated integer, packed or not.
template <class Visit>
void for_each_int(std::string_view message, std::uint32_t number, const Visit& visit) {
  for_each_field(message, [&](protozero::pbf_reader field) {
    if (field.tag() == number && has_varint(field)) {
      visit(field.get_int64());
    } else if (field.tag() == number && has_bytes(field)) {
      for (const std::int64_t value : field.get_packed_int64()) {
        visit(value);
      }
    }
  });
}

/// The value of a key in a repeated field of pairs.
inline std::optional<std::string_view> entry_of(std::string_view message, std::uint32_t number, std::string_view key) {
  std::optional<std::string_view> value;
  for_each(message, number, [&](std::string_view entry) {
    if (text_field(entry, EntryField::kKey) == key) {
      value = text_field(entry, EntryField::kValue);
    }
  });
  return value;
}

/// Calls `visit(item)` for each item of a Python list of names, such as "['', 'encoder']".
template <class Visit>
void for_each_listed(std::string_view list, const Visit& visit) {
  for (std::size_t open = list.find('\''); open != std::string_view::npos;) {
    const std::size_t close = list.find('\'', open + 1);
    if (close == std::string_view::npos) {
      return;
    }
    visit(list.substr(open + 1, close - open - 1));
    open = list.find('\'', close + 1);
  }
}

/// Undefined for the types that hold no weights which can be rewritten.
inline at::ScalarType scalar_type(std::int64_t data_type) {
  for (const auto& [code, type] :
       {std::pair(1, at::kFloat), std::pair(2, at::kByte), std::pair(3, at::kChar), std::pair(10, at::kHalf),
        std::pair(11, at::kDouble), std::pair(16, at::kBFloat16)}) {
    if (code == data_type) {
      return type;
    }
  }
  return at::ScalarType::Undefined;
}

/// A TensorProto.
struct Tensor {
  std::string_view message{};
  /// The name by which nodes read the tensor.
  std::string_view name{};
  Shape shape{};
  at::ScalarType dtype = at::ScalarType::Undefined;
  /// Absent if the values are in a typed field or in another file.
  std::optional<std::string_view> raw{};
  bool is_external = false;

  bool is_known() const { return dtype != at::ScalarType::Undefined; }
  std::uint64_t count() const { return c10::multiply_integers(shape); }
  std::uint64_t bytes() const { return count() * c10::elementSize(dtype); }
};

inline Tensor parse_tensor(const InputFile& file, std::string_view message, std::string_view name) {
  Tensor tensor{.message = message, .name = name};
  const std::string what = concat("the tensor ", name.substr(0, 200));
  for_each_int(message, TensorField::kDims, [&](std::int64_t size) {
    file.expect(tensor.shape.size() < kMaxDimensions, what);
    tensor.shape.push_back(size);
  });
  file.expect(is_sane(tensor.shape), what);
  tensor.dtype = scalar_type(int_field(message, TensorField::kType).value_or(0));
  tensor.is_external = int_field(message, TensorField::kLocation) == 1;
  if (!tensor.is_external) {
    for_each(message, TensorField::kRaw, [&](std::string_view bytes) { tensor.raw = bytes; });
    // In a typed field, a value takes at least one byte.
    file.expect(
        !tensor.is_known() || (tensor.raw ? tensor.raw->size() == tensor.bytes() : tensor.count() <= message.size()),
        what);
  }
  return tensor;
}

}  // namespace etude::detail::onnx
