// A copy of an ONNX model in which tensors have new values.
#pragma once

#include <algorithm>
#include <filesystem>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "etude/serving/detail/onnx/edits.hpp"
#include "etude/serving/detail/onnx/values.hpp"

namespace etude::detail::onnx {

/// Gives values of a tensor's type and number, when they are written.
using MakeValues = std::function<at::Tensor()>;

class ModelCopy {
 public:
  ModelCopy(const Model& model, const Values& values)
      : model_(&model), values_(&values), names_(model.added_names().begin(), model.added_names().end()) {}

  void set_values(const Tensor& tensor, MakeValues make) {
    Content content = content_of(tensor, std::move(make));
    if (tensor.is_external) {
      external_[&tensor] = std::move(content);
    } else if (tensor.raw) {
      edits_.replace(*tensor.raw, std::move(content));
    } else {
      edits_.replace(tensor.message, with_raw_data(tensor, std::move(content), {}));
    }
  }

  /// Adds an initializer of a tensor's type and shape, and gives its name, which ends in `name`.
  std::string add_like(const Tensor& tensor, const std::string& name, MakeValues make) {
    std::string unique = concat(kAddedPrefix, ".", name);
    while (!names_.insert(unique).second) {
      unique = concat(kAddedPrefix, names_.size(), "_", unique);
    }
    Content message = with_raw_data(tensor, content_of(tensor, std::move(make)), {TensorField::kName});
    message.append(Content::field(TensorField::kName, Content::of(unique)));
    edits_.append(model_->graph(), Content::field(GraphField::kInitializer, std::move(message)));
    return unique;
  }

  void redirect(const Reader& reader, const std::string& name) { edits_.replace(reader.input, Content::of(name)); }

  /// All external tensors go into one file of the copy's own, "<output>.data".
  void write(const std::filesystem::path& output, OutputFiles& files) && {
    const std::filesystem::path data_path = output.string() + ".data";
    Content data;
    bool has_data = false;
    for (const Constant& constant : model_->constants()) {
      if (constant.is_external) {
        add_external(constant, data_path.filename().string(), data);
        has_data = true;
      }
    }
    const Content model = edits_.applied(model_->bytes());
    if (model.size() > kMaxFileBytes) {
      throw InputError(
          concat("the copy of ", model_->file().name(), " would pass 2 GiB: save that model with external data"));
    }
    if (has_data) {
      files.write(data_path, [&](const File& file) { data.write_to(file); });
    }
    files.write(output, [&](const File& file) { model.write_to(file); });
  }

 private:
  static Content content_of(const Tensor& tensor, MakeValues make) {
    return {tensor.bytes(), [&tensor, make = std::move(make)](const File& file) {
              const at::Tensor values = make().contiguous();
              TORCH_INTERNAL_ASSERT(values.scalar_type() == tensor.dtype && values.nbytes() == tensor.bytes());
              file.write({static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
            }};
  }

  static Content with_raw_data(const Tensor& tensor, Content values, std::vector<std::uint32_t> dropped) {
    dropped.insert(dropped.end(), {TensorField::kFloats, TensorField::kInts, TensorField::kRaw, TensorField::kDoubles,
                                   TensorField::kExternal, TensorField::kLocation});
    Content message = without_fields(tensor.message, dropped);
    message.append(Content::field(TensorField::kRaw, std::move(values)));
    return message;
  }

  static Content copied(const Extent& extent) {
    return {extent.bytes, [extent](const File& file) {
              constexpr std::uint64_t kBlock = 1U << 22U;
              const InputFile data(*extent.path);
              for (std::uint64_t done = 0; done < extent.bytes; done += kBlock) {
                file.write(data.read(extent.offset + done, std::min(kBlock, extent.bytes - done), "a tensor"));
              }
            }};
  }

  void add_external(const Tensor& tensor, const std::string& location, Content& data) {
    const Extent& extent = values_->extent_of(tensor);
    // Runtimes map large tensors into memory, and Windows maps only from multiples of 64 KiB.
    const std::uint64_t alignment = extent.bytes >= (1U << 20U) ? 1U << 16U : 64;
    data.append(Content::of(std::string((alignment - (data.size() % alignment)) % alignment, '\0')));
    Content message = without_fields(tensor.message, {TensorField::kExternal});
    for (const auto& [key, value] : {std::pair("location", location), std::pair("offset", std::to_string(data.size())),
                                     std::pair("length", std::to_string(extent.bytes))}) {
      Content entry = Content::field(EntryField::kKey, Content::of(key));
      entry.append(Content::field(EntryField::kValue, Content::of(value)));
      message.append(Content::field(TensorField::kExternal, std::move(entry)));
    }
    edits_.replace(tensor.message, std::move(message));
    const auto changed = external_.find(&tensor);
    data.append(changed == external_.end() ? copied(extent) : std::move(changed->second));
  }

  const Model* model_;
  const Values* values_;
  Edits edits_;
  std::map<const Tensor*, Content> external_;
  std::set<std::string> names_;
};

}  // namespace etude::detail::onnx
