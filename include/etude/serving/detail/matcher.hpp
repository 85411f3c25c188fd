// Finds a model's weights among the tensors of a served file, by their starting values and their names.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "etude/serving/detail/match/forms.hpp"
#include "etude/serving/detail/match/pieces.hpp"
#include "etude/serving/detail/placement.hpp"

namespace etude::detail {

struct Matches {
  Placement placement{};
  /// For each tensor, a source for each use, or one source if the tensor lists no uses. Null stands for no weight.
  /// Uses that can go on sharing the tensor have the same pointer.
  std::vector<std::vector<SourcePtr>> sources{};
};

class WeightMatcher {
 public:
  WeightMatcher(const TunedWeights& weights, std::string file)
      : weights_(&weights), file_(std::move(file)), forms_(weights), pieces_(weights) {}

  Matches match(const std::vector<ServedTensor>& tensors) && {
    std::vector<const ServedTensor*> others;
    for (const ServedTensor& tensor : tensors) {
      matches_.sources.emplace_back(std::max<std::size_t>(tensor.uses.size(), 1));
      if (c10::multiply_integers(tensor.shape) > 0 && !match_whole(tensor, matches_.sources.back())) {
        others.push_back(&tensor);
      }
    }
    for (const ServedTensor* tensor : others) {
      const SourcePtr source = match_derived(*tensor);
      std::ranges::fill(matches_.sources[tensor - tensors.data()], source);
      record(*tensor, source);
    }
    return std::move(matches_);
  }

 private:
  using Sources = std::vector<SourcePtr>;

  static std::vector<TensorUse> uses_of(const ServedTensor& tensor) {
    return tensor.uses.empty() ? std::vector<TensorUse>{{.name = tensor.name}} : tensor.uses;
  }

  /// Of several forms of one weight, only the best is kept, and a copy comes before arithmetic.
  Sources fitting(const ObservedTensor& observed) const {
    Sources sources;
    std::vector<std::pair<bool, double>> ranks;
    for (const auto& [source, sample] : forms_.with_size(observed.values().numel())) {
      if (!observed.may_fit(sample, source->is_computed)) {
        continue;
      }
      const at::Tensor values = source->make(&TunedWeight::before).squeeze();
      const std::pair rank(source->is_computed, observed.misfit(values, source->is_computed));
      // Only its shape tells whether a matrix of zeros is transposed.
      if (rank.second > 1 ||
          (observed.uniform() && values.dim() > 1 && values.sizes() != observed.values().squeeze().sizes())) {
        continue;
      }
      const std::size_t rival = rank.first ? rival_of(*source, sources) : sources.size();
      if (rival == sources.size()) {
        sources.push_back(source);
        ranks.push_back(rank);
      } else if (rank < ranks[rival]) {
        sources[rival] = source;
        ranks[rival] = rank;
      }
    }
    return sources;
  }

  static std::size_t rival_of(const TensorSource& source, const Sources& sources) {
    const auto is_rival = [&](const SourcePtr& other) {
      return other->names == source.names &&
             (!other->is_computed || (other->weights == source.weights && other->form == source.form));
    };
    return std::ranges::find_if(sources, is_rival) - sources.begin();
  }

  static bool end_equal(const SourcePtr& a, const SourcePtr& b) {
    return a == b || (!a->changed && !b->changed) ||
           a->make(&TunedWeight::after).flatten().equal(b->make(&TunedWeight::after).flatten());
  }

  static bool end_equal(const Sources& sources) {
    return std::ranges::all_of(sources, [&](const SourcePtr& source) { return end_equal(source, sources.front()); });
  }

  /// The source whose name is nearest, and at most `reach` modules away. Null if two that differ are as near.
  static SourcePtr named(const std::string& name, const Sources& sources, std::size_t reach = SIZE_MAX) {
    Sources nearest;
    for (const SourcePtr& source : sources) {
      if (const auto distance = name_distance(name, source->names); distance && *distance <= reach) {
        nearest.resize(*distance < reach ? 0 : nearest.size());
        nearest.push_back(source);
        reach = *distance;
      }
    }
    return !nearest.empty() && end_equal(nearest) ? nearest.front() : nullptr;
  }

  /// Any module may hold scalars beside its weights, so a scope does not identify a single value.
  static SourcePtr chosen_by(const TensorUse& use, const Sources& sources, bool is_scalar) {
    const std::string scoped = is_scalar ? "" : use.scoped_name;
    SourcePtr source = named(scoped, sources, 0);
    source = source ? source : named(use.name, sources);
    return source ? source : named(scoped, sources);
  }

