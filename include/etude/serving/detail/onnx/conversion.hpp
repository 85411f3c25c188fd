// Puts trained weights into the tensors of one ONNX model.
#pragma once

#include <algorithm>
#include <array>
#include <filesystem>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "etude/serving/detail/matcher.hpp"
#include "etude/serving/detail/onnx/copy.hpp"
#include "etude/serving/detail/onnx/hints.hpp"
#include "etude/serving/detail/onnx/quantization.hpp"
#include "etude/serving/detail/onnx/weights.hpp"

namespace etude::detail::onnx {

class Conversion {
 public:
  Conversion(const InputFile& served, OutputFiles& files)
      : files_(&files),
        model_(served),
        values_(model_, files),
        weights_(WeightFinder(model_).find()),
        copy_(model_, values_) {
    tensors_.reserve(weights_.size());
    for (const Weight& weight : weights_) {
      tensors_.push_back(served_tensor(weight));
    }
  }

  Placement write(const TunedWeights& tuned, const std::filesystem::path& output) && {
    Matches matches = match_weights(tuned, tensors_, model_.file().name());
    std::vector<SchemeSet> schemes(weights_.size());
    for (std::size_t i = 0; i < weights_.size(); ++i) {
      if (weights_[i].scales) {
        schemes[i] = vote(weights_[i], tensors_[i], matches.sources[i]);
      }
    }
    for (std::size_t i = 0; i < weights_.size(); ++i) {
      const std::vector<SourcePtr>& sources = matches.sources[i];
      if (std::ranges::none_of(sources, is_changed)) {
        continue;
      }
      if (weights_[i].scales) {
        set_quantized(weights_[i], tensors_[i], sources.front(), chosen(schemes[i]));
      } else {
        set_floats(*weights_[i].values, tensors_[i], sources);
      }
    }
    std::move(copy_).write(output, *files_);
    return std::move(matches.placement);
  }

 private:
  static bool is_changed(const SourcePtr& source) { return source && source->changed; }

  Quantizer stored_quantizer(const Weight& weight) const {
    return {values_.read(*weight.scales).reshape(weight.channels),
            weight.zero_points ? values_.read(*weight.zero_points).reshape(weight.channels)
                               : at::zeros(weight.channels, weight.values->dtype)};
  }

  ServedTensor served_tensor(const Weight& weight) const {
    ServedTensor tensor = describe(*weight.values);
    tensor.read = [this, &weight] {
      const at::Tensor stored = values_.read(*weight.values);
      return weight.scales ? stored_quantizer(weight).dequantize(stored) : stored;
    };
    if (weight.scales) {
      tensor.quantized_dtype = std::exchange(tensor.dtype, weight.scales->dtype);
      tensor.read_scales = [this, &weight] { return stored_quantizer(weight).scales; };
    }
    return tensor;
  }

  [[noreturn]] void refuse(const ServedTensor& tensor, const std::string& problem) const {
    throw InputError(concat(model_.file().name(), ": the tensor ", tensor.name, " ", problem));
  }

  /// Finds the schemes under which the starting weights give the stored scales, whether those weights changed or not.
  SchemeSet vote(const Weight& weight, const ServedTensor& tensor, const std::vector<SourcePtr>& sources) {
    const SourcePtr& source = sources.front();
    if (std::ranges::any_of(sources, is_changed) && std::ranges::count(sources, source) != std::ssize(sources)) {
      refuse(tensor,
             "is quantized, and holds several weights that started equal: convert into the float model, and quantize "
             "the result");
    }
    if (!source) {
      return {};
    }
    const at::Tensor before = source->make(&TunedWeight::before).to(tensor.dtype).reshape(tensor.shape);
    SchemeSet schemes = Ranges(before, weight.channels).schemes_of(stored_quantizer(weight), source->is_computed);
    for (std::size_t i = 0; i < kSchemes.size(); ++i) {
      // With no tensor of zero points, the new ones must be zero too.
      schemes[i] =
          schemes[i] && (weight.zero_points != nullptr || (kSchemes[i].is_symmetric && kSchemes[i].dtype == at::kChar));
      votes_[i] += schemes[i] ? 1 : 0;
    }
    if (schemes.none()) {
      refuse(tensor, concat("is near to the starting values of ", source->names.front(),
                            ", but quantize_dynamic would give those other scales. ",
                            "Name the file that was made from the model that the run started from. If another tool "
                            "quantized that file, convert into the float model"));
    }
    return schemes;
  }

  /// Several schemes fit a weight of zeros, so the file's other tensors decide.
  const Scheme& chosen(const SchemeSet& schemes) const {
    std::size_t best = 0;
    for (std::size_t i = 0; i < kSchemes.size(); ++i) {
      best = schemes[i] && (!schemes[best] || votes_[i] > votes_[best]) ? i : best;
    }
    return kSchemes[best];
  }

  void set_quantized(const Weight& weight, const ServedTensor& tensor, const SourcePtr& source, const Scheme& scheme) {
    const Quantizer quantizer = Ranges(source->after(tensor), weight.channels).quantizer(scheme);
    copy_.set_values(*weight.values,
                     [&tensor, source, quantizer] { return quantizer.quantize(source->after(tensor)); });
    copy_.set_values(*weight.scales, [quantizer] { return quantizer.scales; });
    if (weight.zero_points) {
      copy_.set_values(*weight.zero_points, [quantizer] { return quantizer.zero_points; });
    }
  }

  /// The use whose weight stays in a tensor that is split: one that cannot move, or else the one that names the tensor.
  static std::size_t keeper_of(const Constant& constant, const std::vector<SourcePtr>& sources) {
    const auto fixed = std::ranges::find(constant.readers, false, &Reader::can_move);
    if (fixed != constant.readers.end()) {
      return fixed - constant.readers.begin();
    }
    const auto named = std::ranges::find_if(
        sources, [&](const SourcePtr& source) { return source && name_distance(constant.name, source->names); });
    return named == sources.end() ? 0 : named - sources.begin();
  }

  /// Weights that started equal and were merged get tensors of their own again.
  void set_floats(const Constant& constant, const ServedTensor& tensor, const std::vector<SourcePtr>& sources) {
    const auto values_of = [&](const SourcePtr& source) -> MakeValues {
      return [this, &constant, &tensor, source] { return source ? source->after(tensor) : values_.read(constant); };
    };
    const auto if_changed = [](const SourcePtr& source) { return is_changed(source) ? source : nullptr; };
    const SourcePtr keeper = if_changed(sources[keeper_of(constant, sources)]);
    if (keeper) {
      copy_.set_values(constant, values_of(keeper));
    }
    std::map<SourcePtr, std::string> added;
    for (std::size_t i = 0; i < constant.readers.size(); ++i) {
      const SourcePtr source = if_changed(sources[i]);
      if (source == keeper) {
        continue;
      }
      if (!constant.readers[i].can_move) {
        refuse(tensor,
               "holds several weights that started equal, and cannot be split where it is read: export the model "
               "again, with a newer opset and no functions");
      }
      if (!added.contains(source)) {
        added[source] = copy_.add_like(constant, source ? source->names.front() : "constant", values_of(source));
      }
      copy_.redirect(constant.readers[i], added[source]);
    }
  }

  OutputFiles* files_;
  Model model_;
  Values values_;
  std::vector<Weight> weights_;
  std::vector<ServedTensor> tensors_;
  ModelCopy copy_;
  std::array<std::size_t, kSchemes.size()> votes_{};
};

}  // namespace etude::detail::onnx
