// A Conformer over characters, with a CTC head, and a transducer's if that is asked for.
#pragma once

#include <torch/torch.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "asr/own/conformer.hpp"
#include "asr/own/transducer.hpp"
#include "etude/core/step_output.hpp"
#include "etude/data/speech_batch.hpp"
#include "etude/kernels/kernel_policy.hpp"
#include "etude/loss/ctc.hpp"
#include "etude/segment/graphed.hpp"
#include "etude/segment/recompute.hpp"
#include "etude/speech/alphabet_tokenizer.hpp"
#include "etude/speech/text.hpp"
#include "etude/speech/unicode.hpp"

namespace asr {

struct ModelOptions {
  std::int64_t n_mels = 80;
  EncoderOptions encoder{};
  /// The share of the loss that is taken half-way up the encoder, through the same head.
  double interctc_weight = 0;
  /// Keep only each block's input for backward, and run the block again there.
  bool recompute = false;
  /// On a GPU, replay the step as CUDA graphs; with the kernels turned off, only the encoder.
  bool graphed = false;
  /// Added to the first bias of CTC's blank. Without it, the space may take the blank's part early on, and training
  /// then needs many epochs to find the alignment.
  double blank_bias = 0;
  /// With these options, the transducer decodes, and CTC only helps to train.
  std::optional<TransducerOptions> transducer{};
  /// Whether the error rates do.
  bool ignore_case_and_punctuation = false;
};

class AsrModelImpl : public torch::nn::Module {
 public:
  AsrModelImpl(const ModelOptions& options, etude::AlphabetTokenizer tokens)
      : options_(options),
        tokens_(std::move(tokens)),
        subsampling_(register_module("subsampling", Subsampling(options.n_mels, options.encoder))),
        blocks_(register_module("blocks", torch::nn::ModuleList())),
        head_(register_module("head", torch::nn::Linear(options.encoder.output_size, tokens_.size()))) {
    for (std::int64_t i = 0; i < options.encoder.num_blocks; ++i) {
      blocks_->push_back(Block(options.encoder));
    }
    head_->bias.detach()[etude::AlphabetTokenizer::kBlank].add_(options.blank_bias);
    if (options.transducer) {
      transducer_ =
          register_module("transducer", Transducer(options.encoder.output_size, tokens_.size(), *options.transducer));
    }
  }

  /// The fewest input frames in which CTC can spell these tokens: one output frame each, and a blank between doubles.
  static std::int64_t min_frames(const std::vector<std::int64_t>& ids) {
    std::int64_t needed = std::ssize(ids);
    for (std::size_t i = 1; i < ids.size(); ++i) {
      needed += ids[i] == ids[i - 1] ? 1 : 0;
    }
    return std::max<std::int64_t>(1, (4 * needed) - 3);
  }

  etude::StepOutput forward(const etude::SpeechBatch& batch) {
    // Without their kernels, the losses read the lengths on the host, so a graph has to end before them.
    if (!options_.graphed || !batch.speech.values.is_cuda() || etude::KernelScope::is_off()) {
      return {.loss = training_loss(encode(batch.speech), targets_of(batch)), .weight = batch.size()};
    }
    const auto step = [this](const torch::Tensor& speech, const torch::Tensor& lengths, const torch::Tensor& text,
                             const torch::Tensor& tokens) {
      return training_loss(run_encoder(speech, lengths), {text, SubsamplingImpl::frames_after(lengths), tokens});
    };
    return {.loss = etude::graphed(shared_from_this(), step, batch.speech.values, batch.speech.lengths,
                                   batch.text.values, batch.text.lengths),
            .weight = batch.size()};
  }

  etude::StepOutput validation_step(const etude::SpeechBatch& batch) {
    const torch::Tensor states = encode(batch.speech).second;
    const std::vector<std::string> hypotheses = greedy(states, batch.speech);
    const torch::Tensor references = batch.text.values.cpu();
    etude::ErrorCounts errors;
    for (std::int64_t i = 0; i < batch.size(); ++i) {
      errors.add(scored(tokens_.decode(row(references, i, batch.text.sizes[i]))), scored(hypotheses[i]));
    }
    etude::StepOutput output{
        .loss = transducer_ ? transducer_loss(states, targets_of(batch)) : ctc(states, targets_of(batch)),
        .weight = batch.size()};
    errors.report_to(output);
    return output;
  }

  /// For the run's plan.
  std::map<std::string, std::int64_t> fused_operators() const {
    const std::int64_t blocks = options_.encoder.num_blocks;
    const std::int64_t feed_forwards = options_.encoder.macaron_style ? 2 * blocks : blocks;
    return {{"subsampling", 1},
            {"feed_forward", feed_forwards},
            {"depthwise_conv1d", blocks},
            {"bias_activation", blocks},
            {"dropout_add_layer_norm", feed_forwards + (2 * blocks)}};
  }

