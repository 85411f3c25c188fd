// Makes the loaders of a SpeechDataset, with the filters of a new run or of a stored run.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "etude/data/sliced_loader.hpp"
#include "etude/speech/detail/checked_corpora.hpp"
#include "etude/speech/detail/released_filter.hpp"
#include "etude/speech/detail/utterance_filter.hpp"

namespace etude::detail {

/// Loaders share the source that they were made from.
class SpeechSource : public std::enable_shared_from_this<SpeechSource> {
 public:
  /// Opens the data for the run in `options.stored_run`, or for a new run.
  SpeechSource(std::vector<CorpusSpec> specs, std::shared_ptr<const Frontend> frontend, SpeechDatasetOptions options,
               BatchOrder order)
      : data_(std::move(specs), std::move(frontend), std::move(options), order) {}

  const CheckedCorpora& data() const { return data_; }

  std::vector<Notice> notices() const {
    std::vector<Notice> all = data_.notices();
    for (const std::scoped_lock lock(mutex_); const auto& [training, own] : loader_notices_) {
      std::ranges::copy(own, std::back_inserter(all));
    }
    return all;
  }

  SlicedLoader<SpeechBatch> for_training(const SpeechPipeline& pipeline) const {
    data_.require_audio_for_speeds();
    const Use use = noted(use_of(pipeline, /*training=*/true, open_wave_augment()));
    return {data_.slices(),
            [self = shared_from_this(), use](std::int64_t slice) { return self->resumable(use, slice); }};
  }

  Loader<SpeechBatch> for_validation(const SpeechPipeline& pipeline) const {
    const auto source =
        data_.slices() == 1 ? shared_from_this() : reopened(data_.order(), data_.options().stored_run, /*slices=*/1);
    return source->resumable(noted(source->use_of(pipeline, /*training=*/false)), 0);
  }

 private:
  /// What a loader is for.
  struct Use {
    SpeechPipeline pipeline;
    bool training;
    /// Null for validation.
    std::shared_ptr<const WaveAugment> wave_augment{};
    /// Null for a run that release 544e3c4 has stored.
    std::shared_ptr<const UtteranceFilter> filter{};
    /// The data as a stored run had it, once a resume has asked for that. All slices share it.
    std::shared_ptr<std::shared_ptr<const SpeechSource>> stored =
        std::make_shared<std::shared_ptr<const SpeechSource>>();
  };

  /// The same data in another order, for another run, or in fewer slices.
  std::shared_ptr<const SpeechSource> reopened(BatchOrder order, const Facts& stored_run, std::int64_t slices) const {
    SpeechDatasetOptions options = data_.options();
    options.stored_run = stored_run;
    options.data.data_split_num = slices;
    return std::make_shared<const SpeechSource>(data_.specs(), data_.frontend(), options, order);
  }

  std::shared_ptr<const WaveAugment> open_wave_augment() const {
    const DataOptions& data = data_.options().data;
    const WaveAugmentOptions& options = data.wave_augment;
    if (data_.has_features() && (options.has_rir() || options.has_noise() || options.has_gain())) {
      throw InputError(
          "the training data has stored features, and rir_list, noise_list and gain need the audio: "
          "remove those options, or train on the audio");
    }
    return std::make_shared<const WaveAugment>(options, data_.frontend()->sample_rate(), data.corpus.on_progress);
  }

  Use use_of(const SpeechPipeline& pipeline, bool training,
             const std::shared_ptr<const WaveAugment>& wave_augment = {}) const {
    if (has_earlier_rules(data_.options().stored_run)) {
      return {pipeline, training, wave_augment};
    }
    const auto filter =
        std::make_shared<UtteranceFilter>(LengthTests{data_.frontend(), data_.options().data, pipeline}, training);
    for (std::size_t i = 0; i < data_.corpora().size(); ++i) {
      filter->add(data_.member(i).corpus);
    }
    filter->decide([this](std::size_t i, std::size_t place) { return data_.member(i).corpus[place].key; });
    return {pipeline, training, wave_augment, filter};
  }

  /// Keeps the filter's and the augmentation's notices for `notices`.
  Use noted(Use use) const {
    const std::scoped_lock lock(mutex_);
    std::vector<Notice>& notices = loader_notices_[use.training];
    notices = use.filter ? use.filter->notices() : std::vector<Notice>{};
    if (use.wave_augment) {
      std::ranges::copy(use.wave_augment->notices(), std::back_inserter(notices));
    }
    return use;
  }