  /// Whether the tensor is some weights' whole form. Fills `chosen` if so.
  bool match_whole(const ServedTensor& tensor, Sources& chosen) {
    const ObservedTensor observed(tensor);
    const Sources sources = fitting(observed);
    if (sources.empty()) {
      return false;
    }
    if (!observed.uniform() && end_equal(sources)) {
      std::ranges::fill(chosen, sources.front());
      record(tensor, sources.front());
      std::ranges::for_each(sources, [&](const SourcePtr& source) { mark_found(*source); });
      return true;
    }
    const auto has_name = [&](const SourcePtr& source) {
      return name_distance(tensor.name, source->names).has_value();
    };
    const bool is_weight =
        !observed.uniform() || tensor.origin == Origin::weights || std::ranges::any_of(sources, has_name);
    const bool matters = std::ranges::any_of(sources, &TensorSource::changed);
    const std::vector<TensorUse> uses = uses_of(tensor);
    std::set<SourcePtr> recorded;
    for (std::size_t i = 0; i < uses.size(); ++i) {
      chosen[i] = chosen_by(uses[i], sources, observed.values().numel() == 1);
      if (!chosen[i] && is_weight && matters && !(uses[i].takes_constants && observed.uniform())) {
        refuse_ambiguous(tensor, sources);
      }
      if (recorded.insert(chosen[i]).second) {
        record(tensor, chosen[i]);
      }
    }
    // A uniform tensor of another model equals some weight of this model too.
    return !observed.uniform() || recorded != std::set<SourcePtr>{nullptr} || std::ranges::any_of(sources, has_name) ||
           tensor.origin == Origin::weights;
  }

  /// Gives null for a constant of the graph, and refuses a tensor that would keep a weight's old values.
  SourcePtr match_derived(const ServedTensor& tensor) {
    const ObservedTensor observed(tensor);
    if (!observed.uniform()) {
      require_no_adapter(tensor);
      const WeightPieces::Result pieces = pieces_.find(observed);
      if (pieces.source) {
        return pieces.source;
      }
      if (SourcePtr source = match_similar(tensor, observed)) {
        require_no_other_input(tensor, source->weights);
        return source;
      }
      if (pieces.doubt) {
        refuse_unknown(tensor, "holds a piece of " + pieces.doubt->name + ", but cannot be rebuilt from such pieces");
      }
    }
    require_constant(tensor, observed);
    // A table of sines, whose largest value is cos 0, may have just the size of an embedding.
    if (!observed.uniform() && observed.values().squeeze().dim() >= 2 && observed.values().max().item<float>() != 1) {
      matches_.placement.unmatched.emplace(observed.values().numel(), tensor.name);
    }
    return nullptr;
  }

  /// A tensor that rises and falls with a weight is that weight times a constant, or a reason to refuse.
  SourcePtr match_similar(const ServedTensor& tensor, const ObservedTensor& observed) const {
    const std::int64_t count = observed.values().numel();
    if (count < 8) {
      return nullptr;
    }
    const double threshold = count < 32 ? 0.99 : 0.8;  // beyond chance
    SourcePtr similar;
    Sources scaled;
    for (const auto& [source, sample] : forms_.with_size(count)) {
      if (std::abs(correlation_of(sample.data(), observed.sample().data(), std::ssize(sample))) < 0.6) {
        continue;
      }
      const at::Tensor weight = source->make(&TunedWeight::before).to(at::kFloat).contiguous();
      if (std::abs(correlation_of(weight.const_data_ptr<float>(), observed.values().const_data_ptr<float>(), count)) <
          threshold) {
        continue;
      }
      if (SourcePtr multiple = as_multiple(*source, weight, observed)) {
        scaled.push_back(std::move(multiple));
      } else if (const TunedWeight& first = *source->weights.front();
                 source->changed || (!first.is_buffer && !matches_.placement.found.contains(first.name))) {
        similar = similar ? similar : source;
      }
    }
    if (!scaled.empty() && !end_equal(scaled)) {
      refuse_ambiguous(tensor, scaled);
    }
    if (scaled.empty() && similar) {
      refuse_unknown(tensor, "is near to the starting values of " + similar->names.front() + ", but not equal to them");
    }
    return scaled.empty() ? nullptr : scaled.front();
  }

  /// Whether a weight has been divided by a measure of its own size, which training has changed with the weight.
  static bool is_normalized(const at::Tensor& values) {
    const at::Tensor sizes = at::stack({values.norm(), values.abs().sum(), values.abs().max(), values.abs().mean(),
                                        values.square().mean().sqrt(), values.std(), values.std(/*unbiased=*/false)});
    return ((sizes - 1).abs() < 1e-3).any().item<bool>();
  }

  SourcePtr as_multiple(TensorSource source, const at::Tensor& weight, const ObservedTensor& observed) const {
    const double factor = (weight.flatten() * observed.values().flatten()).sum(at::kDouble).item<double>() /
                          weight.square().sum(at::kDouble).item<double>();
    // A factor near 1 is weight decay in another run, and a factor that a trained weight holds is no constant.
    const auto holds_factor = [&](const TunedWeight& other) {
      return other.changed && has_real_values(other) &&
             std::abs(other.before.flatten()[0].item<double>() - factor) < 1e-3 * std::abs(factor) &&
             is_uniform(other.before);
    };
    if (std::abs(factor - 1) < 0.1 || observed.misfit(weight * factor, true) > 1 || is_normalized(weight * factor) ||
        std::ranges::any_of(*weights_, holds_factor)) {
      return nullptr;
    }
    source.form += concat(source.form.empty() ? "" : ", ", "times ", factor);
    source.is_computed = true;
    source.make = [make = source.make, factor](WeightSide side) { return make(side).to(at::kFloat) * factor; };
    return share_source(std::move(source));
  }

