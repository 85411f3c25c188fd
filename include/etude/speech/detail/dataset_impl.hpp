// The definitions for etude/speech/dataset.hpp.
#pragma once

#include <limits>
#include <utility>

#include "etude/speech/dataset.hpp"
#include "etude/speech/detail/indexed_recordings.hpp"
#include "etude/speech/detail/manifest_recordings.hpp"

namespace etude {

namespace detail {

inline bool fits_in_memory(const std::vector<CorpusSpec>& corpora, const DataOptions& data) {
  if (corpora.size() != 1 || data.corpus.use_features || data.epochs.epoch_hours > 0 || data.epochs.epoch_updates > 0) {
    return false;
  }
  // Slices are the other way to hold a large manifest.
  const bool sliced = data.data_split_num > 1 && data.index_above_mb > 0;
  return !needs_index(corpora[0].path, sliced ? std::numeric_limits<double>::infinity() : data.index_above_mb);
}

}  // namespace detail

inline at::Tensor compute_features(const Utterance& utterance, const Frontend& frontend, Rng& rng) {
  return detail::naming_line(utterance, [&] {
    return utterance.kind == SourceKind::audio ? frontend.forward(read_audio(utterance, frontend.sample_rate()), rng)
                                               : frontend.from_features(read_features(utterance));
  });
}

inline SpeechDataset::SpeechDataset(const std::filesystem::path& path, std::shared_ptr<const Frontend> frontend,
                                    SpeechDatasetOptions options)
    : SpeechDataset(std::vector<CorpusSpec>{CorpusSpec{path}}, std::move(frontend), std::move(options)) {}

inline SpeechDataset::SpeechDataset(const std::vector<CorpusSpec>& corpora, std::shared_ptr<const Frontend> frontend,
                                    SpeechDatasetOptions options) {
  detail::require_option(frontend != nullptr, "the front end", "null", "a Frontend, such as an Fbank");
  detail::require_option(options.data.data_split_num >= 1, "data_split_num", options.data.data_split_num, "at least 1");
  if (detail::fits_in_memory(corpora, options.data)) {
    recordings_ =
        std::make_shared<const detail::ManifestRecordings>(corpora[0].path, std::move(frontend), std::move(options));
  } else {
    recordings_ = std::make_shared<const detail::IndexedRecordings>(corpora, std::move(frontend), std::move(options));
  }
}

inline const std::vector<WeightedCorpus>& SpeechDataset::corpora() const { return recordings_->corpora(); }

inline void SpeechDataset::for_each(const std::function<void(const Utterance&)>& visit, std::size_t at_most) const {
  recordings_->for_each(visit, at_most);
}

inline Cmvn SpeechDataset::cmvn() const { return recordings_->cmvn(); }

inline std::vector<Notice> SpeechDataset::notices() const { return recordings_->notices(); }

inline SlicedLoader<SpeechBatch> SpeechDataset::for_training(const SpeechPipeline& pipeline) const {
  detail::check(pipeline);
  return recordings_->for_training(pipeline);
}

inline Loader<SpeechBatch> SpeechDataset::for_validation(SpeechPipeline pipeline) const {
  detail::check(pipeline);
  pipeline.augment = {};
  pipeline.spec_augment.reset();
  return recordings_->for_validation(pipeline);
}

}  // namespace etude
