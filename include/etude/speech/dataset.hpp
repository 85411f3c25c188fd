// Manifests, shards or stored features as a loader of SpeechBatch. It needs libsndfile.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <limits>
#include <memory>
#include <vector>

#include "etude/data/sliced_loader.hpp"
#include "etude/data/speech_batch.hpp"
#include "etude/speech/audio.hpp"
#include "etude/speech/cmvn.hpp"
#include "etude/speech/dataset_options.hpp"
#include "etude/speech/frontend.hpp"

namespace etude {

namespace detail {
class Recordings;
}

/// One utterance's features, from its audio or from those that are stored. Throws an InputError that names the
/// manifest's line if they cannot be read.
inline at::Tensor compute_features(const Utterance& utterance, const Frontend& frontend, Rng& rng);

/// The utterances of a corpus or a mixture, with their front end. It must outlive its loaders. Each rank makes its own.
///
/// One plain manifest that is no larger than `index_above_mb` is held in memory, and all its recordings are read now,
/// so that a bad one is found before training and the lengths are the audio's own. Anything else is opened as a Corpus.
class SpeechDataset {
 public:
  /// `path` is anything that Corpus opens. Throws InputError as that does, and for more than `max_unreadable` bad
  /// recordings of a manifest that is held in memory.
  SpeechDataset(const std::filesystem::path& path, std::shared_ptr<const Frontend> frontend,
                SpeechDatasetOptions options = {});
  /// The same for a mixture.
  SpeechDataset(const std::vector<CorpusSpec>& corpora, std::shared_ptr<const Frontend> frontend,
                SpeechDatasetOptions options = {});

  /// The indexed corpora, without filters; none for a manifest that is held in memory.
  const std::vector<WeightedCorpus>& corpora() const;

  /// Calls `visit` with each utterance; of an indexed corpus, with `at_most` that are evenly spaced.
  void for_each(const std::function<void(const Utterance&)>& visit,
                std::size_t at_most = std::numeric_limits<std::size_t>::max()) const;

  /// The mean and the standard deviation of the features. For indexed corpora, each call reads a sample of 2,000
  /// utterances. Throws InputError if none can be read.
  Cmvn cmvn() const;

  /// What is doubtful about the recordings, and each corpus's share of a mixture.
  std::vector<Notice> notices() const;

  /// Filtered, shuffled and augmented. Throws InputError for a transcript that the pipeline refuses.
  SlicedLoader<SpeechBatch> for_training(const SpeechPipeline& pipeline) const;

  /// Every utterance once, as it is.
  Loader<SpeechBatch> for_validation(SpeechPipeline pipeline) const;

 private:
  std::shared_ptr<const detail::Recordings> recordings_;
};

}  // namespace etude

#include "etude/speech/detail/dataset_impl.hpp"
