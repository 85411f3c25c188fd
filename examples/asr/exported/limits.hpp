// The lengths that an exported model takes. Training, validation, a dry run and decoding all go by them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "etude/config/section.hpp"
#include "etude/exported/size_range.hpp"
#include "etude/speech/tokenizer.hpp"

namespace asr {

/// How many frames a transcript needs. A step is one of the encoder's outputs.
struct Alignment {
  /// The frames that give one step.
  std::int64_t first_frames = 1;
  /// The frames for each further step.
  std::int64_t stride = 1;
  /// CTC takes a step for each token, and one more between two equal tokens.
  bool ctc = false;
  /// Paraformer's predictor fires at most one token in a step.
  bool fires = false;
  /// The tokens that the predictor fires after the transcript.
  std::int64_t extra_tokens = 0;
  /// The tokens at the start of the text for which the model adds steps of its own.
  std::int64_t tags = 0;

  /// As the export has recorded it.
  static Alignment read(etude::Section section) {
    Alignment alignment;
    section.read_within("first_frames", alignment.first_frames, 1, 1 << 24);
    section.read_within("stride", alignment.stride, 1, 1 << 24);
    section.read("ctc", alignment.ctc);
    section.read("fires", alignment.fires);
    section.read_within("extra_tokens", alignment.extra_tokens, 0, 1024);
    section.read_within("tags", alignment.tags, 0, 1024);
    return alignment;
  }

  /// For a wav2vec2 whose export has no record, from its config.json.
  static Alignment of_wav2vec2(etude::Section config) {
    Alignment alignment{.ctc = true};
    const auto kernels = config.get("conv_kernel", std::vector<std::int16_t>{});
    const auto strides = config.get("conv_stride", std::vector<std::int16_t>{});
    for (std::size_t i = 0; i < std::min(kernels.size(), strides.size()) && alignment.stride < 1 << 24; ++i) {
      alignment.first_frames += std::max(kernels[i] - 1, 0) * alignment.stride;
      alignment.stride *= std::max<std::int64_t>(strides[i], 1);
    }
    return alignment;
  }

  /// For one of FunASR's models whose export has no record, from its config.
  static Alignment of_funasr(const std::string& model, etude::Section config, bool has_ctc) {
    if (model == "SenseVoiceSmall") {
      return {.ctc = true, .tags = 4};
    }
    static const std::map<std::string, Alignment> layers{
        {"conv2d", {7, 4}}, {"conv2dpad", {1, 4}}, {"conv2d2", {7, 2}}, {"conv2d6", {11, 6}}, {"conv2d8", {15, 8}}};
    etude::Section encoder = config.section("encoder_conf");
    const bool is_null = std::ranges::count(encoder.unread(), "input_layer") > 0 && !encoder.has("input_layer");
    const auto layer = layers.find(encoder.get<std::string>("input_layer", is_null ? "" : "conv2d"));
    Alignment alignment = layer != layers.end() && config.has("encoder") ? layer->second : Alignment{};
    alignment.ctc = has_ctc;
    alignment.fires = model == "Paraformer";
    const auto bias = config.get("predictor_bias", config.section("model_conf").get("predictor_bias", 0));
    alignment.extra_tokens = bias == 1 ? 1 : 0;
    return alignment;
  }

  std::int64_t steps_for(const etude::TokenIds& ids) const {
    const std::int64_t tokens = std::max<std::int64_t>(std::ssize(ids) - tags, 0);
    std::int64_t repeats = 0;
    for (std::int64_t i = tags + 1; i < std::ssize(ids); ++i) {
      repeats += ids[i] == ids[i - 1] ? 1 : 0;
    }
    return std::max(ctc ? tokens + repeats : 0, fires ? tokens + extra_tokens : 0);
  }
};

struct InputLimits {
  etude::SizeRange frames{};
  etude::SizeRange tokens{};
  Alignment alignment{};

  /// The fewest frames that the model runs on at all. torch.export assumes more than one step.
  std::int64_t fewest_frames() const {
    return std::max(frames.low, alignment.stride > 1 ? alignment.first_frames + alignment.stride : 1);
  }

  /// The fewest frames from which the model can give these tokens.
  std::int64_t frames_for(const etude::TokenIds& ids) const {
    return std::max(fewest_frames(), alignment.first_frames + ((alignment.steps_for(ids) - 1) * alignment.stride));
  }
};

}  // namespace asr
