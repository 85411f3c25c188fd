// Reads a tensor's values, from the ONNX file or from a data file beside it.
#pragma once

#include <ATen/ATen.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstring>
#include <filesystem>
#include <map>
#include <string>
#include <system_error>

#include "etude/formats/detail/output_files.hpp"
#include "etude/serving/detail/onnx/model.hpp"

namespace etude::detail::onnx {

static_assert(std::endian::native == std::endian::little, "ONNX files are little-endian");

/// Where an external tensor's bytes are.
struct Extent {
  const std::filesystem::path* path = nullptr;
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

class Values {
 public:
  /// Checks every external tensor's place, and protects the data files from being written over.
  Values(const Model& model, OutputFiles& files) : file_(&model.file()) {
    for (const Constant& constant : model.constants()) {
      if (constant.is_external) {
        extents_[&constant] = locate(constant, files);
      }
    }
  }

  const Extent& extent_of(const Tensor& tensor) const { return extents_.at(&tensor); }

  /// In the tensor's own type, which must be known.
  at::Tensor read(const Tensor& tensor) const {
    at::Tensor values = at::empty(tensor.shape, at::TensorOptions(at::kCPU).dtype(tensor.dtype));
    auto* target = static_cast<char*>(values.data_ptr());
    if (tensor.is_external) {
      const Extent& extent = extent_of(tensor);
      InputFile(*extent.path).read_into(target, extent.offset, extent.bytes);
    } else if (tensor.raw) {
      std::ranges::copy(*tensor.raw, target);
    } else {
      read_typed(tensor, target);
    }
    return values;
  }

 private:
  struct DataFile {
    std::uint64_t size = 0;
    std::uint64_t claimed = 0;
  };

  /// Types of under 32 bits are varints that hold the values' bits.
  void read_typed(const Tensor& tensor, char* target) const {
    const std::string what = concat("the tensor ", tensor.name);
    std::uint64_t left = tensor.bytes();
    const auto put = [&](const void* bytes, std::size_t count) {
      file_->expect(count <= left, what);
      target = std::copy_n(static_cast<const char*>(bytes), count, target);
      left -= count;
    };
    const std::size_t width = c10::elementSize(tensor.dtype);
    if (width < sizeof(float)) {
      for_each_int(tensor.message, TensorField::kInts, [&](std::int64_t bits) { put(&bits, width); });
    }
    for_each_field(tensor.message, [&](protozero::pbf_reader field) {
      if (width < sizeof(float) ||
          field.tag() != (width == sizeof(float) ? TensorField::kFloats : TensorField::kDoubles)) {
        return;
      }
      if (has_bytes(field)) {
        const std::string_view packed = bytes_of(field);
        put(packed.data(), packed.size());
      } else if (!has_varint(field)) {
        const std::uint64_t bits =
            field.wire_type() == protozero::pbf_wire_type::fixed32 ? field.get_fixed32() : field.get_fixed64();
        put(&bits, width);
      }
    });
    file_->expect(left == 0, what);
  }

  std::optional<std::uint64_t> number_of(const Tensor& tensor, std::string_view key) const {
    const auto text = entry_of(tensor.message, TensorField::kExternal, key);
    if (!text) {
      return std::nullopt;
    }
    std::uint64_t number = 0;
    const auto [end, problem] = std::from_chars(std::to_address(text->begin()), std::to_address(text->end()), number);
    file_->expect(problem == std::errc{} && end == std::to_address(text->end()),
                  concat("the ", key, " of the tensor ", tensor.name));
    return number;
  }

  /// In Hugging Face's cache the model and its data are both links, into one other folder.
  std::filesystem::path path_of(std::string_view location) const {
    namespace fs = std::filesystem;
    const fs::path folder = fs::absolute(file_->path()).parent_path();
    const auto is_inside = [](const fs::path& relative) {
      return !relative.empty() && relative.is_relative() &&
             std::ranges::find(relative, fs::path("..")) == relative.end();
    };
    if (location.size() < 4096 && location.find('\0') == std::string_view::npos && is_inside(location)) {
      std::error_code code;
      fs::path path = fs::canonical(folder / location, code);
      if (code) {
        throw InputError(concat(file_->name(), " keeps its weights in ", (folder / location).string(),
                                ", which cannot be opened: ", code.message(), ". Copy that file with the model"));
      }
      if (is_inside(path.lexically_relative(fs::canonical(folder, code))) ||
          is_inside(path.lexically_relative(fs::canonical(file_->path(), code).parent_path()))) {
        return path;
      }
    }
    throw InputError(concat(file_->name(), " keeps its weights in '", location.substr(0, 200),
                            "', which is outside its folder and is not read: save the model with its data beside it"));
  }

  Extent locate(const Tensor& tensor, OutputFiles& files) {
    const std::string_view location = entry_of(tensor.message, TensorField::kExternal, "location").value_or("");
    const auto [place, is_new] = data_files_.try_emplace(path_of(location));
    DataFile& data = place->second;
    if (is_new) {
      data.size = InputFile(place->first).size();
      files.protect(place->first);
    }
    const std::uint64_t offset = number_of(tensor, "offset").value_or(0);
    const std::uint64_t rest = data.size - std::min(offset, data.size);
    const std::uint64_t bytes = number_of(tensor, "length").value_or(tensor.is_known() ? tensor.bytes() : rest);
    // Tied tensors may share their bytes, but a small file must not stand for a huge model.
    data.claimed += bytes;
    if (bytes > rest || data.claimed / 4 > data.size || (tensor.is_known() && bytes != tensor.bytes())) {
      throw Damaged(concat(place->first.string(), " does not hold the tensor ", tensor.name, " of ", file_->name(),
                           ": copy or save both files again"));
    }
    return {&place->first, offset, bytes};
  }

  const InputFile* file_;
  std::map<std::filesystem::path, DataFile> data_files_;
  std::map<const Tensor*, Extent> extents_;
};

}  // namespace etude::detail::onnx
