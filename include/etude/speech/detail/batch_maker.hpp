// Turns utterances and their features into a SpeechBatch.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <memory>
#include <vector>

#include "etude/data/corpus_sampler.hpp"
#include "etude/data/resample.hpp"
#include "etude/data/speech_batch.hpp"
#include "etude/speech/dataset_options.hpp"
#include "etude/speech/detail/feature_cache.hpp"
#include "etude/speech/wave_augment.hpp"

namespace etude::detail {

inline void check(const SpeechPipeline& pipeline) {
  require_option(pipeline.encode != nullptr, "the pipeline's encode", "empty", "a function that gives the targets");
  require_option(pipeline.pad_multiple >= 1, "pad_multiple", pipeline.pad_multiple, "at least 1");
  require_option(pipeline.max_frames >= 1, "max_frames", pipeline.max_frames, "at least 1");
}

inline TokenIds targets_of(const SpeechPipeline& pipeline, const Utterance& utterance) {
  return naming_line(utterance, [&] { return pipeline.encode(utterance); });
}

inline std::int64_t longest_of(const std::vector<at::Tensor>& sequences) {
  return std::ranges::max(sequences, {}, [](const at::Tensor& one) { return one.size(0); }).size(0);
}

/// The shortest length that holds `frames`, among those that are steps of an eighth from `anchor`.
inline std::int64_t rounded_frames(std::int64_t frames, std::int64_t anchor) {
  while (anchor >= 9 && anchor - (anchor / 9) >= frames) {
    anchor -= anchor / 9;
  }
  while (anchor < frames) {
    anchor += std::max<std::int64_t>(1, anchor / 8);
  }
  return anchor;
}

inline std::int64_t rounded_targets(std::int64_t tokens) {
  const auto power = static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(std::max<std::int64_t>(tokens, 8)));
  return power > 8 && tokens <= power / 4 * 3 ? power / 4 * 3 : power;
}

inline Padded pad_targets(const std::vector<at::Tensor>& targets, const SpeechPipeline& pipeline) {
  const std::int64_t pad_id = pipeline.pad_id;
  const std::int64_t tokens = longest_of(targets);
  const std::int64_t rounded =
      std::max({std::min(rounded_targets(tokens), pipeline.max_tokens), tokens, std::int64_t{1}});
  Padded padded = pad(targets, static_cast<double>(pad_id), pipeline.round_targets ? rounded : 1);
  // ctc_loss cannot take a tensor without elements, which a batch of empty transcripts would be.
  if (padded.values.size(1) == 0) {
    padded.values = torch::full({std::ssize(targets), 1}, pad_id, at::kLong);
  }
  return padded;
}

/// Workers call the maker from several threads at once.
struct SpeechBatchMaker {
  SpeechPipeline pipeline;
  std::vector<double> speeds;
  double pad_value;
  /// Whether an utterance may have a few frames less than the length that it was admitted by.
  bool may_fall_short;
  CorpusSampler sampler;
  /// Is given the index, the utterance, a speed, and a change to the samples.
  std::function<at::Tensor(std::size_t, const Utterance&, double, Rng&, const SampleChange&)> features_of;
  /// With `num_shapes`: the most frames that a shape's length stands for.
  std::function<std::int64_t(std::int64_t)> frames_for{};
  /// Whether the model takes an utterance at a slower speed. An utterance that would be too long keeps its own speed.
  std::function<bool(std::size_t, const Utterance&, double)> may_slow{};
  /// Null for validation.
  std::shared_ptr<const WaveAugment> wave_augment{};

  SpeechBatch operator()(const Indices& indices, Rng& rng) const {
    SpeechBatch batch;
    std::vector<Utterance> utterances;
    std::vector<at::Tensor> speech;
    std::vector<at::Tensor> text;
    const double stretch = draw_stretch(pipeline.augment, rng);
    for (const std::size_t index : indices) {
      const Utterance& utterance = utterances.emplace_back(sampler[index]);
      const TokenIds ids = targets_of(pipeline, utterance);
      const double drawn = draw_speed(speeds, rng);
      const double speed = drawn < 1 && may_slow && !may_slow(index, utterance, drawn) ? 1 : drawn;
      const at::Tensor features = features_of(index, utterance, speed, rng, draw_change(rng));
      const double most_stretch = static_cast<double>(pipeline.max_frames) / static_cast<double>(features.size(0));
      speech.push_back(augment(pipeline.normalize ? pipeline.normalize(features) : features,
                               std::min(stretch, most_stretch), pipeline.min_frames ? pipeline.min_frames(ids) : 1,
                               pipeline.augment, rng,
                               /*may_lengthen=*/speed > 1 || may_fall_short));
      text.push_back(torch::tensor(ids, at::kLong));
      batch.keys.push_back(utterance.key);
      batch.transcripts.push_back(utterance.target);
      if (sampler.names().size() > 1) {
        batch.corpora.push_back(sampler.names()[utterance.corpus]);
      }
    }
    batch.speech = pad(speech, pad_value, multiple_for(indices, longest_of(speech)));
    batch.text = pad_targets(text, pipeline);
    if (pipeline.spec_augment) {
      pipeline.spec_augment->apply(batch.speech, rng.generator());
    }
    if (pipeline.inputs) {
      batch.inputs = pipeline.inputs(batch, utterances, rng);
    }
    return batch;
  }

 private:
  SampleChange draw_change(Rng& rng) const {
    const WaveDraw drawn = wave_augment ? wave_augment->draw(rng) : WaveDraw{};
    if (drawn.changes_nothing()) {
      return {};
    }
    return [this, drawn](std::vector<float> samples) { return wave_augment->apply(std::move(samples), drawn); };
  }

  /// The multiple to pad a batch to, whose longest utterance has so many frames.
  std::int64_t multiple_for(const Indices& indices, std::int64_t frames) const {
    constexpr std::int64_t kAnyAnchor = 1024;
    std::int64_t multiple = pipeline.pad_multiple;
    if (pipeline.round_frames) {
      const std::int64_t anchor = frames_for ? frames_for(sampler.padded_length(indices)) : kAnyAnchor;
      multiple *= (rounded_frames(frames, anchor) + multiple - 1) / multiple;
    } else if (frames_for) {  // with room for the longest stretch, so that stretching adds no shapes
      const double longest_stretch =
          (1 + pipeline.augment.time_stretch) / (speeds.empty() ? 1 : std::ranges::min(speeds));
      const double longest = static_cast<double>(frames_for(sampler.padded_length(indices))) * longest_stretch;
      multiple *= std::llround(std::ceil(longest / static_cast<double>(multiple)));
    }
    const bool fits = (frames + multiple - 1) / multiple * multiple <= pipeline.max_frames;
    return fits ? multiple : std::max(frames, pipeline.max_frames);
  }
};

}  // namespace etude::detail
