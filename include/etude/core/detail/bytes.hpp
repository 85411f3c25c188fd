// Numbers as the bytes that files and messages hold.
#pragma once

#include <bit>
#include <cstddef>
#include <cstring>
#include <string>
#include <string_view>

namespace etude::detail {

static_assert(std::endian::native == std::endian::little, "etude: its file formats need a little-endian machine");

/// The little-endian number at `offset`, which the caller has checked.
template <class T>
T number_at(std::string_view bytes, std::size_t offset = 0) {
  T value{};
  std::memcpy(&value, &bytes[offset], sizeof value);
  return value;
}

template <class T>
std::string little_endian(T value) {
  std::string bytes(sizeof value, '\0');
  std::memcpy(bytes.data(), &value, sizeof value);
  return bytes;
}

}  // namespace etude::detail
