// A Conformer with CTC as a user writes one from torch::nn's layers. plain_conformer.py is the same in Python.
#pragma once

#include <torch/torch.h>

#include <cmath>
#include <cstdint>

namespace bench::plain {

namespace nn = torch::nn;

// The sizes and the dropout are those of the encoder in conformer.yaml.
inline constexpr std::int64_t kBlocks = 12;
inline constexpr std::int64_t kWidth = 256;
inline constexpr std::int64_t kHeads = 4;
inline constexpr std::int64_t kUnits = 2048;
inline constexpr std::int64_t kKernel = 15;
inline constexpr std::int64_t kClasses = 4234;
inline constexpr double kDropout = 0.1;

inline nn::LayerNorm make_norm() { return nn::LayerNorm(nn::LayerNormOptions({kWidth})); }

inline nn::Sequential make_feed_forward() {
  nn::Sequential layers(make_norm(), nn::Linear(kWidth, kUnits), nn::SiLU(), nn::Dropout(kDropout),
                        nn::Linear(kUnits, kWidth));
  return layers;
}

/// Takes 80 features to the blocks' width, at a quarter of the frame rate, and adds sinusoids for the positions.
struct SubsamplingImpl : nn::Module {
  nn::Sequential convolutions = register_module(
      "convolutions", nn::Sequential(nn::Conv2d(nn::Conv2dOptions(1, kWidth, 3).stride(2)), nn::ReLU(),
                                     nn::Conv2d(nn::Conv2dOptions(kWidth, kWidth, 3).stride(2)), nn::ReLU()));
  nn::Linear out = register_module("out", nn::Linear(kWidth * 19, kWidth));
  nn::Dropout dropout = register_module("dropout", nn::Dropout(kDropout));

  torch::Tensor forward(const torch::Tensor& speech) {
    const torch::Tensor x = out(convolutions->forward(speech.unsqueeze(1)).transpose(1, 2).flatten(2));
    const torch::Tensor rates = (torch::arange(0, kWidth, 2) * (-std::log(1e4) / kWidth)).exp();
    const torch::Tensor angles = torch::arange(x.size(1)).unsqueeze(1) * rates;
    return dropout((x * std::sqrt(kWidth)) + torch::stack({angles.sin(), angles.cos()}, 2).flatten(1));
  }
};
TORCH_MODULE(Subsampling);

struct AttentionImpl : nn::Module {
  nn::LayerNorm norm = register_module("norm", make_norm());
  nn::Linear query = register_module("query", nn::Linear(kWidth, kWidth));
  nn::Linear key = register_module("key", nn::Linear(kWidth, kWidth));
  nn::Linear value = register_module("value", nn::Linear(kWidth, kWidth));
  nn::Linear out = register_module("out", nn::Linear(kWidth, kWidth));

  torch::Tensor forward(const torch::Tensor& x, const torch::Tensor& padding) {
    const torch::Tensor normed = norm(x);
    const auto heads = [&](nn::Linear& layer) { return layer(normed).unflatten(2, {kHeads, -1}).transpose(1, 2); };
    const torch::Tensor scores = heads(query).matmul(heads(key).transpose(2, 3)) / std::sqrt(kWidth / double{kHeads});
    const torch::Tensor weights = scores.masked_fill(padding.unsqueeze(1).unsqueeze(1), -INFINITY).softmax(3);
    return out(weights.matmul(heads(value)).transpose(1, 2).flatten(2));
  }
};
TORCH_MODULE(Attention);

struct ConvolutionImpl : nn::Module {
  nn::LayerNorm norm = register_module("norm", make_norm());
  nn::Conv1d expand = register_module("expand", nn::Conv1d(kWidth, 2 * kWidth, 1));
  nn::Conv1d depthwise = register_module(
      "depthwise", nn::Conv1d(nn::Conv1dOptions(kWidth, kWidth, kKernel).padding(kKernel / 2).groups(kWidth)));
  nn::BatchNorm1d batch_norm = register_module("batch_norm", nn::BatchNorm1d(kWidth));
  nn::Conv1d out = register_module("out", nn::Conv1d(kWidth, kWidth, 1));

  torch::Tensor forward(const torch::Tensor& x, const torch::Tensor& padding) {
    const torch::Tensor gated = torch::glu(expand(norm(x).transpose(1, 2)), 1).masked_fill(padding.unsqueeze(1), 0);
    return out(torch::silu(batch_norm(depthwise(gated)))).transpose(1, 2);
  }
};
TORCH_MODULE(Convolution);

struct BlockImpl : nn::Module {
  nn::Sequential macaron = register_module("macaron", make_feed_forward());
  Attention attention = register_module("attention", Attention());
  Convolution convolution = register_module("convolution", Convolution());
  nn::Sequential feed_forward = register_module("feed_forward", make_feed_forward());
  nn::LayerNorm norm = register_module("norm", make_norm());
  nn::Dropout dropout = register_module("dropout", nn::Dropout(kDropout));

  torch::Tensor forward(torch::Tensor x, const torch::Tensor& padding) {
    x = x + (0.5 * dropout(macaron->forward(x)));
    x = x + dropout(attention(x, padding));
    x = x + dropout(convolution(x, padding));
    return norm(x + (0.5 * dropout(feed_forward->forward(x))));
  }
};
TORCH_MODULE(Block);

struct ConformerImpl : nn::Module {
  Subsampling subsampling = register_module("subsampling", Subsampling());
  nn::ModuleList blocks = register_module("blocks", nn::ModuleList());
  nn::Linear head = register_module("head", nn::Linear(kWidth, kClasses));

  ConformerImpl() {
    for (std::int64_t i = 0; i < kBlocks; ++i) {
      blocks->push_back(Block());
    }
  }

  /// The mean loss of an utterance.
  torch::Tensor forward(const torch::Tensor& speech, const torch::Tensor& speech_lengths, const torch::Tensor& text,
                        const torch::Tensor& text_lengths) {
    torch::Tensor x = subsampling(speech);
    const torch::Tensor frames = (speech_lengths - 3).div(4, "floor");
    const torch::Tensor padding = torch::arange(x.size(1)) >= frames.unsqueeze(1);
    for (const auto& block : *blocks) {
      x = block->as<Block>()->forward(x, padding);
    }
    const torch::Tensor log_probs = head(x).log_softmax(2, torch::kFloat).transpose(0, 1);
    return torch::ctc_loss(log_probs, text, frames, text_lengths, 0, at::Reduction::Sum) / speech.size(0);
  }
};
TORCH_MODULE(Conformer);

}  // namespace bench::plain
