// The end of a branch: its dropout, the scaled sum with the residual, and the LayerNorm that follows.
#pragma once

#include "etude/kernels/detail/operation.hpp"

namespace etude::detail::kernels {

/// Its results are the sum, if there is a branch, and then the norm, if it `normalizes`.
class DropoutAddLayerNorm final : public Operation {
 public:
  static constexpr const char* kName = "dropout_add_layer_norm";
  static constexpr const char* kTensors = "Tensor? residual, Tensor? branch, Tensor? weight, Tensor? bias";
  static constexpr const char* kOthers = "float p, int? key, float scale, bool adds, bool normalizes, float eps";

  explicit DropoutAddLayerNorm(Arguments a)
      : residual_(a.tensor()),
        branch_(a.tensor()),
        weight_(a.tensor()),
        bias_(a.tensor()),
        dropout_(a.dropout()),
        scale_(a.number()),
        adds_(a.flag()),
        normalizes_(a.flag()),
        eps_(a.number()) {}

  Tensors definition() const override {
    const at::Tensor sum = adds_ ? residual_.add(dropout_(branch_), scale_) : residual_;
    return results(sum, normalizes_ ? at::layer_norm(sum, sum.size(-1), weight_, bias_, eps_) : at::Tensor());
  }

  bool fits() const override {
    return residual_.dim() > 0 && is_absent_or(branch_, residual_.sizes()) && adds_ == branch_.defined() &&
           is_absent_or(weight_, residual_.size(-1)) && is_absent_or(bias_, residual_.size(-1));
  }

  Tensors forward(Tensors& saved) const override {
    const at::Tensor residual = as_rows(residual_);
    const at::Tensor branch = as_rows(branch_);
    const at::Tensor sum = adds_ ? at::empty(residual_.sizes(), at::result_type(residual_, branch_)) : residual;
    const at::Tensor out = normalizes_ ? at::empty(residual_.sizes(), sum.options()) : at::Tensor();
    const at::Tensor weight = as_floats(weight_);
    const at::Tensor bias = as_floats(bias_);
    LayerNormTask task = task_for(residual.size(1));
    task.residual = array_of(residual);
    task.branch = array_of(branch);
    task.sum = array_of(sum);
    task.weight = array_of(weight);
    task.bias = array_of(bias);
    task.out = array_of(out);
    task.statistics =
        normalizes_ ? saved.emplace_back(at::empty({residual.size(0), 2}, at::kFloat)).data_ptr<float>() : nullptr;
    for_rows(&CpuKernels::layer_norm, task, residual.size(0), task.width);
    return results(sum, out);
  }

  /// With the sum as the residual and no branch, the sum is the same.
  void keep(Tensors& arguments, const Tensors& results, const Needs& /*needs*/) const override {
    const at::Tensor& sum = adds_ ? results[0] : residual_;
    arguments = {normalizes_ ? sum : at::Tensor(), {}, weight_, {}};
  }

  Tensors backward(const Tensors& saved, const Tensors& grads, const Needs& needs) const override {
    const at::Tensor sum = as_rows(residual_);
    const at::Tensor sum_grad = adds_ ? as_rows(grads[0]) : at::Tensor();
    const at::Tensor out_grad = normalizes_ ? as_rows(grads.back()) : at::Tensor();
    const at::Tensor& like = out_grad.defined() ? grads.back() : grads[0];
    const std::int64_t width = like.size(-1);
    const std::int64_t rows = like.numel() / width;
    const auto fresh = [&](bool wanted) { return wanted ? at::empty(like.sizes(), like.options()) : at::Tensor(); };
    const bool same_for_both = dropout_.p == 0 && scale_ == 1;
    const at::Tensor residual_grad = out_grad.defined() ? fresh(needs[0] || (needs[1] && same_for_both)) : grads[0];
    const at::Tensor branch_grad = same_for_both ? residual_grad : fresh(needs[1]);
    if (same_for_both && !out_grad.defined()) {
      return {residual_grad, branch_grad, {}, {}};
    }
    const at::Tensor weight = as_floats(weight_);
    const at::Tensor weight_grads = part_sums(needs[2] && out_grad.defined(), rows, width);
    const at::Tensor bias_grads = part_sums(needs[3] && out_grad.defined(), rows, width);
    LayerNormTask task = task_for(width);
    task.residual = out_grad.defined() ? array_of(residual_grad) : Array{};
    task.branch = same_for_both ? Array{} : array_of(branch_grad);
    task.sum = array_of(sum);
    task.weight = array_of(weight);
    task.out = array_of(out_grad);
    task.statistics = normalizes_ ? saved[0].data_ptr<float>() : nullptr;
    task.sum_grad = array_of(sum_grad);
    task.weight_grads = array_of(weight_grads);
    task.bias_grads = array_of(bias_grads);
    for_rows(&CpuKernels::layer_norm_backward, task, rows, width);
    return {residual_grad, branch_grad, total_of(weight_grads), total_of(bias_grads)};
  }

 private:
  Tensors results(const at::Tensor& sum, const at::Tensor& out) const {
    if (adds_ && normalizes_) {
      return {sum, out};
    }
    return {adds_ ? sum : out};
  }

  LayerNormTask task_for(std::int64_t width) const {
    return {
        .width = width, .mask = dropout_.mask(), .scale = static_cast<float>(scale_), .eps = static_cast<float>(eps_)};
  }

  at::Tensor residual_, branch_, weight_, bias_;
  Dropout dropout_;
  double scale_;
  bool adds_;
  bool normalizes_;
  double eps_;
};

}  // namespace etude::detail::kernels
