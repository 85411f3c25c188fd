// The definitions for etude/kernels/fused.hpp. Each prepares its arguments under autograd, and calls one operator.
#pragma once

#include <ATen/ScalarOps.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <string_view>

#include "etude/core/version.hpp"
#include "etude/kernels/detail/dropout_keys.hpp"
#include "etude/kernels/detail/operators/attention.hpp"
#include "etude/kernels/detail/operators/convolution.hpp"
#include "etude/kernels/detail/operators/depthwise.hpp"
#include "etude/kernels/detail/operators/layer_norm.hpp"
#include "etude/kernels/detail/operators/linear.hpp"
#include "etude/kernels/detail/operators/projections.hpp"
#include "etude/kernels/detail/operators/smoothing.hpp"
#include "etude/kernels/detail/pass_operators.hpp"
#include "etude/kernels/detail/registry.hpp"
#include "etude/kernels/fused.hpp"

namespace etude::detail::kernels {

// The checks call the operators, and so are included last.
inline KernelCheck* fused_check(std::string_view name);

/// Calls an Operation through the dispatcher.
template <class Kind>
Tensors call(const Tensors& tensors, const Stack& others) {
  static const c10::OperatorHandle handle = define_operator(
      Kind::kName, Kind::kTensors, Kind::kOthers,
      [](Arguments arguments) -> std::unique_ptr<Operation> { return std::make_unique<Kind>(arguments); },
      fused_check(Kind::kName));
  Stack stack(tensors.size());
  std::ranges::transform(tensors, stack.begin(), optional_value);
  stack.insert(stack.end(), others.begin(), others.end());
  handle.callBoxed(stack);
  return stack.front().toTensorVector();
}

/// The key for one call of dropout on x; None where LibTorch's own dropout is to run, or none at all. That includes a
/// capture without a KeyTable, which would freeze the key.
inline c10::IValue key_for(double p, const at::Tensor& x) {
  require_option(p >= 0 && p <= 1, "the rate of dropout", p, "from 0 to 1");
  if (p == 0 || current_mode() == Mode::off || !is_plain(x)) {
    return {};
  }
  if (KeyTable::current != nullptr) {
    return KeyTable::current->next();
  }
  if (x.is_cuda() && is_capturing(x.device())) {
    return {};
  }
  return at::detail::scalar_tensor_static(draw_key(), at::kLong, at::kCPU);
}

inline void require_defined(const char* function, std::initializer_list<at::Tensor> tensors) {
  if (!std::ranges::all_of(tensors, &at::Tensor::defined)) {
    throw InputError(
        concat("etude::fused::", function, " got an undefined tensor: give it its inputs and its weights"));
  }
}

/// A layer's input as LibTorch's own operator would keep it for backward: cast, and copied if it is no matrix in
/// memory.
inline at::Tensor layer_input(const at::Tensor& x) {
  const at::Tensor cast = x.to(product_dtype(x));
  return cast.dim() > 2 ? cast.contiguous() : cast;
}

inline at::Tensor mask_as_numbers(const at::Tensor& mask) {
  return mask.defined() && !mask.is_floating_point() ? mask.to(at::kFloat) : mask;
}

/// A GPU's products take their weights cast, and backward then has those copies too.
inline at::Tensor layer_weight(const at::Tensor& weight) {
  return weight.is_cpu() ? weight : weight.to(product_dtype(weight));
}

/// Only the CPU's autocast leaves LayerNorm in its input's dtype.
inline at::ScalarType norm_dtype(const at::Tensor& residual, const at::Tensor& branch, bool for_product) {
  const at::ScalarType sum = branch.defined() ? at::result_type(residual, branch) : residual.scalar_type();
  if (residual.is_cpu() || sum == at::kDouble || !casts_products(residual.device().type())) {
    return sum;
  }
  return for_product ? at::autocast::get_autocast_dtype(residual.device().type()) : at::kFloat;
}

ETUDE_INLINE Tensors end_branch(const BranchEnd& end) {
  // A braced list is evaluated in order, so the keys are drawn in the order of the model's own dropout.
  return call<DropoutAddLayerNorm>(
      {end.residual, end.value, end.norm_weight, end.norm_bias, end.bias, end.term},
      {end.term_dropout, key_for(end.term_dropout, end.residual), end.dropout, key_for(end.dropout, end.residual),
       end.scale, end.value.defined(), end.normalizes, end.eps, norm_dtype(end.residual, end.value, end.for_product)});
}

inline Tensors end_with_norm(BranchEnd end, const fused::Weights& norm, double eps, bool for_product) {
  end.normalizes = true;
  end.norm_weight = norm.weight;
  end.norm_bias = norm.bias;
  end.eps = eps;
  end.for_product = for_product;
  return end_branch(end);
}

ETUDE_INLINE Tensors split_linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                                  std::int64_t parts) {
  return call<SplitLinear>({layer_input(x), layer_weight(weight), bias}, {product_dtype(x), parts});
}

