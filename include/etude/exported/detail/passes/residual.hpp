// A branch's dropout, its scale, the sum with the residual, and a LayerNorm of that sum.
#pragma once

#include <optional>
#include <vector>

#include "etude/exported/detail/passes/parts.hpp"
#include "etude/kernels/fused.hpp"

namespace etude::detail::pt2 {

/// `in` has the residual and the branch, and then the norm's shape, weight, bias and eps, if there is a norm.
inline std::vector<at::Tensor> run_residual(const c10::IValue* in, fused::Branch branch, bool normalizes) {
  const at::Tensor& residual = in[0].toTensor();
  branch.value = in[1].toTensor();
  if (residual.dim() == 0 || residual.sizes() != branch.value.sizes() || !branch.value.is_floating_point() ||
      (normalizes && in[2].toDimVector() != at::DimVector{residual.size(-1)})) {
    return {};
  }
  if (!normalizes) {
    return {fused::dropout_add(residual, branch)};
  }
  const auto [sum, norm] =
      fused::dropout_add_layer_norm(residual, branch, {tensor_in(in[3]), tensor_in(in[4])}, in[5].toDouble());
  return {sum, norm};
}

/// For a sum whose argument `kSide` is the branch.
template <std::size_t kSide>
bool fuse_residual(Pattern pattern) {
  const Node& add = pattern.anchor();
  if (aten_name(add) != "add.Tensor" || number_in(add.operands[2]) != 1 ||
      is_same_value(add.operands[0], add.operands[1])) {
    return false;
  }
  std::vector inputs{add.operands[1 - kSide], add.operands[kSide]};
  const double scale = take_factor(pattern, inputs[1]);
  const std::optional<double> p = take_dropout(pattern, inputs[1]);
  if (!p) {
    return false;
  }
  const auto run = [branch = fused::Branch{.dropout = *p, .scale = scale}](bool normalizes) -> Fused {
    return [=](const c10::IValue* in) { return run_residual(in, branch, normalizes); };
  };
  Pattern with_norm = pattern;
  if (const Node* norm = with_norm.take(with_norm.peek_reader(add, {"layer_norm.default"}, /*only=*/false))) {
    std::vector<Operand> all = inputs;
    all.insert(all.end(), norm->operands.begin() + 1, norm->operands.begin() + 5);
    if (with_norm.replace("dropout_add_layer_norm", all, {&add, norm}, run(true))) {
      return true;
    }
  }
  return pattern.replace("dropout_add", inputs, {&add}, run(false));
}

}  // namespace etude::detail::pt2
