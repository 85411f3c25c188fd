// Corpora behind their indexes, whose recordings are read only when a batch needs them.
#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "etude/speech/detail/recordings.hpp"

namespace etude::detail {

class IndexedRecordings final : public Recordings {
 public:
  IndexedRecordings(const std::vector<CorpusSpec>& specs, std::shared_ptr<const Frontend> frontend,
                    SpeechDatasetOptions options)
      : frontend_(std::move(frontend)), options_(std::move(options)) {
    CorpusOptions indexing = options_.data.corpus;
    indexing.seconds_of = indexing.seconds_of ? indexing.seconds_of : etude::seconds_of;
    double hours = 0;
    for (const CorpusSpec& spec : specs) {
      corpora_.push_back({Corpus(spec.path, indexing), spec.name, spec.weight});
      hours += corpora_.back().corpus.hours();
    }
    // A cache of a small part of a corpus would take memory and save next to nothing.
    const auto values_per_second =
        static_cast<double>(frontend_->num_frames(frontend_->sample_rate()) * frontend_->output_size());
    caches_ = !frontend_->is_random() &&
              hours * 3600 * values_per_second * sizeof(float) <= options_.feature_cache_gb * 0x1p30;
  }

  const std::vector<WeightedCorpus>& corpora() const override { return corpora_; }

  void for_each(const std::function<void(const Utterance&)>& visit, std::size_t at_most) const override {
    for (const WeightedCorpus& one : corpora_) {
      one.corpus.for_each(visit, at_most);
    }
  }

  Cmvn cmvn() const override {
    const CorpusSampler sampler = unfiltered();
    std::vector<Utterance> sample;
    for (std::size_t i = 0; i < corpora_.size(); ++i) {
      corpora_[i].corpus.for_each([&](const Utterance& utterance) { sample.push_back(utterance); },
                                  std::llround(std::ceil(kCmvnSample * sampler.shares()[i])));
    }
    const auto compute = [&](const Indices& one, Rng& rng) { return compute_now(one[0], sample[one[0]], 1, rng); };
    const Loader loader(BatchSampler(std::vector<std::int64_t>(sample.size()), {.batch_size = 1, .shuffle = false}),
                        compute, {.num_workers = options_.data.loader.num_workers});
    FeatureStatistics statistics;
    ProgressTask task(options_.data.corpus.on_progress, "computing the features' statistics");
    for (auto stream = loader.stream(); const auto loaded = stream.next_loaded(); task.advance(1, std::ssize(sample))) {
      if (loaded->batch) {
        statistics.add(*loaded->batch);
      } else {
        statistics.note_fault(loaded->unreadable.front().reason);
      }
    }
    return statistics.cmvn();
  }

  std::vector<Notice> notices() const override {
    std::vector<Notice> all;
    if (options_.data.data_split_num > 1) {
      all.push_back({.message = "data_split_num has no effect, since the corpus is read through an index"});
    }
    if (corpora_.size() > 1) {
      const CorpusSampler sampler = unfiltered();
      for (std::size_t i = 0; i < corpora_.size(); ++i) {
        all.push_back({.message = concat("the corpus '", sampler.names()[i], "' has ", std::setprecision(6),
                                         corpora_[i].corpus.hours(), " hours, and makes about ", std::setprecision(3),
                                         100 * sampler.shares()[i], "% of the mixture")});
      }
    }
    return all;
  }

  SlicedLoader<SpeechBatch> for_training(const SpeechPipeline& pipeline) const override {
    std::vector<WeightedCorpus> corpora = corpora_;
    for (WeightedCorpus& one : corpora) {
      filter(one.corpus, pipeline);
    }
    const Loader<SpeechBatch> whole = loader(std::move(corpora), pipeline, /*training=*/true);
    return {1, [whole](std::int64_t) { return Loader<SpeechBatch>(whole); }};
  }

