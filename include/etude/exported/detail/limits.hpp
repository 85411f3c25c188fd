// `torch.finfo(x.dtype).min` became fp32's at the export. Under autocast, Python would have taken that of x's dtype.
#pragma once

#include <cmath>
#include <cstddef>
#include <limits>
#include <numeric>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "etude/core/detail/shared_erased.hpp"
#include "etude/exported/detail/passes/aliases.hpp"

namespace etude::detail::pt2 {

/// Follows fp32's limits through a graph, as numbers and in the masks that are made of them. A node in which one
/// meets a 16-bit tensor gets that dtype's limit instead. The nodes keep their operands, so the passes still match.
class LimitFitter {
 public:
  /// `inputs` says which of the graph's inputs may hold a limit. Gives the same for the graph's outputs.
  static std::vector<bool> fit(Graph& graph, const std::vector<bool>& inputs) {
    LimitFitter fitter(graph.slots);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      fitter.holds_[graph.inputs[i]] = inputs[i];
    }
    for (Node& node : graph.nodes) {
      if (!aten_name(node).empty()) {
        fitter.visit_operator(node);
      }
      for (auto& nested : node.graphs) {
        nested = fitter.visit_nested(node, *nested);
      }
    }
    std::vector<bool> outputs;
    outputs.reserve(graph.outputs.size());
    for (const Operand& output : graph.outputs) {
      outputs.push_back(fitter.may_hold(output));
    }
    return outputs;
  }

  /// For a tensor that the model's code has made on the spot, as with `torch.tensor(finfo.min)`.
  static bool holds_limit(const at::Tensor& constant) {
    return constant.scalar_type() == at::kFloat && constant.abs().eq(kLargest).any().item<bool>();
  }

 private:
  static constexpr double kLargest = std::numeric_limits<float>::max();
  static constexpr double kTiny = std::numeric_limits<float>::min();

  explicit LimitFitter(std::size_t slots) : bases_(slots), holds_(slots) { std::iota(bases_.begin(), bases_.end(), 0); }

  /// A number, which may be wrapped as a tensor.
  static std::optional<double> real_in(const c10::IValue& value) {
    if (value.isTensor() && value.toTensor().unsafeGetTensorImpl()->is_wrapped_number() &&
        value.toTensor().scalar_type() == at::kDouble) {
      return *value.toTensor().const_data_ptr<double>();
    }
    return value.isDouble() ? std::optional(value.toDouble()) : std::nullopt;
  }

  /// Models also halve the limit, so that the sum of two masks is finite.
  static bool is_largest(double value) {
    int exponent = 0;
    return std::frexp(std::abs(value) / kLargest, &exponent) == 0.5 && exponent > -8 && exponent <= 1;
  }

  static bool is_narrow(at::ScalarType dtype) { return dtype == at::kHalf || dtype == at::kBFloat16; }

  /// Whether a limit among the operator's arguments may be in its result. The sum of scores and a mask is a mask too.
  static bool hands_on(std::string_view name) {
    name.remove_suffix(name.ends_with('_') ? 1 : 0);
    return name.ends_with("copy") || name.starts_with("index") || name.ends_with("scatter") ||
           name.starts_with("repeat") ||
           is_one_of(name,
                     {"full", "full_like",      "new_full", "scalar_tensor", "fill",  "masked_fill", "where", "add",
                      "sub",  "rsub",           "mul",      "div",           "neg",   "minimum",     "clone", "type_as",
                      "tile", "triu",           "tril",     "cat",           "stack", "roll",        "flip",  "gather",
                      "pad",  "constant_pad_nd"});
  }

  bool may_hold(const Operand& operand) const {
    return is_largest(real_in(operand.constant).value_or(0)) ||
           std::ranges::any_of(slots_in(operand), [&](Slot slot) { return holds_[bases_[slot]]; });
  }

