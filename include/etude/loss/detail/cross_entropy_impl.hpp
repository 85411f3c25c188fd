// The definitions for etude/loss/cross_entropy.hpp.
#pragma once

#include <algorithm>
#include <limits>
#include <optional>
#include <utility>

#include "etude/loss/cross_entropy.hpp"
#include "etude/loss/detail/arguments.hpp"
#include "etude/loss/detail/chunked_loss.hpp"

namespace etude {

namespace detail::loss {

/// As in ChunkedLoss, forward makes the gradients while it has a chunk's probabilities, and backward only scales them.
class ChunkedCrossEntropy : public Loss {
 public:
  /// The states are [1, positions, width], and the labels [positions].
  ChunkedCrossEntropy(const Inputs<at::Tensor>& inputs, const at::Tensor& labels, const CrossEntropyOptions& options)
      : dtype_(product_dtype(inputs)),
        wanted_(wanted_grads(inputs)),
        predictions_(at::full_like(labels, -1)),
        chunk_rows_(options.chunk_rows) {
    const std::int64_t classes = inputs.weight.size(0);
    if (chunk_rows_ <= 0) {
      chunk_rows_ = std::max<std::int64_t>(256, ((labels.is_cpu() ? 16 : 256) << 20) / (4 * classes));
    }
    const at::Tensor counts = labels.ne(options.ignore_index);
    const at::Tensor is_bad = counts & (labels.lt(0) | labels.ge(classes));
    if (labels.is_cpu() && is_bad.any().item<bool>()) {
      throw InputError(concat("the loss has the label ", labels.masked_select(is_bad)[0].item<std::int64_t>(),
                              ", and the classes are 0 to ", classes - 1,
                              ": use the model's own tokenizer, and pad with ", options.ignore_index));
    }
    // Only a GPU knows how many of its positions count.
    rows_.indices = (labels.is_cpu() ? counts.nonzero() : at::arange(labels.size(0), labels.options())).view({1, -1});
    labels_ = labels.clamp(0, classes - 1);
    factors_ = counts.to(wide_dtype(dtype_)).masked_fill_(is_bad, std::numeric_limits<double>::quiet_NaN());
  }

  at::Tensor forward(const Inputs<at::Tensor>& inputs) override {
    // fp16 needs the loss scale, which only backward is given.
    const bool at_once = any_of(wanted_) && dtype_ != at::kHalf;
    OutputLayer layer(inputs, {}, dtype_, at_once ? wanted_ : Inputs<bool>{});
    const at::Tensor loss = at::zeros({}, factors_.options());
    for (std::int64_t begin = 0; begin < rows_.size(); begin += chunk_rows_) {
      const Rows chunk = rows_.slice(begin, chunk_rows_);
      const at::Tensor factors = column_of(factors_, chunk);
      at::Tensor logits = layer.forward(chunk);
      predictions_.index_copy_(0, chunk[Rows::frame], logits.argmax(1));
      loss.sub_((softmax_and_pick(logits, column_of(labels_, chunk)) * factors).masked_fill_(factors.eq(0), 0).sum());
      if (at_once) {
        add_gradients(layer, chunk, logits, factors);
      }
    }
    predictions_.masked_fill_(factors_.eq(0), -1);
    if (at_once) {
      grads_ = layer.grads();
    }
    return loss;
  }

  Inputs<at::Tensor> backward(const Inputs<at::Tensor>& inputs, const at::Tensor& upstream) override {
    if (const std::optional<Inputs<at::Tensor>> made = std::exchange(grads_, std::nullopt)) {
      const auto scaled = [&](const at::Tensor& grad) { return grad.defined() ? grad.mul_(upstream) : grad; };
      return {.states = scaled(made->states), .weight = scaled(made->weight), .bias = scaled(made->bias)};
    }
    OutputLayer layer(inputs, {}, dtype_, wanted_);
    for (std::int64_t begin = 0; begin < rows_.size(); begin += chunk_rows_) {
      const Rows chunk = rows_.slice(begin, chunk_rows_);
      at::Tensor logits = layer.forward(chunk);
      softmax_and_pick(logits, column_of(labels_, chunk));
      add_gradients(layer, chunk, logits, column_of(factors_, chunk) * upstream);
    }
    return layer.grads();
  }

  /// After `forward`.
  const at::Tensor& predictions() const { return predictions_; }

 private:
  static at::Tensor column_of(const at::Tensor& values, const Rows& chunk) {
    return values.index_select(0, chunk[Rows::frame]).unsqueeze(1);
  }

  void add_gradients(OutputLayer& layer, const Rows& chunk, const at::Tensor& probabilities,
                     const at::Tensor& factors) const {
    layer.backward(chunk, probabilities.mul_(factors).scatter_add_(1, column_of(labels_, chunk), -factors));
  }

  at::ScalarType dtype_;
  Inputs<bool> wanted_;
  at::Tensor predictions_;
  std::int64_t chunk_rows_;
  Rows rows_;  // only their frames
  at::Tensor labels_;
  at::Tensor factors_;
  std::optional<Inputs<at::Tensor>> grads_;
};

}  // namespace detail::loss

ETUDE_INLINE CrossEntropy linear_cross_entropy(const at::Tensor& states, const at::Tensor& weight,
                                               const at::Tensor& bias, const at::Tensor& labels,
                                               const CrossEntropyOptions& options) {
  using namespace detail::loss;
  const std::vector<std::int64_t> any(states.defined() ? std::max<std::int64_t>(states.dim(), 1) : 1, kAny);
  require_values("states", states, any, "[..., width]", states);
  require_output_layer(states, weight, bias);
  require_shape("labels", labels, states.sizes().slice(0, states.dim() - 1), "the states' without the width");
  require_integers("labels", labels);
  detail::require_option(weight.size(0) > 0, "the number of classes", weight.size(0), "at least 1");
  const Inputs<at::Tensor> inputs{
      .states = states.reshape({1, labels.numel(), states.size(-1)}), .weight = weight, .bias = bias};
  const at::Tensor flat = labels.to(states.device(), at::kLong, /*non_blocking=*/states.is_cuda()).flatten();
  const auto loss = c10::make_intrusive<ChunkedCrossEntropy>(inputs, flat, options);
  return {apply_loss(inputs, loss), loss->predictions().view(labels.sizes())};
}

}  // namespace etude
