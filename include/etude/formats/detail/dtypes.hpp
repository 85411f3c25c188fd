// What the file formats call each element type.
#pragma once

#include <torch/types.h>

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "etude/core/error.hpp"

namespace etude::detail {

/// An empty name means that the format lacks the type.
struct DtypeNames {
  at::ScalarType dtype;
  std::string_view safetensors;
  std::string_view storage;  // the storage class in Python's `torch`
  std::string_view python;   // the dtype there
};

inline constexpr std::array<DtypeNames, 17> kDtypes{{
    {at::kDouble, "F64", "DoubleStorage", "float64"},
    {at::kFloat, "F32", "FloatStorage", "float32"},
    {at::kHalf, "F16", "HalfStorage", "float16"},
    {at::kBFloat16, "BF16", "BFloat16Storage", "bfloat16"},
    {at::kLong, "I64", "LongStorage", "int64"},
    {at::kInt, "I32", "IntStorage", "int32"},
    {at::kShort, "I16", "ShortStorage", "int16"},
    {at::kChar, "I8", "CharStorage", "int8"},
    {at::kByte, "U8", "ByteStorage", "uint8"},
    {at::kBool, "BOOL", "BoolStorage", "bool"},
    {at::kComplexFloat, "C64", "ComplexFloatStorage", "complex64"},
    {at::kComplexDouble, "", "ComplexDoubleStorage", "complex128"},
    {at::kUInt16, "U16", "", "uint16"},
    {at::kUInt32, "U32", "", "uint32"},
    {at::kUInt64, "U64", "", "uint64"},
    {at::kFloat8_e4m3fn, "F8_E4M3", "", "float8_e4m3fn"},
    {at::kFloat8_e5m2, "F8_E5M2", "", "float8_e5m2"},
}};

/// The type that a format calls `name`, or null.
inline const DtypeNames* dtype_called(std::string_view DtypeNames::* format, std::string_view name) {
  const auto* const found = std::ranges::find(kDtypes, name, format);
  return name.empty() || found == kDtypes.end() ? nullptr : found;
}

/// The names of a tensor's type, if `format` can store the tensor.
inline const DtypeNames& dtype_names(std::string_view DtypeNames::* format, const std::string& name,
                                     const at::Tensor& tensor) {
  const auto* const found = std::ranges::find(kDtypes, tensor.scalar_type(), &DtypeNames::dtype);
  if (found == kDtypes.end() || (found->*format).empty() || tensor.layout() != at::kStrided) {
    throw Error(concat("cannot save '", name, "', a ", tensor.layout(), " tensor of type ", tensor.scalar_type(),
                       ": keep it as a dense tensor of a common type"));
  }
  return *found;
}

}  // namespace etude::detail
