// The plain values of `torch.export`'s JSON schema.
#pragma once

#include <torch/types.h>

#include <array>
#include <cstdint>
#include <limits>
#include <nlohmann/json.hpp>
#include <string>

#include "etude/core/error.hpp"

namespace etude::detail::pt2 {

using nlohmann::json;

/// Why a file is refused. The loader adds its path.
class Refusal : public InputError {
 public:
  using InputError::InputError;
};

[[noreturn]] inline void refuse_damaged(const std::string& what) {
  throw Refusal("it is damaged (" + what + "): copy or export it again");
}

inline void expect(bool ok, const char* what) {
  if (!ok) {
    refuse_damaged(what);
  }
}

/// The schema writes a union as an object with one key.
struct Union {
  explicit Union(const json& object) : kind(only_entry(object).first), value(only_entry(object).second) {}

  static const json::object_t::value_type& only_entry(const json& object) {
    expect(object.is_object() && object.size() == 1, "a value is not of exactly one kind");
    return *object.get_ref<const json::object_t&>().begin();
  }

  const std::string& kind;
  const json& value;
};

inline const json::array_t& array_in(const json& value) { return value.get_ref<const json::array_t&>(); }
inline const json::object_t& object_in(const json& value) { return value.get_ref<const json::object_t&>(); }

/// Names are split into their parts, which take much more memory than they do.
inline const std::string& string_in(const json& value) {
  const auto& text = value.get_ref<const std::string&>();
  if (text.size() > std::size_t{1} << 20U) {
    throw Refusal("it has a name of more than 1 MiB, which is the limit");
  }
  return text;
}

inline std::int64_t integer_in(const json& value) {
  expect(value.is_number_integer(), "a whole number is missing");
  return value.get<std::int64_t>();
}

inline double float_in(const json& value) {
  if (!value.is_string()) {
    return value.get<double>();
  }
  const std::string& text = string_in(value);
  if (text == "NaN") {
    return std::numeric_limits<double>::quiet_NaN();
  }
  expect(text == "Infinity" || text == "-Infinity", "a number is missing");
  return (text == "Infinity" ? 1 : -1) * std::numeric_limits<double>::infinity();
}

/// Dtypes, layouts and memory formats have the schema's own numbers, which are not LibTorch's.
inline at::ScalarType dtype_in(const json& value) {
  static constexpr std::array common{at::kByte,          at::kChar,  at::kShort,   at::kInt,         at::kLong,
                                     at::kHalf,          at::kFloat, at::kDouble,  at::kComplexHalf, at::kComplexFloat,
                                     at::kComplexDouble, at::kBool,  at::kBFloat16};
  static constexpr std::array rare{at::kUInt16, at::kFloat8_e4m3fn, at::kFloat8_e5m2};
  const std::int64_t number = integer_in(value);
  if (number >= 1 && number <= std::ssize(common)) {
    return common[number - 1];
  }
  if (number >= 28 && number < 28 + std::ssize(rare)) {
    return rare[number - 28];
  }
  if (number == 34 || number == 35) {
    return number == 34 ? at::kUInt32 : at::kUInt64;
  }
  throw Refusal(concat("it uses the dtype with the number ", number, ", which etude lacks: export with a common one"));
}

inline at::Layout layout_in(const json& value) {
  if (integer_in(value) != 7) {
    throw Refusal("it uses a sparse tensor, or another that is not strided: make that dense before the export");
  }
  return at::kStrided;
}

inline at::MemoryFormat memory_format_in(const json& value) {
  static constexpr std::array formats{at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast,
                                      at::MemoryFormat::ChannelsLast3d, at::MemoryFormat::Preserve};
  const std::int64_t number = integer_in(value);
  expect(number >= 1 && number <= std::ssize(formats), "a memory format is unknown");
  return formats[number - 1];
}

/// Within a major version the schema only grows, and what is new in it is refused where a file uses it.
inline void require_known_version(const json& program) {
  const json& version = program.at("schema_version");
  const std::int64_t major = integer_in(version.at("major"));
  const std::int64_t opset = integer_in(program.at("opset_version").at("aten"));
  if (major != 8 || opset != 10) {
    throw Refusal(concat("it has the schema version ", major, ".", integer_in(version.at("minor")), " and the opset ",
                         opset, ", and etude reads schema 8 with opset 10: export it with PyTorch 2.11 to 2.14"));
  }
}

}  // namespace etude::detail::pt2