  Loader<SpeechBatch> for_validation(const SpeechPipeline& pipeline) const override {
    std::vector<WeightedCorpus> corpora = corpora_;
    std::ranges::for_each(corpora, [](WeightedCorpus& one) { one.weight.reset(); });
    return loader(std::move(corpora), pipeline, /*training=*/false);
  }

 private:
  static constexpr double kCmvnSample = 2000;

  CorpusSampler unfiltered() const { return {corpora_, {}, options_.data.epochs}; }

  /// The frames that the front end makes of so many frames of 10 ms.
  std::int64_t frames_for(std::int64_t source_len) const {
    return frontend_->num_frames(source_len * frontend_->sample_rate() / 100);
  }

  void filter(Corpus& corpus, const SpeechPipeline& pipeline) const {
    corpus.limit_lengths(options_.data.limits);
    if (frontend_->max_samples() < std::numeric_limits<std::int64_t>::max()) {
      corpus.reject_by_length("longer than the model takes", [&](std::int64_t source_len, std::int64_t) {
        return is_too_long(source_len, *frontend_, options_.data.speed_perturb);
      });
    }
    if (pipeline.min_frames) {
      corpus.reject_if(
          "too short for its transcript",
          [&](const Utterance& u) { return frames_for(u.source_len) < pipeline.min_frames(targets_of(pipeline, u)); },
          pipeline.name.empty() ? "" : concat(pipeline.name, " ", frames_for(100), " ", frames_for(100000)));
    }
  }

  Loader<SpeechBatch> loader(std::vector<WeightedCorpus> corpora, const SpeechPipeline& pipeline, bool training) const {
    const DataOptions& data = options_.data;
    const CorpusSampler sampler(std::move(corpora), training ? data.sampler : data.validation_sampler(),
                                training ? data.epochs : EpochOptions{});
    SpeechBatchMaker make{.pipeline = pipeline,
                          .speeds = training ? data.speed_perturb : std::vector<double>{},
                          .pad_value = data.float_pad_value,
                          .lengths_are_stated = training,
                          .utterance_at = [sampler](std::size_t index) { return sampler[index]; },
                          .features_of = std::bind_front(&IndexedRecordings::features_of, this),
                          .corpus_names = corpora_.size() > 1 ? sampler.names() : std::vector<std::string>{}};
    if (training &&
        data.sampler.num_shapes > 0) {  // stored features may have a frame for each 10 ms, up to the very end
      make.shape_frames = [this, sampler](const Indices& batch) {
        return frames_for(sampler.padded_length(batch) + 3);
      };
    }
    return {sampler, make, data.loader};
  }

  at::Tensor compute_now(std::size_t index, const Utterance& utterance, double speed, Rng& rng) const {
    if (utterance.kind == SourceKind::audio) {
      std::vector<float> samples =
          or_unreadable(index, utterance, [&] { return read_audio(utterance, frontend_->sample_rate()); });
      return frontend_->forward(speed == 1 ? std::move(samples) : change_speed(samples, speed), rng);
    }
    if (speed != 1) {
      throw InputError(utterance.where() +
                       " has stored features, whose speed cannot be changed: turn speed_perturb off");
    }
    const at::Tensor stored = or_unreadable(index, utterance, [&] { return read_features(utterance); });
    return naming_line(utterance, [&] { return frontend_->from_features(stored); });
  }

  at::Tensor features_of(std::size_t index, const Utterance& utterance, double speed, Rng& rng) const {
    if (!caches_ || speed != 1) {
      return compute_now(index, utterance, speed, rng);
    }
    if (const std::scoped_lock lock(mutex_); cache_.contains(index)) {
      return cache_.at(index);
    }
    const at::Tensor features = compute_now(index, utterance, speed, rng);
    const std::scoped_lock lock(mutex_);
    return cache_.emplace(index, features).first->second;
  }

  std::shared_ptr<const Frontend> frontend_;
  SpeechDatasetOptions options_;
  std::vector<WeightedCorpus> corpora_;
  bool caches_ = false;
  mutable std::mutex mutex_;
  mutable std::unordered_map<std::size_t, at::Tensor> cache_;
};

}  // namespace etude::detail
