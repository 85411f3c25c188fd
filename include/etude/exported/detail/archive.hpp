// The members of a `.pt2` file: JSON, raw tensors and other bytes. Its pickles are never opened.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "etude/exported/detail/schema.hpp"
#include "etude/formats/detail/stored_tensor.hpp"
#include "etude/formats/detail/strict_json.hpp"
#include "etude/formats/detail/zip.hpp"

namespace etude::detail::pt2 {

class Archive {
 public:
  static constexpr std::uint64_t kMaxTextBytes = std::uint64_t{256} << 20U;
  static constexpr std::int64_t kMaxJsonValues = 8'000'000;

  /// The file must outlive the archive.
  explicit Archive(const InputFile& file) : file_(file), zip_(file_) {
    if (has("data.pkl")) {
      throw Refusal("it is from torch.save or TorchScript, not from torch.export: export the model with etude-export");
    }
    if (has("serialized_exported_program.json") || has("data/weights/model.pt")) {
      throw Refusal("it keeps its weights in a pickle, as PyTorch did before 2.9: export it with a later PyTorch");
    }
    if (has("byteorder") && text("byteorder") != "little") {
      throw Refusal("it was written on a big-endian machine: export it on a little-endian one");
    }
  }

  bool has(const std::string& name) const { return zip_.find(name).has_value(); }

  /// The rest of the name of each member that starts with `folder`.
  std::vector<std::string> names_in(const std::string& folder) const { return zip_.names_in(folder); }

  std::string text(const std::string& name) {
    const Region region = claim(name);
    if (region.bytes > kMaxTextBytes) {
      throw Refusal(concat("its ", name, " has more than ", kMaxTextBytes >> 20U, " MiB, which is the limit"));
    }
    return file_.read(region.offset, region.bytes, name);
  }

  json parse(const std::string& name) {
    const std::string content = text(name);
    try {
      return StrictJson::parse(content, /*comments=*/false, kMaxJsonValues);
    } catch (const InputError& error) {
      refuse_damaged(name + ": " + error.what());
    }
  }

  /// The tensor of one entry of an index in `folder`. Entries that describe the same tensor get the same tensor, which
  /// is how weights are tied, and other views of one record share its memory.
  at::Tensor tensor(const std::string& folder, const std::string& name, const json& entry) {
    if (entry.at("use_pickle").get<bool>()) {
      throw Refusal("it keeps '" + name + "' in a pickle, which etude never opens: make that a plain tensor");
    }
    const std::string record = folder + string_in(entry.at("path_name"));
    const json& meta = entry.at("tensor_meta");
    at::Tensor& tensor = tensors_[concat(record, " ", entry.at("is_param").get<bool>(), meta.dump())];
    if (!tensor.defined()) {
      tensor = view_of(storage_of(record), meta, name);
    }
    return tensor;
  }

 private:
  /// Members could overlap, so that a small file fills the memory. No member is read twice, so the sum shows that.
  Region claim(const std::string& name) {
    const std::optional<Region> region = zip_.find(name);
    if (!region) {
      throw Refusal("it has no " + name + ": give a file from etude-export or torch.export.save");
    }
    claimed_ += region->bytes;
    expect(claimed_ <= file_.size(), "its members overlap");
    return *region;
  }

  const at::Tensor& storage_of(const std::string& record) {
    at::Tensor& bytes = records_[record];
    if (!bytes.defined()) {
      const Region region = claim(record);
      bytes = at::empty({static_cast<std::int64_t>(region.bytes)}, at::kByte);
      file_.read_into(bytes.mutable_data_ptr(), region.offset, region.bytes);
    }
    return bytes;
  }

  static Shape sizes_in(const json& list) {
    Shape sizes;
    for (const json& size : array_in(list)) {
      sizes.push_back(integer_in(size.at("as_int")));
    }
    return sizes;
  }

  static at::Tensor view_of(const at::Tensor& bytes, const json& meta, const std::string& name) {
    const at::ScalarType dtype = dtype_in(meta.at("dtype"));
    const at::TensorOptions options = at::dtype(dtype).layout(layout_in(meta.at("layout")));
    const Shape shape = sizes_in(meta.at("sizes"));
    const Shape strides = sizes_in(meta.at("strides"));
    const auto offset = static_cast<std::uint64_t>(integer_in(meta.at("storage_offset").at("as_int")));
    const std::uint64_t room = bytes.numel() / at::elementSize(dtype);
    const std::optional<std::uint64_t> extent = extent_of(shape, strides);
    if (extent == 0) {
      return at::empty(shape, options);
    }
    if (!extent || offset > room || *extent > room - offset) {
      refuse_damaged("'" + name + "' does not fit its record");
    }
    const auto begin = static_cast<std::int64_t>(offset);
    if (dtype == at::kBool) {  // any other byte is undefined behaviour
      bytes.narrow(0, begin, static_cast<std::int64_t>(*extent)).clamp_max_(1);
    }
    return at::empty({0}, options).set_(bytes.storage(), begin, shape, strides);
  }

  const InputFile& file_;
  ZipDirectory zip_;
  std::uint64_t claimed_ = 0;
  std::map<std::string, at::Tensor> records_;
  std::map<std::string, at::Tensor> tensors_;
};

}  // namespace etude::detail::pt2
