// Copies a Protobuf message with some of its fields replaced, at any depth, and every other byte as it was.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <protozero/varint.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "etude/formats/files.hpp"
#include "etude/serving/detail/onnx/messages.hpp"

namespace etude::detail::onnx {

/// Bytes whose number is known before they are made, so that only one tensor is in memory at a time.
class Content {
 public:
  Content() = default;
  Content(std::uint64_t size, std::function<void(const File&)> write) : size_(size), parts_{std::move(write)} {}

  static Content of(std::string bytes) {
    const std::uint64_t size = bytes.size();
    return {size, [bytes = std::move(bytes)](const File& file) { file.write(bytes); }};
  }

  /// The bytes must outlive the content.
  static Content kept(std::string_view bytes) {
    return {bytes.size(), [bytes](const File& file) { file.write(bytes); }};
  }

  static Content field(std::uint32_t number, Content payload) {
    std::string head;
    protozero::write_varint(std::back_inserter(head),
                            (number << 3U) | static_cast<std::uint32_t>(protozero::pbf_wire_type::length_delimited));
    protozero::write_varint(std::back_inserter(head), payload.size());
    Content content = of(std::move(head));
    content.append(std::move(payload));
    return content;
  }

  std::uint64_t size() const { return size_; }

  void append(Content more) {
    size_ += more.size_;
    std::ranges::move(more.parts_, std::back_inserter(parts_));
  }

  void write_to(const File& file) const {
    for (const auto& write : parts_) {
      write(file);
    }
  }

 private:
  std::uint64_t size_ = 0;
  std::vector<std::function<void(const File&)>> parts_;
};

/// Copies a message, but for each field for which `replace(field)` gives content.
template <class Replace>
Content rebuilt(std::string_view message, const Replace& replace) {
  Content content;
  std::size_t kept = 0;
  std::size_t start = 0;
  for (protozero::pbf_reader reader(message.data(), message.size()); reader.next();) {
    std::optional<Content> replacement = replace(reader);
    reader.skip();
    const std::size_t end = message.size() - reader.length();
    if (replacement) {
      content.append(Content::kept(message.substr(kept, start - kept)));
      content.append(std::move(*replacement));
      kept = end;
    }
    start = end;
  }
  content.append(Content::kept(message.substr(kept)));
  return content;
}

inline Content without_fields(std::string_view message, const std::vector<std::uint32_t>& numbers) {
  return rebuilt(message, [&](const protozero::pbf_reader& field) {
    return std::ranges::find(numbers, field.tag()) == numbers.end() ? std::nullopt : std::optional(Content());
  });
}

/// A string or an inner message is known by the address of its first byte, so it must not be empty.
class Edits {
 public:
  void replace(std::string_view payload, Content content) {
    edits_[address_of(payload)] = {.whole = std::move(content)};
  }

  /// Adds a field at a message's end.
  void append(std::string_view message, Content field) { edits_[address_of(message)].more.append(std::move(field)); }

  Content applied(std::string_view message) const {
    const auto edit = edits_.find(address_of(message));
    if (edit != edits_.end() && edit->second.whole) {
      return *edit->second.whole;
    }
    Content content = rebuilt(message, [&](const protozero::pbf_reader& field) {
      return has_bytes(field) && touches(bytes_of(field))
                 ? std::optional(Content::field(field.tag(), applied(bytes_of(field))))
                 : std::nullopt;
    });
    if (edit != edits_.end()) {
      content.append(edit->second.more);
    }
    return content;
  }

 private:
  struct Edit {
    std::optional<Content> whole{};
    Content more{};
  };

  static const char* address_of(std::string_view payload) { return std::to_address(payload.begin()); }

  bool touches(std::string_view payload) const {
    const auto next = edits_.lower_bound(address_of(payload));
    return next != edits_.end() && next->first < std::to_address(payload.end());
  }

  std::map<const char*, Edit> edits_;
};

}  // namespace etude::detail::onnx
