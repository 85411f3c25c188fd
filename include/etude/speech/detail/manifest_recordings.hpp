// A plain manifest that is held in memory, whose recordings are all read before training.
#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "etude/data/read_manifest.hpp"
#include "etude/speech/detail/feature_cache.hpp"

namespace etude::detail {

class ManifestRecordings final : public Recordings {
 public:
  ManifestRecordings(std::filesystem::path path, std::shared_ptr<const Frontend> frontend, SpeechDatasetOptions options)
      : path_(std::move(path)),
        options_(std::move(options)),
        features_(std::move(frontend), options_.feature_cache_gb * 0x1p30) {
    const std::int64_t slices = options_.data.data_split_num;
    std::int64_t allowed = options_.max_unreadable;
    for (std::int64_t slice = 0; slice < slices; ++slice) {
      Manifest part = read(slice, slices);
      measure(part, doubts_);
      ProgressTask task(options_.data.corpus.on_progress, "computing the features of " + path_.filename().string());
      features_.fill(part, options_.data.loader.num_workers, allowed, task);
    }
  }

  const std::vector<WeightedCorpus>& corpora() const override { return no_corpora_; }
  Cmvn cmvn() const override { return features_.cmvn(); }

  void for_each(const std::function<void(const Utterance&)>& visit, std::size_t /*at_most*/) const override {
    for (std::int64_t slice = 0; slice < options_.data.data_split_num; ++slice) {
      std::ranges::for_each(read(slice, options_.data.data_split_num).utterances, std::cref(visit));
    }
  }

  std::vector<Notice> notices() const override {
    std::vector<Notice> all;
    const auto warn = [&](const std::vector<std::string>& cases, const char* problem, const char* fix) {
      if (!cases.empty()) {
        all.push_back({.kind = NoticeKind::warning,
                       .message = concat(path_.string(), ": ", cases.size(), " of the recordings are ", problem, ": ",
                                         list_of(cases, 5), ". ", fix)});
      }
    };
    warn(doubts_.short_ones, "shorter than the manifest says, so they may lack a part of what their transcripts have",
         "Copy them again, or correct the manifest's lengths");
    warn(doubts_.long_ones, "longer than the model takes, so training leaves them out and validation cuts them",
         "Split them into shorter utterances");
    return all;
  }

  SlicedLoader<SpeechBatch> for_training(const SpeechPipeline& pipeline) const override {
    const auto open = [this, pipeline](std::int64_t slice) {
      Manifest manifest = read_measured(slice, options_.data.data_split_num);
      for (Utterance& utterance : manifest.utterances) {
        utterance.target_len = std::ssize(targets_of(pipeline, utterance));
      }
      manifest.limit_lengths(options_.data.limits);
      manifest.reject_if("longer than the model takes", [&](const Utterance& utterance) {
        return !options_.count_frontend_frames &&
               is_too_long(utterance.source_len, features_.frontend(), options_.data.speed_perturb);
      });
      manifest.reject_if("too short for its transcript", [&](const Utterance& utterance) {
        return pipeline.min_frames &&
               frames_for(utterance.source_len) < pipeline.min_frames(pipeline.encode(utterance));
      });
      return loader(std::move(manifest), pipeline, options_.data.sampler, options_.data.speed_perturb);
    };
    return {options_.data.data_split_num, open};
  }

  Loader<SpeechBatch> for_validation(const SpeechPipeline& pipeline) const override {
    return loader(read_measured(0, 1), pipeline, options_.data.validation_sampler(), {});
  }

 private:
  /// Recordings that are well short of the manifest's length, and those that the front end cuts.
  struct Doubts {
    std::vector<std::string> short_ones{};
    std::vector<std::string> long_ones{};
  };

  Manifest read(std::int64_t slice, std::int64_t slices) const {
    return read_manifest(
        path_,
        {.seconds_of = nullptr, .slice = slice, .num_slices = slices, .on_progress = options_.data.corpus.on_progress});
  }

  Manifest read_measured(std::int64_t slice, std::int64_t slices) const {
    Manifest manifest = read(slice, slices);
    Doubts known;
    measure(manifest, known);
    return manifest;
  }

  /// Sets each `source_len` to the true length, where the recording's header can be read.
  void measure(Manifest& manifest, Doubts& doubts) const {
    const Frontend& frontend = features_.frontend();
    ProgressTask task(options_.data.corpus.on_progress, "measuring the recordings of " + path_.filename().string());
    for (Utterance& utterance : manifest.utterances) {
      task.advance(1, std::ssize(manifest.utterances));
      try {
        const std::int64_t samples = count_samples(utterance, frontend.sample_rate());
        const std::int64_t length = samples * 100 / frontend.sample_rate();
        if (utterance.source_len > length + std::max<std::int64_t>(length / 50, utterance.rounded_duration ? 50 : 10)) {
          doubts.short_ones.push_back(concat(utterance.source, " (", length * 10, " ms of ", utterance.source_len * 10,
                                             ", at ", utterance.where(), ")"));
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
  std::int64_t frames_for(std::int64_t source_len) const {
    const Frontend& frontend = features_.frontend();
    return options_.count_frontend_frames ? source_len
                                          : frontend.num_frames((source_len + 1) * frontend.sample_rate() / 100);
  }

  Loader<SpeechBatch> loader(Manifest given, const SpeechPipeline& pipeline, const SamplerOptions& sampling,
                             const std::vector<double>& speeds) const {
    const auto manifest = std::make_shared<const Manifest>(std::move(given));
    const auto sampler = std::make_shared<const BatchSampler>(*manifest, sampling);
    SpeechBatchMaker make{.pipeline = pipeline,
                          .speeds = speeds,
                          .pad_value = options_.data.float_pad_value,
                          .lengths_are_stated = false,
                          .utterance_at = [manifest](std::size_t index) { return (*manifest)[index]; },
                          .features_of = std::bind_front(&FeatureCache::get, &features_)};
    if (sampling.num_shapes > 0) {
      make.shape_frames = [this, sampler](const Indices& batch) { return frames_for(sampler->padded_length(batch)); };
    }
    return {*sampler, make, options_.data.loader};
  }

  std::filesystem::path path_;
  SpeechDatasetOptions options_;
  FeatureCache features_;
  Doubts doubts_;
  std::vector<WeightedCorpus> no_corpora_;
};

}  // namespace etude::detail
