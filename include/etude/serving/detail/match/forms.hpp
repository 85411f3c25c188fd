// The forms in which exporters store whole weights.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "etude/serving/detail/match/names.hpp"
#include "etude/serving/detail/match/observed.hpp"

namespace etude::detail {

inline std::vector<std::string> all_names(const TunedWeight& weight) {
  std::vector<std::string> names{weight.name};
  names.insert(names.end(), weight.tied_names.begin(), weight.tied_names.end());
  return names;
}

inline bool has_real_values(const TunedWeight& weight) {
  return weight.before.is_floating_point() && weight.before.numel() > 0;
}

/// Every tensor that an exporter may have made of whole weights, by its number of values. Only samples are kept.
class WeightForms {
 public:
  struct Form {
    SourcePtr source;
    ValueSample sample;
  };

  explicit WeightForms(const TunedWeights& weights) {
    for (const TunedWeight& weight : weights) {
      if (has_real_values(weight)) {
        for (const std::string& name : all_names(weight)) {
          by_name_[name] = &weight;
        }
        add_layouts(
            {.weights = {&weight}, .names = all_names(weight), .make = [&](WeightSide side) { return weight.*side; }});
      }
    }
    for (const TunedWeight& weight : weights) {
      add_weight_norm(weight, "parametrizations.weight.original0", "parametrizations.weight.original1");
      add_weight_norm(weight, "weight_g", "weight_v");
      if (leaf_name(weight.name) == "running_var" && has_real_values(weight)) {
        add_batch_norm(weight, weights);
      }
    }
  }

  const std::vector<Form>& with_size(std::int64_t count) const {
    const auto found = by_size_.find(count);
    return found == by_size_.end() ? none_ : found->second;
  }

 private:
  /// A norm's or a layer's tensors. Any but the variance and the layer's weight may be null.
  struct Folded {
    const TunedWeight* weight;
    const TunedWeight* bias;
    const TunedWeight* gain;
    const TunedWeight* shift;
    const TunedWeight* mean;
    const TunedWeight* variance;
    double eps = 0;

    at::Tensor factor(WeightSide side) const {
      return values_or(gain, side, 1) / (values_or(variance, side, 1) + eps).sqrt();
    }

    at::Tensor values_or(const TunedWeight* part, WeightSide side, double absent) const {
      return part ? (part->*side).to(at::kFloat).flatten() : at::full({variance->before.numel()}, absent, at::kFloat);
    }
  };

  /// The weight beside `sibling` that has the name `leaf`, and a value for each of `sibling`'s rows.
  const TunedWeight* beside(const TunedWeight& sibling, std::string_view leaf) const {
    const auto found = by_name_.find(sibling_name(sibling, leaf));
    return found != by_name_.end() && found->second->before.numel() == sibling.before.size(0) ? found->second : nullptr;
  }

  static std::string sibling_name(const TunedWeight& sibling, std::string_view leaf) {
    return concat(sibling.name.substr(0, sibling.name.size() - leaf_name(sibling.name).size()), leaf);
  }

  void add_layouts(TensorSource source) {
    const at::Tensor values = source.make(&TunedWeight::before);
    std::vector<Form>& forms = by_size_[values.numel()];
    forms.push_back({share_source(source), sample_of(values)});
    if (values.squeeze().dim() == 2) {
      source.form += source.form.empty() ? "transposed" : ", transposed";
      source.make = [make = source.make](WeightSide side) { return make(side).squeeze().t(); };
      forms.push_back({share_source(std::move(source)), sample_of(values.squeeze().t())});
    }
  }

  void add_weight_norm(const TunedWeight& gain, std::string_view gain_name, std::string_view direction_name) {
    if (!gain.name.ends_with(gain_name) || !has_real_values(gain)) {
      return;
    }
    const std::string module = gain.name.substr(0, gain.name.size() - gain_name.size());
    const auto found = by_name_.find(concat(module, direction_name));
    if (found == by_name_.end() || !at::is_expandable_to(gain.before.sizes(), found->second->before.sizes())) {
      return;
    }
    const auto make = [&gain, direction = found->second](WeightSide side) {
      const at::Tensor values = (direction->*side).to(at::kFloat);
      return values * ((gain.*side).to(at::kFloat) / values.square().sum_to_size(gain.before.sizes()).sqrt());
    };
    add_layouts({.weights = {found->second, &gain},
                 .names = {module + "weight"},
                 .form = "with weight norm folded in",
                 .is_computed = true,
                 .make = make});
  }

  /// Nothing says which layer feeds a norm, so this takes the few that fit and are nearest in the tree of modules.
  std::vector<const TunedWeight*> layers_near(const TunedWeight& variance, const TunedWeights& weights) const {
    const TunedWeight* gain = beside(variance, "weight");
    const auto rank = [&](const TunedWeight* layer) {
      const std::string_view shared(layer->name.begin(), std::ranges::mismatch(layer->name, variance.name).in1);
      return std::pair(-std::ranges::count(shared, '.'), std::abs(layer - (gain ? gain : &variance)));
    };
    std::vector<const TunedWeight*> layers;
    for (const TunedWeight& layer : weights) {
      if (leaf_name(layer.name) == "weight" && has_real_values(layer) && layer.before.dim() >= 2 &&
          layer.before.size(0) == variance.before.numel()) {
        layers.push_back(&layer);
      }
    }
    std::ranges::stable_sort(layers, {}, rank);
    layers.resize(std::min<std::size_t>(layers.size(), 4));
    return layers;
  }

  void add_batch_norm(const TunedWeight& variance, const TunedWeights& weights) {
    if (variance.before.dim() != 1) {
      return;
    }
    for (const TunedWeight* layer : layers_near(variance, weights)) {
      // The weights do not include eps: these are PyTorch's default and Keras's.
      for (const double eps : {1e-5, 1e-3}) {
        add_folded({layer, beside(*layer, "bias"), beside(variance, "weight"), beside(variance, "bias"),
                    beside(variance, "running_mean"), &variance, eps});
      }
    }
  }

  void add_folded(const Folded& parts) {
    const auto add = [&](std::vector<const TunedWeight*> inputs, std::string_view leaf, const auto& make) {
      std::erase(inputs, nullptr);
      add_layouts({.weights = std::move(inputs),
                   .names = {sibling_name(*parts.weight, leaf)},
                   .form = "with BatchNorm folded in",
                   .is_computed = true,
                   .make = make});
    };
    add({parts.weight, parts.gain, parts.variance}, "weight", [parts](WeightSide side) {
      const at::Tensor weight = (parts.weight->*side).to(at::kFloat);
      return (weight.flatten(1) * parts.factor(side).unsqueeze(1)).reshape(weight.sizes());
    });
    add({parts.bias, parts.gain, parts.shift, parts.mean, parts.variance}, "bias", [parts](WeightSide side) {
      const at::Tensor centered = parts.values_or(parts.bias, side, 0) - parts.values_or(parts.mean, side, 0);
      return (centered * parts.factor(side)) + parts.values_or(parts.shift, side, 0);
    });
  }

  std::map<std::string, const TunedWeight*> by_name_;
  std::map<std::int64_t, std::vector<Form>> by_size_;
  std::vector<Form> none_;
};

}  // namespace etude::detail
