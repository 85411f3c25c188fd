// A manifest as a loader of SpeechBatch. It needs libsndfile.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "etude/config/dataset.hpp"
#include "etude/data/sliced_loader.hpp"
#include "etude/data/speech_batch.hpp"
#include "etude/detail/speech/feature_cache.hpp"
#include "etude/speech/augment.hpp"
#include "etude/speech/spec_augment.hpp"
#include "etude/speech/tokenizer.hpp"

namespace etude {

/// One utterance's features. A recording that cannot be read is an InputError that names the manifest's line.
inline at::Tensor compute_features(const Utterance& utterance, const Frontend& frontend, Rng& rng);

/// The options of SpeechDataset.
struct SpeechDatasetOptions {
  /// The filters, the sampler, the workers, the slices and the speed perturbation.
  DataOptions data{};
  /// So much of the features is kept in memory; the rest are computed again each epoch.
  double feature_cache_gb = 4;
  /// How many recordings may be unreadable. Give the trainer the same number.
  std::int64_t max_unreadable = 0;
  /// Whether filters and batch sizes count the front end's frames. By default they count 10 ms, as manifests do.
  bool count_frontend_frames = false;
};

/// How utterances become a batch. Only `encode` is needed. Workers call the functions from several threads at once.
struct SpeechPipeline {
  /// An utterance's targets.
  std::function<TokenIds(const Utterance&)> encode{};
  /// What they are padded with.
  std::int64_t pad_id = -1;
  /// Applied to each utterance's features, before any augmentation.
  std::function<at::Tensor(const at::Tensor&)> normalize{};
  /// The fewest frames in which the model can give these targets. Training rejects an utterance that has fewer.
  std::function<std::int64_t(const TokenIds&)> min_frames{};
  /// For training: the first changes each utterance, and the second the padded batch.
  AugmentOptions augment{};
  std::optional<SpecAugment> spec_augment{};
  /// Frames are padded to a multiple of this.
  std::int64_t pad_multiple = 1;
};

/// The recordings of a manifest of any form, with lengths that are taken from the audio. It must outlive its loaders.
class SpeechDataset {
 public:
  /// Reads every recording, so that a bad one is found before training.
  SpeechDataset(std::filesystem::path manifest, std::shared_ptr<const Frontend> frontend,
                SpeechDatasetOptions options = {});

  /// Calls `visit` with each row of the manifest.
  void for_each(const std::function<void(const Utterance&)>& visit) const;

  /// The mean and the standard deviation of the features.
  Cmvn cmvn() const { return features_.cmvn(); }

  /// What is doubtful about the recordings.
  std::vector<Notice> notices() const;

  /// Filtered, shuffled and augmented.
  SlicedLoader<SpeechBatch> for_training(const SpeechPipeline& pipeline) const;

  /// Every utterance, as it is.
  Loader<SpeechBatch> for_validation(SpeechPipeline pipeline) const;

 private:
  /// Recordings that are well short of the manifest's length, and those that the front end cuts.
  struct Doubts {
    std::vector<std::string> short_ones{};
    std::vector<std::string> long_ones{};
  };

  Manifest read(std::int64_t slice, std::int64_t slices) const;
  Manifest read_measured(std::int64_t slice, std::int64_t slices) const;
  void measure(Manifest& manifest, Doubts& doubts) const;
  std::int64_t frames_for(std::int64_t source_len) const;
  Loader<SpeechBatch> loader(Manifest given, const SpeechPipeline& pipeline, const SamplerOptions& sampling,
                             const std::vector<double>& speeds) const;

  std::filesystem::path path_;
  SpeechDatasetOptions options_;
  detail::FeatureCache features_;
  Doubts doubts_;
};

}  // namespace etude

#include "etude/detail/speech/dataset_impl.hpp"
