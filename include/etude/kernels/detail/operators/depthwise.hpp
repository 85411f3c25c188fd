// A depthwise convolution on [batch, frames, channels], with a Conformer's gate or with FSMN's mask and residual.
#pragma once

#include "etude/kernels/detail/operation.hpp"

namespace etude::detail::kernels {

class DepthwiseConv final : public Operation {
 public:
  static constexpr const char* kName = "depthwise_conv1d";
  static constexpr const char* kTensors = "Tensor? x, Tensor? weight, Tensor? bias, Tensor? mask";
  static constexpr const char* kOthers = "int[] padding, bool glu, bool fsmn, bool frames_last, ScalarType dtype";

  explicit DepthwiseConv(Arguments a)
      : x_(a.tensor()),
        weight_(a.tensor()),
        bias_(a.tensor()),
        mask_(a.tensor()),
        padding_(a.pair()),
        glu_(a.flag()),
        fsmn_(a.flag()),
        frames_last_(a.flag()),
        dtype_(a.dtype()) {}

  Tensors definition() const override {
    const auto masked = [&](const at::Tensor& y) { return mask_.defined() ? y * mask_.unsqueeze(2).to(y.dtype()) : y; };
    const at::Tensor input = masked(glu_ ? at::glu(x_, -1) : x_).to(dtype_);
    const std::int64_t both = std::min(padding_[0], padding_[1]);
    const at::Tensor padded =
        padding_[0] == padding_[1] ? input : at::constant_pad_nd(input, {0, 0, padding_[0] - both, padding_[1] - both});
    // Seen as a channels-last image one pixel wide, it needs no copy, and takes a faster kernel than Conv1d's.
    const at::Tensor image = at::conv2d(padded.unsqueeze(2).permute({0, 3, 1, 2}), weight_.unsqueeze(3).to(dtype_),
                                        cast(bias_, dtype_), 1, at::IntArrayRef{both, 0}, 1, input.size(2));
    const at::Tensor out = image.permute({0, 2, 3, 1}).squeeze(2);
    return {fsmn_ ? masked(out + input) : out};
  }

  bool fits() const override {
    return x_.dim() == 3 && weight_.dim() == 3 && weight_.size(1) == 1 && x_.size(2) == (glu_ ? 2 : 1) * channels() &&
           is_absent_or(bias_, channels()) && is_absent_or(mask_, x_.sizes().slice(0, 2)) &&
           !(mask_.defined() && mask_.requires_grad()) && is_modest(padding_) && out_frames() > 0 &&
           (!fsmn_ || out_frames() == x_.size(1));
  }

  Tensors forward(Tensors& /*saved*/) const override {
    const at::Tensor mask = as_floats(mask_);
    const at::Tensor input = gated(x_, glu_, mask);
    const at::Tensor weight = taps();
    const at::Tensor bias = as_floats(bias_);
    const at::Tensor out = at::empty({x_.size(0), out_frames(), channels()}, dtype_);
    DepthwiseTask task = task_for(input, weight, bias, out);
    task.frame_mask = fsmn_ ? floats_in(mask) : nullptr;
    run(&CpuKernels::depthwise, task);
    return {frames_last_ ? with_frames_last(out) : out};
  }

  Tensors backward(const Tensors& /*saved*/, const Tensors& grads, const Needs& needs) const override {
    const at::Tensor mask = as_floats(mask_);
    const at::Tensor grad = gated(grads[0], /*glu=*/false, fsmn_ ? mask : at::Tensor());
    Tensors found{needs[0] ? input_grad(grad, mask) : at::Tensor(), {}, {}, {}};
    if (needs[1] || needs[2]) {
      const at::Tensor input = gated(x_, glu_, mask);
      const at::Tensor bias_grads = part_sums(true, grad.size(0), channels());
      const at::Tensor weight_grads = at::zeros({bias_grads.size(0), weight_.size(2), channels()}, at::kFloat);
      run(&CpuKernels::depthwise_weight_backward, task_for(input, weight_grads, bias_grads, grad));
      found[1] = weight_grads.sum(0).t().contiguous().unsqueeze(1);
      found[2] = total_of(bias_grads);
    }
    return found;
  }