  void visit_operator(Node& node) {
    const std::string_view name = aten_name(node).substr(0, aten_name(node).find('.'));
    const std::vector<c10::Argument>& formals = node.schema->arguments();
    std::vector<std::size_t> fitted;
    bool holds = false;
    for (std::size_t i = 0; i < formals.size(); ++i) {
      const bool is_bounded = i == 0 && (name.starts_with("clamp") || is_one_of(name, {"max", "maximum", "clip"}));
      holds = holds || (may_hold(node.operands[i]) && (hands_on(name) || is_bounded));
      // A view or a write needs the tensor itself.
      if ((may_hold(node.operands[i]) || real_in(node.operands[i].constant) == kTiny) &&
          (formals[i].alias_info() == nullptr || name == "to")) {
        fitted.push_back(i);
      }
    }
    const bool shares =
        !formals.empty() && formals[0].alias_info() != nullptr && node.operands[0].kind == Operand::Kind::slot;
    for (const Slot result : node.writes()) {
      bases_[result] = shares ? bases_[node.operands[0].slot] : result;
      holds_[bases_[result]] = holds_[bases_[result]] || holds;
    }
    if (!fitted.empty()) {
      node.kernel = fitting(std::move(node.kernel), std::move(fitted), node.schema->argumentIndexWithName("dtype"));
    }
  }

  std::shared_ptr<const Graph> visit_nested(const Node& node, Graph nested) {
    std::vector<bool> inputs;
    inputs.reserve(nested.inputs.size());
    for (std::size_t i = 0; i < nested.inputs.size(); ++i) {
      const Operand* operand = Aliases::operand_for(node, nested, i);
      inputs.push_back(operand != nullptr && may_hold(*operand));
    }
    const std::vector<bool> outputs = fit(nested, inputs);
    const std::vector<Slot> results = node.writes();
    for (std::size_t i = 0; i < std::min(outputs.size(), results.size()); ++i) {
      holds_[results[i]] = holds_[results[i]] || outputs[i];
    }
    return make_shared_erased<Graph>(std::move(nested));
  }

  static Kernel fitting(Kernel kernel, std::vector<std::size_t> places, std::optional<int> dtype_at) {
    return [kernel = std::move(kernel), places = std::move(places), dtype_at](const Node& node, Values& stack,
                                                                              const RunContext& context) {
      const at::ScalarType dtype =
          dtype_at && stack[*dtype_at].isInt() ? stack[*dtype_at].toScalarType() : narrow_dtype_in(stack);
      for (std::size_t i = 0; is_narrow(dtype) && i < places.size(); ++i) {
        stack[places[i]] = fitted_to(dtype, stack[places[i]]);
      }
      kernel(node, stack, context);
    };
  }

  /// fp32 if there is none.
  static at::ScalarType narrow_dtype_in(at::ArrayRef<c10::IValue> values) {
    at::ScalarType dtype = at::kFloat;
    for (const c10::IValue& value : values) {
      if (value.isTensor() && value.toTensor().defined() && is_narrow(value.toTensor().scalar_type())) {
        return value.toTensor().scalar_type();
      }
      dtype = value.isTensorList() && dtype == at::kFloat ? narrow_dtype_in(value.toListRef()) : dtype;
    }
    return dtype;
  }

  static c10::IValue fitted_to(at::ScalarType dtype, const c10::IValue& value) {
    const double largest = dtype == at::kHalf ? static_cast<float>(std::numeric_limits<at::Half>::max())
                                              : static_cast<float>(std::numeric_limits<at::BFloat16>::max());
    if (const std::optional<double> number = real_in(value)) {
      const double tiny = dtype == at::kHalf ? static_cast<float>(std::numeric_limits<at::Half>::min()) : kTiny;
      return cast_number(*number == kTiny ? tiny : *number / kLargest * largest,
                         value.isTensor() ? Cast::to_tensor : Cast::none);
    }
    if (value.isTensorList()) {
      std::vector<at::Tensor> items = value.toTensorVector();
      std::ranges::for_each(items, [&](at::Tensor& item) { item = fitted_to(dtype, item).toTensor(); });
      return items;
    }
    const bool is_float = value.isTensor() && value.toTensor().scalar_type() == at::kFloat;
    return is_float ? value.toTensor().clamp(-largest, largest) : value;
  }

  /// For each value, the value that it is a view of.
  std::vector<Slot> bases_;
  std::vector<bool> holds_;
};

}  // namespace etude::detail::pt2