  static bool names_weight(const std::string& name, const TunedWeight& weight) {
    return name_distance(name, weight.name) || name_distance(name, weight.tied_names);
  }

  /// The half of an adapter that starts as zeros. If it was trained, the runtime would add it to the new weights.
  void require_no_adapter(const ServedTensor& tensor) const {
    std::vector<std::string> names = tensor.folded_from;
    names.push_back(tensor.name);
    for (const TensorUse& use : tensor.uses) {
      names.insert(names.end(), {use.name, use.scoped_name});
    }
    for (const std::string& name : names) {
      if (name.find("lora_B") != std::string::npos || name.find("lora_embedding_A") != std::string::npos) {
        throw InputError(concat(file_, " has a trained LoRA adapter that is not merged, in ", name,
                                ": name a file of the weights that the run started from, with no adapter"));
      }
    }
  }

  void require_no_other_input(const ServedTensor& tensor, const std::vector<const TunedWeight*>& inputs) const {
    for (const TunedWeight& weight : *weights_) {
      if (weight.changed && std::ranges::find(inputs, &weight) == inputs.end() &&
          std::ranges::any_of(tensor.folded_from,
                              [&](const std::string& name) { return names_weight(name, weight); })) {
        refuse_unknown(tensor, "was computed from " + weight.name + " in a way that cannot be repeated");
      }
    }
  }

  void require_constant(const ServedTensor& tensor, const ObservedTensor& observed) const {
    for (const TunedWeight& weight : *weights_) {
      if (has_real_values(weight) && (weight.changed || !weight.is_buffer) &&
          (names_weight(tensor.name, weight) ||
           (!tensor.uses.empty() && names_weight(tensor.uses.front().name, weight)))) {
        refuse_unknown(tensor, "does not hold the starting values of " + weight.name);
      }
    }
    // Zeros in a weight's shape are also recorded as made from that weight.
    if (!observed.uniform() || observed.sample().front() != 0) {
      require_no_other_input(tensor, {});
    }
    if (tensor.origin == Origin::weights) {
      refuse_unknown(tensor, "was made of weights, but is no known form of this run's starting weights");
    }
  }

  [[noreturn]] void refuse_unknown(const ServedTensor& tensor, const std::string& problem) const {
    throw InputError(
        concat(file_, ": the tensor ", tensor.name, " ", problem,
               ". Name the file that was exported from the model that the run started from. If this is that "
               "file, export it again without constant folding"));
  }

  [[noreturn]] void refuse_ambiguous(const ServedTensor& tensor, const Sources& sources) const {
    std::vector<std::string> names;
    for (const SourcePtr& source : sources) {
      names.push_back(source->names.front() + (source->form.empty() ? "" : " (" + source->form + ")"));
    }
    throw InputError(concat(file_, ": the tensor ", tensor.name, " is ambiguous: it equals the starting values of ",
                            list_of(names, 6),
                            ", and the file's names do not tell which weight is read where. "
                            "Export the model again without constant folding or other optimization"));
  }

  static std::string type_name(const ServedTensor& tensor) {
    if (tensor.read_scales) {
      return tensor.quantized_dtype == at::kByte ? "uint8" : "int8";
    }
    return concat(tensor.dtype == at::kBFloat16 ? "bfloat" : "float", 8 * c10::elementSize(tensor.dtype));
  }

  void mark_found(const TensorSource& source) {
    for (const TunedWeight* weight : source.weights) {
      matches_.placement.found.insert(weight->name);
    }
  }

  void record(const ServedTensor& tensor, const SourcePtr& source) {
    if (!source) {
      return;
    }
    mark_found(*source);
    if (source->changed) {
      ReplacedTensor replaced{.tensor = tensor.name,
                              .form = type_name(tensor) + (source->form.empty() ? "" : ", " + source->form)};
      for (const TunedWeight* weight : source->weights) {
        replaced.weights.push_back(weight->name);
      }
      matches_.placement.replaced.push_back(std::move(replaced));
    }
  }

  const TunedWeights* weights_;
  std::string file_;
  WeightForms forms_;
  WeightPieces pieces_;
  Matches matches_;
};

/// Throws InputError for an ambiguous tensor, and for a tensor that belongs to a weight but cannot be rebuilt. The
/// result refers to `weights`.
inline Matches match_weights(const TunedWeights& weights, const std::vector<ServedTensor>& tensors,
                             const std::string& file) {
  return WeightMatcher(weights, file).match(tensors);
}

}  // namespace etude::detail