  /// A loader that takes up a stored run's order and filters when the trainer resumes that run.
  Loader<SpeechBatch> resumable(const Use& use, std::size_t slice) const {
    const auto reopen = [self = shared_from_this(), use,
                         slice](const Facts& saved) -> std::optional<Loader<SpeechBatch>> {
      const BatchOrder order = self->data_.slices() > 1
                                   ? self->data_.order()
                                   : order_of(self->data_.specs(), self->data_.options().data, saved);
      if (order == self->data_.order() && has_earlier_rules(saved) == !use.filter) {
        return std::nullopt;
      }
      std::shared_ptr<const SpeechSource>& source = *use.stored;
      if (!source || source->data_.options().stored_run != saved) {
        source = self->reopened(order, saved, self->data_.slices());
      }
      return source->resumable(source->use_of(use.pipeline, use.training, use.wave_augment), slice);
    };
    Facts facts = use.wave_augment ? use.wave_augment->fingerprint() : Facts{};
    if (use.filter) {
      facts[kInputFact] = data_.input();
      if (use.pipeline.round_frames) {
        facts[kRoundFramesFact] = "true";
      }
      return {Internal{}, loader(use, slice), facts, reopen};
    }
    return {Internal{}, released_loader(use, slice), facts, reopen};
  }

  /// The model may have learnt its `min_frames` only since the run began, so the run's fingerprint decides.
  Loader<SpeechBatch> released_loader(Use use, std::size_t slice) const {
    Loader<SpeechBatch> filtered = loader(use, slice);
    if (!use.pipeline.min_frames || has_same_utterances(data_.options().stored_run, filtered.fingerprint())) {
      return filtered;
    }
    use.pipeline.min_frames = nullptr;
    const Loader<SpeechBatch> plain = loader(use, slice);
    return has_same_utterances(data_.options().stored_run, plain.fingerprint()) ? plain : filtered;
  }

  /// The loader of one slice, or of all corpora.
  Loader<SpeechBatch> loader(const Use& use, std::size_t slice) const {
    const DataOptions& data = data_.options().data;
    const bool training = use.training;
    SamplerOptions batching = training ? data.sampler : data.validation_sampler();
    batching.keep_oversized = batching.keep_oversized || (use.filter && use.filter->keeps_oversized());
    std::vector<WeightedCorpus> corpora = data_.slices() == 1 ? data_.corpora() : std::vector{data_.member(slice)};
    for (std::size_t i = 0; i < corpora.size(); ++i) {
      if (use.filter) {
        use.filter->apply(slice + i, corpora[i].corpus);
      } else if (training) {
        ReleasedFilter{*data_.frontend(), data_.options(), data_.is_measured()}.apply(corpora[i].corpus, use.pipeline);
      }
      corpora[i].weight = training ? corpora[i].weight : std::nullopt;
    }
    const CorpusSampler sampler = data_.is_whole()
                                      ? CorpusSampler::whole(corpora[0].corpus, batching)
                                      : CorpusSampler(corpora, batching, training ? data.epochs : EpochOptions{});
    const auto self = shared_from_this();
    SpeechBatchMaker make{.pipeline = use.pipeline,
                          .speeds = training ? data.speed_perturb : std::vector<double>{},
                          .pad_value = data.float_pad_value,
                          .may_fall_short = training && !data_.is_whole(),
                          .sampler = sampler,
                          .features_of = std::bind_front(&CheckedCorpora::features_of,
                                                         std::shared_ptr<const CheckedCorpora>(self, &data_), slice)};
    make.wave_augment = use.wave_augment;
    if (batching.num_shapes > 0) {
      // An index file may have stored features, with a frame for each 10 ms up to the very end.
      make.frames_for = [self](std::int64_t length) {
        return frames_for(*self->data_.frontend(), self->data_.options(), length, self->data_.is_whole() ? 1 : 3);
      };
    }
    if (use.filter) {
      make.may_slow = [self, slice, pipeline = use.pipeline](std::size_t index, const Utterance& u, double speed) {
        return model_takes(*self->data_.frontend(), pipeline, self->data_.samples_at(slice, index, u, speed));
      };
    }
    return {sampler, make, data.loader};
  }

  CheckedCorpora data_;
  mutable std::mutex mutex_;
  /// The notices of the last loader for validation, and for training.
  mutable std::map<bool, std::vector<Notice>> loader_notices_;
};

}  // namespace etude::detail
