// The operators that `etude-export` puts in the place of code that does not export.
#pragma once

#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include <string>

#include "etude/exported/detail/cif_fires.hpp"
#include "etude/exported/detail/graph.hpp"
#include "etude/exported/detail/schema.hpp"
#include "etude/loss/detail/log_probs.hpp"

namespace etude::detail::pt2 {

struct Operator {
  c10::FunctionSchema schema;
  Kernel kernel;
  bool random = false;
};

/// Row i is true at `counts[i]` of its first `lengths[i]` places. The CPU draws as a Python loop over `randperm` does.
/// A GPU takes the places with the least of some random keys, which needs no wait.
inline at::Tensor random_subset(const at::Tensor& lengths, const at::Tensor& counts, std::int64_t size) {
  if (!lengths.is_cpu()) {
    const at::Tensor is_real = at::arange(size, lengths.options().dtype(at::kLong)) < lengths.unsqueeze(1);
    const at::Tensor keys = at::rand(is_real.sizes(), lengths.options().dtype(at::kFloat)).masked_fill_(~is_real, 2);
    return is_real & (keys.argsort().argsort() < counts.to(lengths.device()).unsqueeze(1));
  }
  const at::Tensor both = at::stack({lengths.to(at::kLong), counts.to(at::kCPU, at::kLong)});
  const auto numbers = both.accessor<std::int64_t, 2>();
  const at::Tensor chosen = at::zeros({lengths.size(0), size}, at::kBool);
  for (std::int64_t row = 0; row < chosen.size(0); ++row) {
    if (numbers[1][row] > 0) {
      chosen[row].index_fill_(0, at::randperm(numbers[0][row], at::kLong).slice(0, 0, numbers[1][row]), true);
    }
  }
  return chosen;
}

/// One of the integers from `low` to `high - 1`, or `low` if there is none. The CPU draws as `randint` does.
inline at::Tensor random_integer(const at::Tensor& low, const at::Tensor& high) {
  if (low.is_cpu() && high.is_cpu()) {
    const auto first = low.item<std::int64_t>();
    const auto end = high.item<std::int64_t>();
    return end > first ? at::randint(first, end, {}, low.options()) : low.clone();
  }
  const at::Tensor count = (high - low).clamp_min(1);
  // A GPU's uniform numbers may be 1.
  return low + at::minimum((at::rand({}, count.options().dtype(at::kDouble)) * count).to(at::kLong), count - 1);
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

/// As [batch]. PyTorch takes lengths of any shape.
inline at::Tensor ctc_lengths(const c10::IValue& lengths) { return lengths.toTensor().flatten().to(at::kLong); }

/// `in` has the arguments of `etude::ctc_loss`. LibTorch's CTC would wait for a GPU.
inline at::Tensor unfused_ctc(const Values& in) {
  const at::Tensor& log_probs = in[0].toTensor();
  if (log_probs.is_cuda()) {
    const LossOptions options{
        .blank = in[4].toInt(), .zero_infinity = in[5].toBool(), .per_utterance = true, .blank_in_targets = true};
    at::Tensor losses = loss::ctc_of_log_probs_on_gpu(log_probs.transpose(0, 1), in[1].toTensor().to(at::kLong),
                                                      ctc_lengths(in[2]), ctc_lengths(in[3]), options);
    if (losses.defined()) {
      return losses;
    }
  }
  require_labels(in[1].toTensor(), in[3].toTensor(), log_probs.size(-1));
  return at::ctc_loss(log_probs, in[1].toTensor(), in[2].toTensor(), in[3].toTensor(), in[4].toInt(),
                      at::Reduction::None, in[5].toBool());
}

inline Operator own_operator(const std::string& name, const std::string& target) {
  if (name == "etude::ctc_loss") {
    return {torch::jit::parseSchema("etude::ctc_loss(Tensor log_probs, Tensor targets, Tensor input_lengths, "
                                    "Tensor target_lengths, int blank, bool zero_infinity) -> Tensor"),
            [](const Node&, Values& stack, at::Device) { stack = {unfused_ctc(stack)}; }};
  }
  if (name == "etude::random_subset") {
    return {torch::jit::parseSchema("etude::random_subset(Tensor lengths, Tensor counts, int size) -> Tensor"),
            [](const Node&, Values& stack, at::Device) {
              stack = {random_subset(stack[0].toTensor(), stack[1].toTensor(), stack[2].toInt())};
            }};
  }
  if (name == "etude::randint") {
    return {torch::jit::parseSchema("etude::randint(Tensor low, Tensor high) -> Tensor"),
            [](const Node&, Values& stack, at::Device) {
              stack = {random_integer(stack[0].toTensor(), stack[1].toTensor())};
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

}  // namespace etude::detail::pt2