 private:
  std::int64_t channels() const { return weight_.size(0); }
  std::int64_t out_frames() const { return x_.size(1) + padding_[0] + padding_[1] - weight_.size(2) + 1; }
  static const float* floats_in(const at::Tensor& mask) { return mask.defined() ? mask.data_ptr<float>() : nullptr; }

  /// Rows of a tensor that may have come with its frames last.
  static at::Tensor frames_of(const at::Tensor& x) {
    return as_rows(x.stride(2) == 1 ? x : contiguous_images(x.unsqueeze(2)));
  }

  static at::Tensor with_frames_last(const at::Tensor& x) {
    at::Tensor copy = at::empty_permuted(x.sizes(), {0, 2, 1}, x.options());
    copy_images(copy.unsqueeze(2), x.unsqueeze(2));
    return copy;
  }

  /// [taps, channels]. FSMN's residual is one more of the tap that reads the frame itself.
  at::Tensor taps() const {
    at::Tensor rows = at::empty({weight_.size(2), channels()}, at::kFloat).copy_(weight_.squeeze(1).t());
    if (fsmn_) {
      rows[padding_[0]].add_(1);
    }
    return rows;
  }

  /// The frames as rows in fp32, after the gate and the mask.
  at::Tensor gated(const at::Tensor& x, bool glu, const at::Tensor& mask) const {
    at::Tensor rows = frames_of(x);
    if (!glu && !mask.defined() && x.scalar_type() == at::kFloat) {
      return rows;
    }
    at::Tensor out = at::empty({rows.size(0), channels()}, at::kFloat);
    for_rows(&CpuKernels::gate, {channels(), glu, floats_in(mask), array_of(rows), array_of(out)}, rows.size(0),
             channels());
    return out;
  }

  DepthwiseTask task_for(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                         const at::Tensor& out) const {
    return {.width = channels(),
            .taps = weight_.size(2),
            .frames = x_.size(1),
            .out_frames = out_frames(),
            .padding = padding_[0],
            .x = array_of(x),
            .weight = array_of(weight),
            .bias = array_of(bias),
            .out = array_of(out)};
  }

  void run(RowKernel<DepthwiseTask> CpuKernels::* kernel, const DepthwiseTask& task) const {
    for_rows(kernel, task, x_.size(0) * task.out_frames, channels());
  }

  at::Tensor input_grad(const at::Tensor& grad, const at::Tensor& mask) const {
    const at::Tensor x_grad = at::empty(x_.sizes(), x_.options());
    const at::Tensor gated_grad = glu_ ? at::empty(with_width(x_.sizes(), channels()), at::kFloat) : x_grad;
    const at::Tensor reversed = taps().flip(0);
    DepthwiseTask task = task_for(grad, reversed, {}, gated_grad);
    std::swap(task.frames, task.out_frames);
    task.padding = task.taps - 1 - task.padding;
    task.frame_mask = floats_in(mask);
    run(&CpuKernels::depthwise, task);
    if (glu_) {
      const at::Tensor rows = frames_of(x_);
      for_rows(&CpuKernels::glu_backward,
               {.width = channels(), .x = array_of(rows), .out = array_of(gated_grad), .x_grad = array_of(x_grad)},
               rows.size(0), channels());
    }
    return x_.stride(2) == 1 ? x_grad : with_frames_last(x_grad);  // as the operator before this one has its result
  }

  at::Tensor x_, weight_, bias_, mask_;
  Pair padding_;
  bool glu_;
  bool fsmn_;
  /// Whether the result's memory is to be [batch, channels, frames], as Conv1d's is.
  bool frames_last_;
  at::ScalarType dtype_;
};

}  // namespace etude::detail::kernels
