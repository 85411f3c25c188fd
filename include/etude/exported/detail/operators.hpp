// Finds the operators on tensors that a file may call.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include <algorithm>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "etude/core/detail/tensor_memory.hpp"
#include "etude/exported/detail/graph.hpp"
#include "etude/exported/detail/schema.hpp"

namespace etude::detail::pt2 {

struct Operator {
  c10::FunctionSchema schema;
  Kernel kernel;
  bool random = false;
};

[[noreturn]] inline void refuse_operator(const std::string& target) {
  throw Refusal(
      concat("it calls the operator ", target, ", which etude lacks: write that part of the model with others"));
}

/// Row i is true at `counts[i]` of its first `lengths[i]` places. It draws as a Python loop over `randperm` does.
inline at::Tensor random_subset(const at::Tensor& lengths, const at::Tensor& counts, std::int64_t size) {
  const at::Tensor both = at::stack({lengths.to(at::kLong), counts.to(at::kLong)}).cpu();  // one wait for the device
  const auto numbers = both.accessor<std::int64_t, 2>();
  const at::Tensor chosen = at::zeros({lengths.size(0), size}, at::kBool);
  for (std::int64_t row = 0; row < chosen.size(0); ++row) {
    if (numbers[1][row] > 0) {
      chosen[row].index_fill_(0, at::randperm(numbers[0][row], at::kLong).slice(0, 0, numbers[1][row]), true);
    }
  }
  return chosen.to(lengths.device());
}

/// The frames at which continuous integrate-and-fire fires: where a row's running sum, less 1 for each fire, reaches
/// the threshold.
inline at::Tensor cif_fires(const at::Tensor& alphas, float threshold) {
  const at::Tensor weights = alphas.detach().to(at::kCPU, at::kFloat);
  const at::Tensor fires = at::empty(weights.sizes(), at::kBool);
  const auto weight = weights.accessor<float, 2>();
  auto fired = fires.accessor<bool, 2>();
  for (std::int64_t row = 0; row < weight.size(0); ++row) {
    float level = 0;
    for (std::int64_t frame = 0; frame < weight.size(1); ++frame) {
      level += weight[row][frame];
      fired[row][frame] = level >= threshold;
      level -= fired[row][frame] ? 1.0F : 0.0F;
    }
  }
  return fires.to(alphas.device());
}

/// ATen's CTC reads outside its input for such a label, and a model's own check of them does not export.
inline void require_labels(const at::Tensor& targets, const at::Tensor& lengths, std::int64_t classes) {
  const at::Tensor outside = targets.lt(0).logical_or(targets.ge(classes));
  if (targets.dim() == 2) {
    outside.logical_and_(
        at::arange(targets.size(1), targets.options()).lt(lengths.to(targets.device()).reshape({-1, 1})));
  }
  if (outside.any().item<bool>()) {
    throw InputError(concat("a transcript has the label ", targets.masked_select(outside)[0].item<std::int64_t>(),
                            ", and the exported model's CTC has the classes 0 to ", classes - 1,
                            ": use the model's own tokenizer"));
  }
}

/// The operators that `etude-export` puts in the place of code that does not export.
inline Operator own_operator(const std::string& name, const std::string& target) {
  if (name == "etude::ctc_loss") {
    return {torch::jit::parseSchema("etude::ctc_loss(Tensor log_probs, Tensor targets, Tensor input_lengths, "
                                    "Tensor target_lengths, int blank, bool zero_infinity) -> Tensor"),
            [](const Node&, Values& stack, at::Device) {
              require_labels(stack[1].toTensor(), stack[3].toTensor(), stack[0].toTensor().size(-1));
              stack = {at::ctc_loss(stack[0].toTensor(), stack[1].toTensor(), stack[2].toTensor(), stack[3].toTensor(),
                                    stack[4].toInt(), at::Reduction::None, stack[5].toBool())};
            }};
  }
  if (name == "etude::random_subset") {
    return {torch::jit::parseSchema("etude::random_subset(Tensor lengths, Tensor counts, int size) -> Tensor"),
            [](const Node&, Values& stack, at::Device) {
              stack = {random_subset(stack[0].toTensor(), stack[1].toTensor(), stack[2].toInt())};
            }};
  }
  if (name == "etude::cif_fires") {
    return {torch::jit::parseSchema("etude::cif_fires(Tensor alphas, float threshold) -> Tensor"),
            [](const Node&, Values& stack, at::Device) {
              stack = {cif_fires(stack[0].toTensor(), static_cast<float>(stack[1].toDouble()))};
            }};
  }
  throw Refusal("it calls the operator " + target + ", which is from a later etude-export: upgrade etude");
}

inline bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

/// ATen's other operators only compute on tensors.
inline bool reaches_outside(std::string_view name) {
  return is_one_of(name, {"from_file", "_print", "print", "save", "warn", "manual_seed", "backward", "_backward",
                          "get_gradients", "set_data", "record_stream"}) ||
         name.starts_with("_cufft_") || name.starts_with("_test_");
}

/// `torch.finfo(x.dtype).min` became fp32's at the export. Under autocast, Python would have taken that of x's dtype.
inline void fit_limit_to_dtype(Values& stack) {
  const at::ScalarType dtype = stack.front().toTensor().scalar_type();
  if (c10::IValue& value = stack.back(); (dtype == at::kHalf || dtype == at::kBFloat16) && value.isDouble() &&
                                         std::abs(value.toDouble()) == std::numeric_limits<float>::max()) {
    const float limit = dtype == at::kHalf ? static_cast<float>(std::numeric_limits<at::Half>::max())
                                           : static_cast<float>(std::numeric_limits<at::BFloat16>::max());
    value = std::copysign(static_cast<double>(limit), value.toDouble());
  }
}

/// `x.new_zeros(..., dtype=x.dtype)` became fp32 too, and these operators refuse a source in another dtype.
inline void cast_source_to_dtype(Values& stack) {
  const at::Tensor target = stack.front().toTensor();
  for (c10::IValue& value : stack) {
    if (value.isTensor() && value.toTensor().is_floating_point() && target.is_floating_point()) {
      value = value.toTensor().to(target.scalar_type());
    }
  }
}

/// Whether `batch_norm` or `instance_norm` with these arguments takes the batch's statistics. The graph's mode is
/// fixed, so the trainer marks the running mean of a frozen part instead.
inline bool takes_batch_statistics(const c10::IValue* arguments) {
  const c10::IValue& mean = arguments[3];
  return arguments[5].toBool() &&
         !(mean.isTensor() && mean.toTensor().defined() && mean.toTensor().name() == kHeldStatistics);
}

inline Kernel aten_kernel(std::string_view name, const c10::OperatorHandle& handle) {
  if (name == "_assert_scalar") {
    return [](const Node& node, Values& stack, at::Device) {
      if (!stack.front().toScalar().toBool()) {
        throw InputError(concat("this batch breaks what the export has assumed, at ", node.place(), ": ",
                                stack.back().toStringRef()));
      }
    };
  }
  if (name == "view" && handle.schema().overload_name().empty()) {
    // The export drops a `contiguous()` that did nothing, and another device's kernel may leave other strides.
    return [](const Node&, Values& stack, at::Device) {
      stack.front() = stack.front().toTensor().reshape(stack.back().toDimVector());
    };
  }
  if (name == "view_as") {
    return [](const Node&, Values& stack, at::Device) {
      stack.front() = stack.front().toTensor().reshape_as(stack.back().toTensor());
    };
  }
  name.remove_suffix(name.ends_with('_') ? 1 : 0);
  void (*adapt)(Values&) = nullptr;
  if (is_one_of(name, {"masked_fill", "fill"})) {
    adapt = fit_limit_to_dtype;
  } else if (is_one_of(name, {"index_put", "index_add", "index_copy", "scatter", "scatter_add", "masked_scatter"})) {
    adapt = cast_source_to_dtype;
  } else if (is_one_of(name, {"batch_norm", "instance_norm"})) {
    adapt = [](Values& stack) { stack[5] = takes_batch_statistics(stack.data()); };
  }
  return [handle, adapt](const Node&, Values& stack, at::Device) {
    if (adapt != nullptr) {
      adapt(stack);
    }
    handle.callBoxed(stack);
  };
}

/// `target` is such as `torch.ops.aten.add.Tensor`. Of other libraries' operators, only the `custom` ones are accepted.
inline Operator find_operator(const std::string& target, const std::vector<std::string>& custom) {
  const std::vector<std::string> parts = split(target, '.');
  if (parts.size() != 5) {
    refuse_operator(target);
  }
  const std::string name = parts[2] + "::" + parts[3];
  if (parts[2] == "etude") {
    return own_operator(name, target);
  }
  const bool aten = parts[2] == "aten";
  if (aten && reaches_outside(parts[3])) {
    throw Refusal("it calls the operator " + target + ", which reaches outside tensors: take that out of the model");
  }
  if (!aten && std::ranges::find(custom, name) == custom.end()) {
    throw Refusal(concat("it calls the operator ", target,
                         ", which is none of ATen's: write that part of the model with ",
                         "those, or register it in C++ and list \"", name, "\" in custom_operators"));
  }
  const auto handle = c10::Dispatcher::singleton().findSchema({name, parts[4] == "default" ? "" : parts[4]});
  if (!handle) {
    throw Refusal(concat("it calls the operator ", target, ", which this program lacks: ",
                         aten ? "export with the version of PyTorch that it is built with, " TORCH_VERSION
                              : "link the library that registers it"));
  }
  return {handle->schema(), aten_kernel(aten ? std::string_view(parts[3]) : "", *handle),
          handle->hasTag(at::Tag::nondeterministic_seeded)};
}

}  // namespace etude::detail::pt2
