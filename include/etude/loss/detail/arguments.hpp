// Checks a loss's arguments, and brings its transcripts to the host.
#pragma once

#include <torch/types.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "etude/core/error.hpp"
#include "etude/loss/options.hpp"

namespace etude::detail::loss {

/// A size that may be anything.
inline constexpr std::int64_t kAny = -1;

/// `meaning` names the dimensions.
inline void require_shape(const char* name, const at::Tensor& tensor, at::IntArrayRef sizes, const char* meaning) {
  if (!tensor.defined()) {
    throw InputError(concat("the loss's ", name, " is undefined, but it must be ", meaning));
  }
  if (!std::ranges::equal(sizes, tensor.sizes(), [](auto want, auto got) { return want == kAny || want == got; })) {
    std::string wanted;
    for (const std::int64_t size : sizes) {
      wanted += concat(wanted.empty() ? "" : ", ", size == kAny ? "any" : std::to_string(size));
    }
    throw InputError(concat("the loss's ", name, " has the shape ", tensor.sizes(), ", but it must be ", meaning,
                            ", here [", wanted, "]"));
  }
}

/// `require_shape` for floating-point values, which have to be on the device of the loss's `first` argument.
inline void require_values(const char* name, const at::Tensor& tensor, at::IntArrayRef sizes, const char* meaning,
                           const at::Tensor& first) {
  require_shape(name, tensor, sizes, meaning);
  if (!tensor.is_floating_point()) {
    throw InputError(concat("the loss's ", name, " is ", tensor.scalar_type(), ", but it must be floating-point"));
  }
  if (tensor.device() != first.device()) {
    throw InputError(concat("the loss's ", name, " is on ", tensor.device(), ", and its first argument on ",
                            first.device(), ": put them on one device"));
  }
}

inline void require_output_layer(const at::Tensor& states, const at::Tensor& weight, const at::Tensor& bias) {
  require_values("weight", weight, {kAny, states.size(-1)}, "[classes, width]", states);
  if (bias.defined()) {
    require_values("bias", bias, {weight.size(0)}, "[classes]", states);
  }
}

/// Whole numbers on the host. For a tensor on a GPU, this waits.
inline at::Tensor host_integers(const char* name, const at::Tensor& tensor) {
  if (!at::isIntegralType(tensor.scalar_type(), /*includeBool=*/false)) {
    throw InputError(concat("the loss's ", name, " are ", tensor.scalar_type(), ", but they must be integers"));
  }
  return tensor.to(at::kCPU, at::kLong).contiguous();
}

inline void require_lengths(const char* name, at::IntArrayRef lengths, std::int64_t batch, std::int64_t most,
                            const char* bound) {
  if (std::ssize(lengths) != batch) {
    throw InputError(concat("the loss's ", name, " has ", lengths.size(), " lengths for ", batch,
                            " utterances: give one for each, and put the batch's dimension first"));
  }
  for (std::size_t i = 0; i < lengths.size(); ++i) {
    if (lengths[i] < 0 || lengths[i] > most) {
      throw InputError(
          concat("the loss's ", name, "[", i, "] is ", lengths[i], ", but it must be from 0 to ", most, ", ", bound));
    }
  }
}

/// A batch's lengths and labels, without padding.
struct Transcripts {
  /// `input` is [batch, frames, ...].
  Transcripts(const at::Tensor& input, std::int64_t classes, const at::Tensor& targets, at::IntArrayRef frame_counts,
              at::IntArrayRef token_counts, const LossOptions& options)
      : frames(frame_counts.vec()), tokens(token_counts.vec()) {
    require_option(options.blank >= 0 && options.blank < classes, "the loss's blank", options.blank,
                   concat("one of the classes 0 to ", classes - 1));
    require_option(options.chunk_rows >= 0, "the loss's chunk_rows", options.chunk_rows, "0 or more");
    const std::int64_t batch = input.size(0);
    const bool joined = targets.defined() && targets.dim() == 1;
    if (!joined) {
      require_shape("targets", targets, {batch, kAny}, "[batch, tokens]");
    }
    require_lengths("frames", frames, batch, input.size(1), "the frames of its input; count them after subsampling");
    require_lengths("tokens", tokens, batch, targets.size(-1), "the length of its targets");
    if (const std::int64_t all = c10::sum_integers(tokens); joined && all != targets.size(0)) {
      throw InputError(concat("the loss's tokens add up to ", all, ", but its targets have ", targets.size(0),
                              " labels end to end: make them agree, or give [batch, tokens]"));
    }
    const at::Tensor host = host_integers("targets", targets);
    const std::int64_t* next = host.data_ptr<std::int64_t>();
    for (std::int64_t i = 0; i < batch; ++i) {
      require_labels(labels.emplace_back(next, next + tokens[i]), i, classes,
                     options.blank_in_targets ? -1 : options.blank);
      next += joined ? tokens[i] : host.size(1);
      most_tokens = std::max(most_tokens, tokens[i]);
    }
  }

  static void require_labels(const std::vector<std::int64_t>& row, std::int64_t utterance, std::int64_t classes,
                             std::int64_t blank) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      if (row[i] < 0 || row[i] >= classes || row[i] == blank) {
        throw InputError(concat(
            "token ", i, " of utterance ", utterance, " in the loss's targets has the label ", row[i],
            row[i] == blank && blank >= 0 ? ", which is the blank" : concat(", and the classes are 0 to ", classes - 1),
            ": use the model's own tokenizer, and count no padding among the tokens"));
      }
    }
  }

  std::int64_t size() const { return std::ssize(frames); }

  std::vector<std::int64_t> frames;
  std::vector<std::int64_t> tokens;
  std::vector<std::vector<std::int64_t>> labels;
  std::int64_t most_tokens = 0;
};

}  // namespace etude::detail::loss
