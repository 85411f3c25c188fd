// TensorBoard's event files: TFRecord frames around protocol buffers.
#pragma once

#include <bit>
#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "etude/core/detail/bytes.hpp"

namespace etude::detail {

/// CRC-32C, rotated and shifted as TFRecord has it.
inline std::uint32_t masked_crc(std::string_view bytes) {
  std::uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<unsigned char>(byte);
    for (int bit = 0; bit < 8; ++bit) {
      crc = (crc >> 1U) ^ ((crc & 1U) * 0x82f63b78U);
    }
  }
  return std::rotr(~crc, 15) + 0xa282ead8U;
}

/// A protocol buffer whose fields are numbered below 16.
class Message {
 public:
  Message& integer(unsigned field, std::uint64_t value) { return add(field, 0, varint(value)); }
  Message& real(unsigned field, double value) { return add(field, 1, little_endian(value)); }
  Message& real(unsigned field, float value) { return add(field, 5, little_endian(value)); }
  Message& text(unsigned field, const std::string& value) { return add(field, 2, varint(value.size()) + value); }
  const std::string& bytes() const { return bytes_; }

 private:
  static std::string varint(std::uint64_t value) {
    std::string bytes;
    for (; value >= 0x80; value >>= 7U) {
      bytes += static_cast<char>(value | 0x80U);
    }
    return bytes + static_cast<char>(value);
  }

  Message& add(unsigned field, unsigned wire_type, const std::string& value) {
    bytes_ += static_cast<char>((field << 3U) | wire_type) + value;
    return *this;
  }

  std::string bytes_;
};

/// An Event with the time, the step, and `content` as its field `kind`.
inline std::string event_record(std::int64_t step, unsigned kind, const std::string& content) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  const std::string event = Message().real(1, now.count()).integer(2, step).text(kind, content).bytes();
  const std::string length = little_endian<std::uint64_t>(event.size());
  return length + little_endian(masked_crc(length)) + event + little_endian(masked_crc(event));
}

/// A file's first events. They make a running TensorBoard forget the points from `first_step` on.
inline std::string opening_records(std::int64_t first_step) {
  return event_record(0, 3, "brain.Event:2") + event_record(first_step, 7, Message().integer(1, 1).bytes());
}

inline std::string scalars_record(std::int64_t step, const std::vector<std::pair<std::string, double>>& scalars) {
  Message summary;
  for (const auto& [tag, value] : scalars) {
    summary.text(1, Message().text(1, tag).real(2, static_cast<float>(value)).bytes());
  }
  return event_record(step, 5, summary.bytes());
}

}  // namespace etude::detail