  /// The likeliest token at each step, as text.
  std::vector<std::string> transcribe(const etude::Padded& speech) { return greedy(encode(speech).second, speech); }

  /// CTC's logits, as [batch, frames, classes].
  torch::Tensor logits(const etude::Padded& speech) { return head_(encode(speech).second); }

 private:
  /// The encoder's output half-way up, and at the top.
  std::pair<torch::Tensor, torch::Tensor> encode(const etude::Padded& speech) {
    const auto encoder = [this](const torch::Tensor& values, const torch::Tensor& lengths) {
      return run_encoder(values, lengths);
    };
    return options_.graphed ? etude::graphed(shared_from_this(), encoder, speech.values, speech.lengths)
                            : encoder(speech.values, speech.lengths);
  }

  std::pair<torch::Tensor, torch::Tensor> run_encoder(const torch::Tensor& speech, const torch::Tensor& lengths) {
    torch::Tensor x = subsampling_(speech, lengths);
    if (options_.encoder.positional_encoding) {
      x = x + positions(x.size(1), x.size(2), x.device());
    }
    const torch::Tensor real = real_frames(SubsamplingImpl::frames_after(lengths), x.size(1));
    const torch::Tensor bias = attention_bias(real, options_.encoder);
    torch::Tensor middle = x;
    for (std::size_t i = 0; i < blocks_->size(); ++i) {
      const std::shared_ptr<BlockImpl> block = blocks_->ptr<BlockImpl>(i);
      x = options_.recompute ? etude::recompute(block, x, real, bias) : block->forward(x, real, bias);
      middle = i + 1 == blocks_->size() / 2 ? x : middle;
    }
    return {middle, x};
  }

  std::string scored(const std::string& text) const {
    return options_.ignore_case_and_punctuation ? etude::without_case_and_punctuation(text) : text;
  }

  static std::vector<std::int64_t> frames_of(const etude::Padded& speech) {
    std::vector<std::int64_t> frames(speech.sizes.size());
    std::ranges::transform(speech.sizes, frames.begin(), [](auto size) { return SubsamplingImpl::frames_after(size); });
    return frames;
  }

  static LossTargets targets_of(const etude::SpeechBatch& batch) {
    return {batch.text.values, frames_of(batch.speech), batch.text.sizes};
  }

  torch::Tensor training_loss(const std::pair<torch::Tensor, torch::Tensor>& states, const LossTargets& targets) {
    const auto& [middle, top] = states;
    torch::Tensor loss = ctc(top, targets);
    if (options_.interctc_weight > 0) {
      loss = torch::lerp(loss, ctc(middle, targets), options_.interctc_weight);
    }
    return transducer_ ? torch::lerp(transducer_loss(top, targets), loss, options_.transducer->ctc_weight) : loss;
  }

  /// The mean over utterances. A stored run's validation may have utterances that are too short to spell, and takes no
  /// loss from them.
  torch::Tensor ctc(const torch::Tensor& states, const LossTargets& targets) const {
    return etude::linear_ctc_loss(states, head_->weight, head_->bias, targets.ids, targets.frames, targets.tokens,
                                  {.zero_infinity = !is_training()}) /
           states.size(0);
  }

  torch::Tensor transducer_loss(const torch::Tensor& states, const LossTargets& targets) {
    return transducer_->loss(states, targets) / states.size(0);
  }

  std::vector<std::string> greedy(const torch::Tensor& states, const etude::Padded& speech) {
    const std::vector<std::int64_t> frames = frames_of(speech);
    const torch::Tensor paths = transducer_ ? torch::Tensor() : head_(states).argmax(-1).cpu();
    std::vector<std::string> texts;
    texts.reserve(frames.size());
    for (std::int64_t i = 0; i < states.size(0); ++i) {
      texts.push_back(transducer_ ? tokens_.decode(transducer_->greedy(states[i].slice(0, 0, frames[i])))
                                  : tokens_.decode_ctc(row(paths, i, frames[i])));
    }
    return texts;
  }

  static std::span<const std::int64_t> row(const torch::Tensor& ids, std::int64_t index, std::int64_t length) {
    return {ids[index].data_ptr<std::int64_t>(), static_cast<std::size_t>(length)};
  }

  ModelOptions options_;
  etude::AlphabetTokenizer tokens_;
  Subsampling subsampling_;
  torch::nn::ModuleList blocks_;
  torch::nn::Linear head_;
  Transducer transducer_{nullptr};
};
TORCH_MODULE(AsrModel);

}  // namespace asr
