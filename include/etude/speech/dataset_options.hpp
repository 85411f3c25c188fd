// How a SpeechDataset reads its recordings, and makes batches of them.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "etude/config/dataset.hpp"
#include "etude/data/speech_batch.hpp"
#include "etude/speech/augment.hpp"
#include "etude/speech/spec_augment.hpp"
#include "etude/speech/tokenizer.hpp"

namespace etude {

/// The entry of a SpeechDataset's fingerprint that says whether the data is audio or stored features.
inline constexpr const char* kInputFact = "input";

/// The entry that the fingerprint of the training data has with `SpeechPipeline::round_frames`.
inline constexpr const char* kRoundFramesFact = "round_frames";

/// Whether a stored run's fingerprint of its data is from commit 544e3c4 or before. Such a run goes on with that
/// commit's filters, and with `reader_version` 1.
inline bool has_earlier_rules(const Facts& stored_run) {
  return !stored_run.empty() && !stored_run.contains(kInputFact);
}

/// The options of SpeechDataset.
struct SpeechDatasetOptions {
  /// The filters, the sampler, the workers, the slices, the changes of speed and of the waveform, and the index and
  /// epochs of corpora.
  DataOptions data{};
  /// So much of the features is kept in memory; the other features are computed again each epoch.
  double feature_cache_gb = 4;
  /// How many recordings may be unreadable. Give the trainer the same number.
  std::int64_t max_unreadable = 0;
  /// Whether filters and batch sizes count the front end's frames. By default they count 10 ms, as manifests do.
  bool count_frontend_frames = false;
  /// For a run that resumes: this data's fingerprint in the CheckpointState. The data set then opens in that run's
  /// order at once. Otherwise it is opened, checked and filtered as for a new run first, and takes that order up in
  /// `fit`.
  Facts stored_run{};
};

/// Makes a model's further inputs from a finished batch and its utterances. It may draw from the batch's generator.
using ExtraInputs = std::function<std::vector<at::Tensor>(const SpeechBatch&, const std::vector<Utterance>&, Rng&)>;

/// How utterances become a batch. Only `encode` is needed. Workers call the functions from several threads at once.
struct SpeechPipeline {
  /// An utterance's targets. An utterance for which it throws InputError is left out, with that error as the reason.
  std::function<TokenIds(const Utterance&)> encode{};
  /// The id that pads the targets.
  std::int64_t pad_id = -1;
  /// Applied to each utterance's features, before any augmentation.
  std::function<at::Tensor(const at::Tensor&)> normalize{};
  /// The fewest frames in which the model can give these targets. An utterance that has fewer is left out.
  std::function<std::int64_t(const TokenIds&)> min_frames{};
  /// For training: changes each utterance.
  AugmentOptions augment{};
  /// For training: masks and warps the padded batch.
  std::optional<SpecAugment> spec_augment{};
  /// Frames are padded to a multiple of this.
  std::int64_t pad_multiple = 1;
  /// With a name, which must change whenever `encode` or `min_frames` does, the counts of tokens and frames are kept
  /// beside an index file. Without a name, each start encodes all transcripts.
  std::string name{};
  /// The most frames that the model takes. An utterance that has more is left out, and no padding goes beyond them.
  std::int64_t max_frames = std::numeric_limits<std::int64_t>::max();
  /// The most targets that the model takes. An utterance that has more is left out.
  std::int64_t max_tokens = std::numeric_limits<std::int64_t>::max();
  /// For training: pads a batch's frames to one of few lengths, at most an eighth beyond its longest utterance. With
  /// `num_shapes`, those lengths are the batch's shape's and steps from it, in place of room for the longest stretch.
  bool round_frames = false;
  /// For training: pads the targets to 8, 12, 16, 24, 32, 48 and so on, as far as `max_tokens` allows.
  bool round_targets = false;
  /// Fills `SpeechBatch::inputs`, in training and in validation.
  ExtraInputs inputs{};
};

}  // namespace etude
