// Manifests, shards, stored features or samples in memory as a loader of SpeechBatch. It needs libsndfile.
#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "etude/data/samples.hpp"
#include "etude/speech/detail/speech_source.hpp"

namespace etude {

/// One utterance's features, from its audio or from its stored features. Throws an InputError that names the manifest's
/// line if they cannot be read.
inline at::Tensor compute_features(const Utterance& utterance, const Frontend& frontend, Rng& rng) {
  return detail::naming_line(utterance, [&] {
    return utterance.kind == SourceKind::audio ? frontend.forward(read_audio(utterance, frontend.sample_rate()), rng)
                                               : frontend.from_features(read_features(utterance));
  });
}

/// The utterances of a corpus or a mixture, with their front end. Each rank makes its own data set.
///
/// Every recording is checked before training, so that a bad recording is found then and the lengths are the audio's
/// own. The result is kept beside an index file, so a later start reads only the recordings that have changed.
class SpeechDataset {
 public:
  /// `path` is anything that Corpus opens. Throws InputError as Corpus does, and for more than `max_unreadable` bad
  /// recordings.
  SpeechDataset(const std::filesystem::path& path, std::shared_ptr<const Frontend> frontend,
                SpeechDatasetOptions options = {})
      : SpeechDataset(std::vector<CorpusSpec>{CorpusSpec{path}}, std::move(frontend), std::move(options)) {}

  /// The data set of recordings in memory, which it copies. It is what the same recordings in files give, and touches
  /// no file. Throws InputError as `make_manifest` does, and for more than `max_unreadable` bad recordings.
  SpeechDataset(const std::vector<SpeechSample>& samples, std::shared_ptr<const Frontend> frontend,
                SpeechDatasetOptions options = {})
      : SpeechDataset(std::vector<CorpusSpec>{CorpusSpec{
                          .path = "the samples", .manifest = std::make_shared<const Manifest>(make_manifest(samples))}},
                      std::move(frontend), std::move(options)) {}

  /// The data set of a mixture. Throws InputError also if stored features are on another scale than the rest, or
  /// than the front end's CMVN.
  SpeechDataset(const std::vector<CorpusSpec>& corpora, std::shared_ptr<const Frontend> frontend,
                SpeechDatasetOptions options = {}) {
    detail::require_option(frontend != nullptr, "the front end", "null", "a Frontend, such as an Fbank");
    detail::require_option(options.data.data_split_num >= 1, "data_split_num", options.data.data_split_num,
                           "at least 1");
    detail::check(options.data.loader);
    const auto order = detail::order_of(corpora, options.data, options.stored_run);
    source_ = std::make_shared<const detail::SpeechSource>(corpora, std::move(frontend), std::move(options), order);
  }

  /// Calls `visit` with each corpus, or each slice of a manifest, without filters and with its stated lengths.
  void for_each_corpus(const std::function<void(const Corpus&)>& visit) const {
    source_->data().for_each_corpus(visit);
  }

  /// Calls `visit` with each utterance of those corpora.
  void for_each(const std::function<void(const Utterance&)>& visit) const {
    for_each_corpus([&](const Corpus& corpus) { corpus.for_each(visit); });
  }

  /// The mean and the standard deviation of the features: of all utterances of an index in memory, and otherwise of a
  /// sample of 2,000. Throws InputError if no utterance can be read.
  Cmvn cmvn() const { return source_->data().cmvn(); }

  /// Warnings about the recordings, what the loaders so far leave out and add, and each corpus's share of a mixture.
  std::vector<Notice> notices() const { return source_->notices(); }

  /// Throws InputError if one of the two data sets has stored features that are on another scale than the other's
  /// input. Call it on the validation set, with the training set.
  void require_same_scale(const SpeechDataset& other) const {
    source_->data().require_same_scale(other.source_->data());
  }

  /// The utterances, filtered, shuffled and augmented. Throws InputError if the default limits or the model's limits
  /// would leave out too much. It opens the lists of `DataOptions::wave_augment`, and throws as WaveAugment does, or if
  /// the data has stored features.
  SlicedLoader<SpeechBatch> for_training(const SpeechPipeline& pipeline) const {
    detail::check(pipeline);
    return source_->for_training(pipeline);
  }

  /// Once each utterance that the model takes, without augmentation. An utterance of over 120 s is left out unless
  /// `max_source_length` allows it. Throws InputError if too little is left.
  Loader<SpeechBatch> for_validation(SpeechPipeline pipeline) const {
    detail::check(pipeline);
    pipeline.augment = {};
    pipeline.spec_augment.reset();
    pipeline.round_frames = pipeline.round_targets = false;
    return source_->for_validation(pipeline);
  }

 private:
  std::shared_ptr<const detail::SpeechSource> source_;
};

}  // namespace etude
