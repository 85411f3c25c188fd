// The tensors that pass between the graphs `encode` and `decode` of an exported model.
#pragma once

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "etude/exported/exported_module.hpp"
#include "etude/speech/search.hpp"

namespace etude::detail {

/// Stacks tensors along their first dimension, with zeros at the end of the other dimensions. The result is new.
inline at::Tensor join_padded(const std::vector<at::Tensor>& parts) {
  std::vector<std::int64_t> sizes = parts.front().sizes().vec();
  sizes.at(0) = 0;
  bool is_even = true;
  for (const at::Tensor& part : parts) {
    sizes[0] += part.size(0);
    for (std::int64_t dim = 1; dim < part.dim(); ++dim) {
      is_even = is_even && part.size(dim) == sizes.at(dim);
      sizes[dim] = std::max(sizes.at(dim), part.size(dim));
    }
  }
  at::Tensor all = is_even ? at::empty(sizes, parts.front().options()) : at::zeros(sizes, parts.front().options());
  std::int64_t row = 0;
  for (const at::Tensor& part : parts) {
    at::Tensor place = all.narrow(0, row, part.size(0));
    for (std::int64_t dim = 1; dim < part.dim(); ++dim) {
      place = place.narrow(dim, 0, part.size(dim));
    }
    place.copy_(part);
    row += part.size(0);
  }
  return all;
}

/// Runs `decode(tokens, *memory, *state)`. The memory is constant for an utterance, and the state is a hypothesis's.
class ExportedSteps final : public StepDecoder {
 public:
  /// `select` overwrites the memory.
  ExportedSteps(ExportedModule module, std::vector<at::Tensor> memory, std::vector<at::Tensor> state)
      : module_(std::move(module)), memory_(std::move(memory)), state_(std::move(state)) {}

  at::Tensor step(const at::Tensor& tokens) override {
    utterances_ = tokens.size(0);
    hypotheses_ = tokens.size(1);
    std::vector<at::Tensor> inputs{tokens};
    inputs.insert(inputs.end(), memory_.begin(), memory_.end());
    inputs.insert(inputs.end(), state_.begin(), state_.end());
    const std::vector<at::Tensor> outputs = module_->run("decode", inputs);
    state_.assign(outputs.begin() + 1, outputs.end());
    return outputs.front();
  }

  /// The search only ever moves a row to an earlier place that a finished utterance has left.
  void select(const std::vector<std::int64_t>& utterances, const at::Tensor& parents) override {
    if (std::ssize(utterances) == utterances_ && hypotheses_ == 1 && parents.size(1) == 1) {
      return;
    }
    for (at::Tensor& tensor : memory_) {
      for (std::int64_t row = 0; row < std::ssize(utterances); ++row) {
        if (utterances[row] != row) {
          tensor[row].copy_(tensor[utterances[row]]);
        }
      }
      tensor = tensor.narrow(0, 0, std::ssize(utterances));
    }
    at::Tensor places = ((torch::tensor(utterances, at::kLong).unsqueeze(1) * hypotheses_) + parents).flatten();
    for (at::Tensor& tensor : state_) {
      places = places.to(tensor.device());
      tensor = tensor.flatten(0, 1).index_select(0, places).unflatten(0, parents.sizes());
    }
  }

 private:
  ExportedModule module_;
  std::vector<at::Tensor> memory_;
  std::vector<at::Tensor> state_;
  std::int64_t utterances_ = 0;
  std::int64_t hypotheses_ = 0;
};

}  // namespace etude::detail
