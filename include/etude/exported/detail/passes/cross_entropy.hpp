// A linear layer that only feeds a cross entropy, and perhaps an accuracy, runs as etude's own loss.
#pragma once

#include <vector>

#include "etude/exported/detail/passes/parts.hpp"
#include "etude/loss/cross_entropy.hpp"

namespace etude::detail::pt2 {

/// Takes `logits.argmax(1) == labels`, and gives the comparison. A position that does not count needs no logits for it,
/// since no class equals a negative label.
inline const Node* take_accuracy(Pattern& pattern, const Node& layer, const Operand& labels) {
  const Node* best = pattern.peek_reader(layer, {"argmax.default"}, /*only=*/false);
  if (best == nullptr || dimension(best->operands[1], 2) != 1 || best->operands[2].constant != false) {
    return nullptr;
  }
  const Node* equal = pattern.peek_reader(*pattern.take(best), {"eq.Tensor"});
  return equal != nullptr && is_same_value(equal->operands[1], labels) ? pattern.take(equal) : nullptr;
}

/// cross_entropy(linear(states), labels) for states of [positions, width], as a sum or a mean.
inline bool fuse_cross_entropy(Pattern pattern) {
  const Node& loss = pattern.anchor();
  if (aten_name(loss) != "cross_entropy_loss.default" || !is_none(loss.operands[2]) ||
      number_in(loss.operands[3]).value_or(at::Reduction::None) == static_cast<double>(at::Reduction::None) ||
      number_in(loss.operands[4]).value_or(0) >= 0 || number_in(loss.operands[5]) != 0) {
    return false;
  }
  const Operand& logits = loss.operands[0];
  const bool has_accuracy = pattern.readers(logits).size() == 2;
  const Node* layer = pattern.take(logits, {"linear.default"}, has_accuracy ? 2 : 1);
  if (layer == nullptr) {
    return false;
  }
  std::vector<const Node*> producers{&loss};
  if (has_accuracy) {
    producers.push_back(take_accuracy(pattern, *layer, loss.operands[1]));
    if (producers.back() == nullptr) {
      return false;
    }
  }
  if (has_accuracy && producers[1] < producers[0]) {
    std::swap(producers[0], producers[1]);  // the fused node takes the earlier place
  }
  const bool loss_first = producers[0] == &loss;
  const std::vector inputs{layer->operands[0], layer->operands[1], layer->operands[2],
                           loss.operands[1],   loss.operands[3],   loss.operands[4]};
  return pattern.replace("cross_entropy", inputs, producers, [has_accuracy, loss_first](const c10::IValue* in) {
    std::vector<at::Tensor> results;
    const at::Tensor& labels = in[3].toTensor();
    const at::Tensor bias = tensor_in(in[2]);
    if (!is_floating(in[0], 2) || !is_floating(in[1], 2) || labels.is_floating_point() ||
        (bias.defined() && bias.sizes() != in[1].toTensor().sizes().slice(0, 1))) {
      return results;
    }
    const std::int64_t ignored = in[5].toInt();
    const CrossEntropy found =
        linear_cross_entropy(in[0].toTensor(), in[1].toTensor(), bias, labels, {.ignore_index = ignored});
    const at::Tensor counts = labels.ne(ignored);
    results.push_back(in[4].toInt() == at::Reduction::Mean ? found.loss / counts.sum() : found.loss);
    if (has_accuracy) {
      results.insert(loss_first ? results.end() : results.begin(), found.predictions.eq(labels) & counts);
    }
    return results;
  });
}

}  // namespace etude::detail::pt2
