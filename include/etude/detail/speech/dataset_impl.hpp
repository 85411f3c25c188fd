// The definitions for etude/speech/dataset.hpp.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "etude/data/read_manifest.hpp"
#include "etude/speech/dataset.hpp"

namespace etude {

namespace detail {

inline void check(const SpeechPipeline& pipeline) {
  require_option(pipeline.encode != nullptr, "the pipeline's encode", "empty", "a function that gives the targets");
  require_option(pipeline.pad_multiple >= 1, "pad_multiple", pipeline.pad_multiple, "at least 1");
}

inline TokenIds targets_of(const SpeechPipeline& pipeline, const Utterance& utterance) {
  try {
    return pipeline.encode(utterance);
  } catch (const InputError& error) {
    throw InputError(utterance.where() + ": " + error.what());
  }
}

inline Padded pad_targets(const std::vector<at::Tensor>& targets, std::int64_t pad_id) {
  Padded padded = pad(targets, static_cast<double>(pad_id));
  // ctc_loss cannot take a tensor without elements, which a batch of empty transcripts would be.
  if (padded.values.size(1) == 0) {
    padded.values = torch::full({std::ssize(targets), 1}, pad_id, at::kLong);
  }
  return padded;
}

}  // namespace detail

inline at::Tensor compute_features(const Utterance& utterance, const Frontend& frontend, Rng& rng) {
  return frontend.forward(detail::samples_of(utterance, frontend.sample_rate()), rng);
}

inline SpeechDataset::SpeechDataset(std::filesystem::path manifest, std::shared_ptr<const Frontend> frontend,
                                    SpeechDatasetOptions options)
    : path_(std::move(manifest)),
      options_(std::move(options)),
      features_(std::move(frontend), options_.feature_cache_gb * 0x1p30) {
  const std::int64_t slices = options_.data.data_split_num;
  detail::require_option(slices >= 1, "data_split_num", slices, "at least 1");
  std::int64_t allowed = options_.max_unreadable;
  for (std::int64_t slice = 0; slice < slices; ++slice) {
    Manifest part = read(slice, slices);
    measure(part, doubts_);
    features_.fill(part, options_.data.loader.num_workers, allowed);
  }
}

inline Manifest SpeechDataset::read(std::int64_t slice, std::int64_t slices) const {
  return read_manifest(path_, {.seconds_of = nullptr, .slice = slice, .num_slices = slices});
}

inline Manifest SpeechDataset::read_measured(std::int64_t slice, std::int64_t slices) const {
  Manifest manifest = read(slice, slices);
  Doubts known;
  measure(manifest, known);
  return manifest;
}

/// Sets each `source_len` to the true length, where the recording's header can be read.
inline void SpeechDataset::measure(Manifest& manifest, Doubts& doubts) const {
  const Frontend& frontend = features_.frontend();
  for (Utterance& utterance : manifest.utterances) {
    try {
      const std::int64_t samples = count_samples(utterance, frontend.sample_rate());
      const std::int64_t length = samples * 100 / frontend.sample_rate();
      if (utterance.source_len > length + std::max<std::int64_t>(length / 50, utterance.rounded_duration ? 50 : 10)) {
        doubts.short_ones.push_back(detail::concat(utterance.source, " (", length * 10, " ms of ",
                                                   utterance.source_len * 10, ", at ", utterance.where(), ")"));
      }
      if (samples > frontend.max_samples()) {
        doubts.long_ones.push_back(utterance.where());
      }
      utterance.source_len =
          options_.count_frontend_frames ? frontend.num_frames(samples) : std::max<std::int64_t>(length, 1);
    } catch (const InputError&) {
      // Long enough for its transcript, so that it is read, and what is wrong with it is said then.
      utterance.source_len = utterance.source_len > 0 ? utterance.source_len : 1 + (8 * std::ssize(utterance.target));
    }
  }
}

/// The most frames that an utterance of this length can have.
inline std::int64_t SpeechDataset::frames_for(std::int64_t source_len) const {
  const Frontend& frontend = features_.frontend();
  return options_.count_frontend_frames ? source_len
                                        : frontend.num_frames((source_len + 1) * frontend.sample_rate() / 100);
}

inline void SpeechDataset::for_each(const std::function<void(const Utterance&)>& visit) const {
  for (std::int64_t slice = 0; slice < options_.data.data_split_num; ++slice) {
    std::ranges::for_each(read(slice, options_.data.data_split_num).utterances, std::cref(visit));
  }
}

inline std::vector<Notice> SpeechDataset::notices() const {
  std::vector<Notice> all;
  const auto warn = [&](const std::vector<std::string>& cases, const char* problem, const char* fix) {
    if (!cases.empty()) {
      all.push_back({.kind = NoticeKind::warning,
                     .message = detail::concat(path_.string(), ": ", cases.size(), " of the recordings are ", problem,
                                               ": ", detail::list_of(cases, 5), ". ", fix)});
    }
  };
  warn(doubts_.short_ones, "shorter than the manifest says, so they may lack a part of what their transcripts have",
       "Copy them again, or correct the manifest's lengths");
  warn(doubts_.long_ones, "longer than the model takes, so training leaves them out and validation cuts them",
       "Split them into shorter utterances");
  return all;
}

inline SlicedLoader<SpeechBatch> SpeechDataset::for_training(const SpeechPipeline& pipeline) const {
  detail::check(pipeline);
  const auto open = [this, pipeline](std::int64_t slice) {
    Manifest manifest = read_measured(slice, options_.data.data_split_num);
    for (Utterance& utterance : manifest.utterances) {
      utterance.target_len = std::ssize(detail::targets_of(pipeline, utterance));
    }
    manifest.limit_lengths(options_.data.limits);
    if (const Frontend& frontend = features_.frontend();
        frontend.max_samples() < std::numeric_limits<std::int64_t>::max()) {
      const std::vector<double>& speeds = options_.data.speed_perturb;
      const double most = static_cast<double>(frontend.max_samples()) * (speeds.empty() ? 1 : std::ranges::min(speeds));
      manifest.reject_if("longer than the model takes", [&](const Utterance& utterance) {
        return !options_.count_frontend_frames &&
               static_cast<double>(utterance.source_len * frontend.sample_rate()) / 100 > most;
      });
    }
    manifest.reject_if("too short for its transcript", [&](const Utterance& utterance) {
      return pipeline.min_frames && frames_for(utterance.source_len) < pipeline.min_frames(pipeline.encode(utterance));
    });
    return loader(std::move(manifest), pipeline, options_.data.sampler, options_.data.speed_perturb);
  };
  return {options_.data.data_split_num, open};
}

inline Loader<SpeechBatch> SpeechDataset::for_validation(SpeechPipeline pipeline) const {
  detail::check(pipeline);
  pipeline.augment = {};
  pipeline.spec_augment.reset();
  return loader(read_measured(0, 1), pipeline, options_.data.validation_sampler(), {});
}

inline Loader<SpeechBatch> SpeechDataset::loader(Manifest given, const SpeechPipeline& pipeline,
                                                 const SamplerOptions& sampling,
                                                 const std::vector<double>& speeds) const {
  const auto manifest = std::make_shared<const Manifest>(std::move(given));
  const auto sampler = std::make_shared<const BatchSampler>(*manifest, sampling);
  const double longest_stretch = (1 + pipeline.augment.time_stretch) / (speeds.empty() ? 1 : std::ranges::min(speeds));
  const auto make = [=, this](const Indices& indices, Rng& rng) {
    std::vector<std::string> keys;
    std::vector<at::Tensor> speech;
    std::vector<at::Tensor> text;
    const double stretch = draw_stretch(pipeline.augment, rng);
    for (const std::size_t index : indices) {
      const TokenIds ids = detail::targets_of(pipeline, (*manifest)[index]);
      const double speed = draw_speed(speeds, rng);
      const at::Tensor features = features_.get(*manifest, index, speed, rng);
      keys.push_back((*manifest)[index].key);
      speech.push_back(augment(pipeline.normalize ? pipeline.normalize(features) : features, stretch,
                               pipeline.min_frames ? pipeline.min_frames(ids) : 1, pipeline.augment, rng,
                               /*may_lengthen=*/speed > 1));
      text.push_back(torch::tensor(ids, at::kLong));
    }
    std::int64_t multiple = pipeline.pad_multiple;
    if (sampling.num_shapes > 0) {  // with room for the longest stretch, so that stretching adds no shapes
      const double longest = static_cast<double>(frames_for(sampler->padded_length(indices))) * longest_stretch;
      multiple *= std::llround(std::ceil(longest / static_cast<double>(multiple)));
    }
    SpeechBatch batch{keys, pad(speech, options_.data.float_pad_value, multiple),
                      detail::pad_targets(text, pipeline.pad_id)};
    if (pipeline.spec_augment) {
      pipeline.spec_augment->apply(batch.speech, rng.generator());
    }
    return batch;
  };
  return {*sampler, make, options_.data.loader};
}

}  // namespace etude
