// Writes weights into a copy of a TorchScript file. The module is never loaded, since loading runs the file's code
// and trusts its sizes. Only the bytes of tensors change, so the code, the extra files and the metadata stay.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <map>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "etude/formats/detail/output_files.hpp"
#include "etude/formats/detail/pt_reader.hpp"
#include "etude/formats/detail/zip_editor.hpp"
#include "etude/serving/detail/matcher.hpp"

namespace etude::detail {

class TorchScriptFile {
 public:
  explicit TorchScriptFile(const InputFile& file) : file_(file), zip_(file) {
    std::map<std::tuple<std::uint64_t, Shape, Shape, at::ScalarType>, std::size_t> places;
    std::uint64_t bytes = 0;
    for (const PtReader::ScriptTensor& tensor : PtReader::script_tensors_of(file)) {
      const StoredTensor& stored = tensor.stored;
      if (!may_be_weight(tensor)) {
        continue;
      }
      const auto [place, is_new] =
          places.emplace(std::tuple(stored.offset, stored.shape, stored.strides, stored.dtype), stored_.size());
      if (is_new) {
        stored_.push_back(tensor);
        served_.push_back(served_tensor_of(tensor));
        bytes += stored.bytes;
        file.expect(bytes <= kMaxViews * file.size(), "the layout of its tensors");
      }
      served_[place->second].uses.push_back({.name = plain_name(tensor.name)});
    }
    const auto is_quantized = [](const PtReader::ScriptTensor& tensor) { return tensor.scale.has_value(); };
    if (std::ranges::any_of(stored_, is_quantized) && zip_.has_text(".py", "torch.quantize_per_tensor(")) {
      throw InputError(concat(file.name(), " has a static quantization, whose scales were calibrated with the old ",
                              "weights: ", kQuantizeLater));
    }
  }

  Placement write(const TunedWeights& weights, const std::filesystem::path& output, OutputFiles& files) const {
    Matches matches = match_weights(weights, served_, file_.name());
    std::map<std::string, std::vector<Matched>> by_member;
    for (std::size_t i = 0; i < served_.size(); ++i) {
      if (const SourcePtr source = only_source(served_[i], matches.sources[i])) {
        require_default_scale(served_[i], *source);
        by_member[zip_.member_at(stored_[i].stored.offset)].push_back({i, source});
      }
    }
    files.write(output, [&](const File& copy) {
      zip_.copy_to(copy);
      Scales scales;
      for (const auto& [member, tensors] : by_member) {
        if (std::ranges::any_of(tensors, [](const Matched& tensor) { return tensor.source->changed; })) {
          zip_.replace(member, new_storage(member, tensors, scales), copy);
        }
      }
      write_scales(scales, copy);
    });
    return std::move(matches.placement);
  }

 private:
  /// Views may share a storage, but without a limit a small file could make any amount of work.
  static constexpr std::uint64_t kMaxViews = 16;

  static constexpr const char* kQuantizeLater = "convert into the module in floating point, and quantize the result";

  struct Matched {
    std::size_t place;
    SourcePtr source;
  };
  /// New scales by their places in the file.
  using Scales = std::map<std::uint64_t, double>;

  /// An expanded tensor repeats its values, so no trained weight can be written to it.
  static bool may_be_weight(const PtReader::ScriptTensor& tensor) {
    const StoredTensor& stored = tensor.stored;
    for (std::size_t dim = 0; dim < stored.shape.size(); ++dim) {
      if (stored.shape[dim] > 1 && stored.strides[dim] == 0) {
        return false;
      }
    }
    const bool is_real = stored.dtype == at::kFloat || stored.dtype == at::kDouble || stored.dtype == at::kHalf ||
                         stored.dtype == at::kBFloat16;
    const auto count = static_cast<std::uint64_t>(c10::multiply_integers(stored.shape));
    return (is_real || tensor.scale) && count > 0 && count * at::elementSize(stored.dtype) <= stored.bytes;
  }

  /// A quantized Linear keeps its weight and its bias as a pair in `_packed_params`.
  static std::string plain_name(const std::string& name) {
    const std::size_t start = name.find("_packed_params.");
    return start == std::string::npos ? name : name.substr(0, start) + (name.ends_with(".1") ? "bias" : "weight");
  }