ETUDE_INLINE Tensors shared_cast(const at::Tensor& x, std::int64_t readers) {
  return call<SharedCast>({x}, {product_dtype(x), readers});
}

ETUDE_INLINE at::Tensor smoothed_log_probs(const at::Tensor& logits, const at::Tensor& labels, double on, double off) {
  return call<SmoothedLogProbs>({logits, labels.to(at::kFloat)}, {on, off})[0];
}

inline at::Tensor convolve(const at::Tensor& x, const fused::Conv2d& conv, Channels channels) {
  return call<Convolution>({x, conv.layer.weight, conv.layer.bias},
                           {conv.stride, conv.padding, static_cast<std::int64_t>(channels), product_dtype(x)})[0];
}

}  // namespace etude::detail::kernels

namespace etude::fused {

ETUDE_INLINE at::Tensor dropout(const at::Tensor& x, double p, bool train) {
  return train && p != 0 ? bias_activation(x, {}, Activation::identity, p) : x;
}

ETUDE_INLINE at::Tensor bias_activation(const at::Tensor& x, const at::Tensor& bias, Activation activation,
                                        double dropout) {
  using namespace detail::kernels;
  require_defined("bias_activation", {x});
  const auto apply = [&](const at::Tensor& input) {
    return call<BiasActivation>({input, bias},
                                {static_cast<std::int64_t>(activation), dropout, key_for(dropout, x)})[0];
  };
  if (bias.defined() || !is_plain(x) || x.is_contiguous() || current_mode() == Mode::off) {
    return apply(x);
  }
  // In the order of memory there is nothing to copy, and the result has the strides that ATen's would have.
  at::DimVector order(x.dim());
  std::iota(order.begin(), order.end(), 0);
  const std::vector<std::int64_t> strides = at::infer_dense_strides(x.sizes(), x.strides());
  std::ranges::stable_sort(order, std::greater{}, [&](std::int64_t dim) { return strides[dim]; });
  at::DimVector back(x.dim());
  for (std::int64_t dim = 0; dim < x.dim(); ++dim) {
    back[order[dim]] = dim;
  }
  return apply(x.permute(order)).permute(back);
}

ETUDE_INLINE at::Tensor linear(const at::Tensor& x, const Weights& layer) {
  using namespace detail::kernels;
  require_defined("linear", {x, layer.weight});
  return call<Linear>({layer_input(x), layer_weight(layer.weight), layer.bias}, {product_dtype(x)})[0];
}

ETUDE_INLINE at::Tensor feed_forward(const at::Tensor& x, const Weights& first, const Weights& second,
                                     Activation activation, double dropout) {
  using namespace detail::kernels;
  require_defined("feed_forward", {x, first.weight, second.weight});
  return call<FeedForward>(
      {layer_input(x), layer_weight(first.weight), first.bias, layer_weight(second.weight), second.bias},
      {static_cast<std::int64_t>(activation), dropout, key_for(dropout, x), product_dtype(x)})[0];
}

ETUDE_INLINE at::Tensor dropout_add(const at::Tensor& residual, const Branch& branch) {
  detail::kernels::require_defined("dropout_add", {residual, branch.value});
  return detail::kernels::end_branch({residual, branch.value, branch.dropout, branch.scale})[0];
}

ETUDE_INLINE at::Tensor layer_norm(const at::Tensor& x, const Weights& norm, double eps, bool for_product) {
  detail::kernels::require_defined("layer_norm", {x});
  return detail::kernels::end_with_norm({x}, norm, eps, for_product)[0];
}

ETUDE_INLINE std::pair<at::Tensor, at::Tensor> dropout_add_layer_norm(const at::Tensor& residual, const Branch& branch,
                                                                      const Weights& norm, double eps,
                                                                      bool for_product) {
  detail::kernels::require_defined("dropout_add_layer_norm", {residual, branch.value});
  const std::vector<at::Tensor> both =
      detail::kernels::end_with_norm({residual, branch.value, branch.dropout, branch.scale}, norm, eps, for_product);
  return {both[0], both[1]};
}

ETUDE_INLINE at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                  const AttentionOptions& options) {
  using namespace detail::kernels;
  require_defined("attention", {query, key, value});
  if (options.positions.defined() != options.position_query.defined()) {
    throw InputError("etude::fused::attention got only one of positions and position_query: give both, or neither");
  }
  const at::ScalarType dtype = product_dtype(query);
  const bool on_gpu = query.is_cuda() && current_mode() != Mode::off;
  at::Tensor bias = options.mask;
  if (bias.defined() && !bias.is_floating_point()) {
    bias = on_gpu ? mask_as_bias(bias.to(at::kBool), /*hides=*/false, dtype)
                  : at::where(bias.to(at::kBool), 0.0, -kInfinity);
  }
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(query.size(-1))));
  const Tensors tensors{query.to(dtype),
                        key.to(dtype),
                        value.to(dtype),
                        cast(options.position_query, dtype),
                        cast(options.positions, dtype),
                        bias};
  if (on_gpu && suits_libtorch(tensors, options.dropout, options.is_causal)) {
    return attention_by_libtorch(tensors, options.dropout, options.is_causal, scale);
  }
  return call<Attention>(tensors, {options.dropout, key_for(options.dropout, query), options.is_causal, scale})[0];
}