  ServedTensor served_tensor_of(const PtReader::ScriptTensor& tensor) const {
    const auto read = [&file = file_, stored = tensor.stored] { return read_stored(file, stored); };
    ServedTensor served{.name = plain_name(tensor.name), .shape = tensor.stored.shape};
    if (!tensor.scale) {
      served.dtype = tensor.stored.dtype;
      served.read = read;
      return served;
    }
    std::string bytes = file_.read(*tensor.scale, 8, "a scale");
    std::ranges::reverse(bytes);
    const auto scale = number_at<double>(bytes);
    file_.expect(scale > 0 && scale <= std::numeric_limits<float>::max(), "the scale of '" + served.name + "'");
    served.read = [read, scale] { return read().to(at::kFloat) * scale; };
    served.quantized_dtype = at::kChar;
    served.read_scales = [scale] { return at::full({}, scale); };
    return served;
  }

  /// The code reads one tensor under all of its names, so those names cannot get different values.
  SourcePtr only_source(const ServedTensor& tensor, const std::vector<SourcePtr>& sources) const {
    SourcePtr first;
    for (const SourcePtr& source : sources) {
      if (source && first && source != first && !source->after(tensor).equal(first->after(tensor))) {
        refuse_shared(tensor.name, *source);
      }
      first = first ? first : source;
    }
    return first;
  }

  [[noreturn]] void refuse_shared(const std::string& tensor, const TensorSource& source) const {
    throw InputError(concat(file_.name(), ": the tensor ", tensor, " shares the memory of ",
                            source.weights.front()->name,
                            " with another weight, and training has made the two differ: untie them in the served "
                            "module, or tie them in training"));
  }

  /// What quantize_dynamic's observer does: one symmetric scale, for the range from -127.5 to 127.5.
  static float step_for(const at::Tensor& values) {
    return std::max(values.abs().max().item<float>() / 127.5F, std::numeric_limits<float>::epsilon());
  }

  /// Another scale comes from another observer, such as one with `reduce_range`, or from weights that are only near.
  void require_default_scale(const ServedTensor& tensor, const TensorSource& source) const {
    if (!tensor.read_scales) {
      return;
    }
    const double ratio = tensor.read_scales().item<double>() / step_for(source.make(&TunedWeight::before));
    if (std::abs(ratio - 1) > (source.is_computed ? 1e-4 : 1e-6)) {
      throw InputError(concat(file_.name(), ": the tensor ", tensor.name, " is near to the starting values of ",
                              source.names.front(), ", but quantize_dynamic's default would give those another scale. ",
                              "Name the file of the model that the run started from, or ", kQuantizeLater));
    }
  }

  static at::Tensor quantized(const at::Tensor& values, double& scale) {
    const float step = step_for(values);
    scale = step;
    return (values * (1 / step)).round_().clamp_(-128, 127).to(at::kChar);
  }

  std::string new_storage(const std::string& member, const std::vector<Matched>& tensors, Scales& scales) const {
    const Region region = zip_.data_of(member);
    std::string bytes = file_.read(region.offset, region.bytes, member);
    std::vector<std::pair<at::Tensor, at::Tensor>> views_and_values;
    for (const auto& [place, source] : tensors) {
      const StoredTensor& stored = stored_[place].stored;
      const at::Tensor view =
          at::from_blob(&bytes[stored.offset - region.offset], stored.shape, stored.strides, at::dtype(stored.dtype));
      const at::Tensor values = source->changed ? source->after(served_[place]) : view.clone();
      const std::optional<std::uint64_t> scale = source->changed ? stored_[place].scale : std::nullopt;
      views_and_values.emplace_back(view, scale ? quantized(values, scales[*scale]) : values);
    }
    for (const auto& [view, values] : views_and_values) {
      view.copy_(values);
    }
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const auto& [view, values] = views_and_values[i];
      if (!view.allclose(values, 0, 0, /*equal_nan=*/true)) {
        refuse_shared(served_[tensors[i].place].name, *tensors[i].source);
      }
    }
    return bytes;
  }

  void write_scales(const Scales& scales, const File& copy) const {
    std::map<std::string, std::string> pickles;
    for (const auto& [offset, scale] : scales) {
      const std::string& member = zip_.member_at(offset);
      const Region region = zip_.data_of(member);
      if (!pickles.contains(member)) {
        pickles[member] = file_.read(region.offset, region.bytes, member);
      }
      std::ranges::reverse_copy(little_endian(scale), &pickles[member][offset - region.offset]);
    }
    for (const auto& [member, bytes] : pickles) {
      zip_.replace(member, bytes, copy);
    }
  }

  const InputFile& file_;
  ZipEditor zip_;
  /// For each distinct tensor, where it is and how the matcher sees it.
  std::vector<PtReader::ScriptTensor> stored_;
  std::vector<ServedTensor> served_;
};

}  // namespace etude::detail