ETUDE_INLINE at::Tensor depthwise_conv1d(const at::Tensor& x, const Weights& layer, const DepthwiseOptions& options) {
  using namespace detail::kernels;
  require_defined("depthwise_conv1d", {x, layer.weight});
  return call<DepthwiseConv>({x, layer.weight, layer.bias, mask_as_numbers(options.mask)},
                             {options.padding, options.glu, options.fsmn, /*frames_last=*/false, product_dtype(x)})[0];
}

ETUDE_INLINE at::Tensor conv1d(const at::Tensor& x, const Weights& layer, std::int64_t stride, std::int64_t padding) {
  using namespace detail::kernels;
  require_defined("conv1d", {x, layer.weight});
  if (layer.weight.dim() == 3 && layer.weight.size(2) == 1 && stride == 1 && padding == 0) {
    return linear(x, {layer.weight.squeeze(2), layer.bias});
  }
  const Conv2d conv{{layer.weight.unsqueeze(3), layer.bias}, {stride, 1}, {padding, 0}};
  return convolve(x.transpose(1, 2).unsqueeze(3), conv, Channels::last).squeeze(3).transpose(1, 2);
}

ETUDE_INLINE at::Tensor conv2d(const at::Tensor& x, const Conv2d& conv) {
  using namespace detail::kernels;
  require_defined("conv2d", {x, conv.layer.weight});
  const bool last = x.suggest_memory_format() == at::MemoryFormat::ChannelsLast ||
                    conv.layer.weight.suggest_memory_format() == at::MemoryFormat::ChannelsLast;
  return convolve(x, conv, last ? Channels::last : Channels::second);
}

ETUDE_INLINE at::Tensor subsampling(const at::Tensor& x, const Conv2d& first, const Conv2d& second,
                                    const SubsamplingOptions& options) {
  using namespace detail::kernels;
  require_defined("subsampling", {x, first.layer.weight, second.layer.weight});
  return call<Subsampling>(
      {x, first.layer.weight, first.layer.bias, second.layer.weight, second.layer.bias,
       mask_as_numbers(cast(options.mask, at::kBool))},
      {first.stride, first.padding, second.stride, second.padding,
       static_cast<std::int64_t>(options.channels_last ? Channels::last : Channels::third), product_dtype(x)})[0];
}

}  // namespace etude::fused

#include "etude/kernels/detail/gpu/fused_checks.hpp"
