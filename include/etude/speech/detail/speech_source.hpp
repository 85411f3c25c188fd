// The corpora behind a SpeechDataset: opens and checks them, filters them, and makes their loaders.
#pragma once

#include <cmath>
#include <iomanip>
#include <memory>
#include <vector>

#include "etude/data/read_manifest.hpp"
#include "etude/data/sliced_loader.hpp"
#include "etude/speech/detail/batch_maker.hpp"
#include "etude/speech/detail/feature_statistics.hpp"
#include "etude/speech/detail/recording_checker.hpp"

namespace etude::detail {

/// Loaders share the source that they were made from.
class SpeechSource : public std::enable_shared_from_this<SpeechSource> {
 public:
  /// A run keeps the order that it began with.
  enum class Order : std::uint8_t {
    whole,           ///< one manifest or its slices, with the index in memory: each epoch is batched whole
    windows,         ///< index files: each epoch is batched in windows
    stated_windows,  ///< windows by the lengths that the manifests state, which only stored runs have
  };

  /// The order of the stored run that had this fingerprint, if the data can have that order; or else the default.
  static Order order_of(const std::vector<CorpusSpec>& specs, const DataOptions& data, const Facts& saved) {
    if (saved.contains("corpus 1")) {
      return saved.contains(kMeasuredLengths) ? Order::windows : Order::stated_windows;
    }
    // Slices are the other way to hold a large manifest.
    const bool any_size = saved.contains("utterances") || (data.data_split_num > 1 && data.index_above_mb > 0);
    const bool whole =
        specs.size() == 1 && !data.corpus.use_features && data.epochs.epoch_hours == 0 &&
        data.epochs.epoch_updates == 0 &&
        !needs_index(specs[0].path, any_size ? std::numeric_limits<double>::infinity() : data.index_above_mb);
    return whole ? Order::whole : Order::windows;
  }

  SpeechSource(std::vector<CorpusSpec> specs, std::shared_ptr<const Frontend> frontend, SpeechDatasetOptions options,
               Order order)
      : specs_(std::move(specs)), frontend_(std::move(frontend)), options_(std::move(options)), order_(order) {
    options_.count_frontend_frames = options_.count_frontend_frames && order != Order::stated_windows;
    RecordingChecker checker(*frontend_, options_);
    double hours = 0;
    for (std::size_t i = 0; i < specs_.size() * slices(); ++i) {
      first_slots_.push_back(i == 0 ? 0 : first_slots_.back() + corpora_.back().corpus.size());
      Corpus& corpus = corpora_.emplace_back(open(i)).corpus;
      if (order != Order::stated_windows) {
        checker.check(corpus);
      }
      hours += corpus.hours();
      if (slices() > 1) {
        corpus.index_.reset();  // only one slice's records are in memory at a time
      }
    }
    warnings_ = checker.warnings(specs_.size() == 1 ? specs_[0].path.string() : "the mixture");
    cache_.emplace(frontend_, options_.feature_cache_gb * 0x1p30, hours);
  }

  void for_each_corpus(const std::function<void(const Corpus&)>& visit) const {
    for (std::size_t i = 0; i < corpora_.size(); ++i) {
      visit(with_stated_lengths(member(i)).corpus);
    }
  }

  Cmvn cmvn() const {
    constexpr double sample_size = 2000;
    std::vector<WeightedCorpus> stated;
    std::ranges::transform(corpora_, std::back_inserter(stated), with_stated_lengths);
    const std::vector<double> shares = is_whole() ? std::vector<double>{} : unfiltered(stated).shares();
    FeatureStatistics statistics(options_.data.loader.num_workers, options_.data.corpus.on_progress);
    std::int64_t draws = 0;
    for (std::size_t i = 0; i < corpora_.size(); ++i) {
      const auto corpus = std::make_shared<const Corpus>(member(i).corpus);
      const std::size_t size = corpus->size();
      const std::size_t count =
          is_whole() ? size : std::min<std::size_t>(size, std::llround(std::ceil(sample_size * shares[i])));
      draws = is_whole() ? 0 : draws;
      for (std::size_t taken = 0; taken < count; ++taken) {
        statistics.add([this, corpus, i, place = taken * size / count, draw = draws++] {
          Rng rng(derive_seed(0, Draw::augmentation, 0, draw));
          return cache_->get(first_slots_[i] + place, place, (*corpus)[place], 1, rng);
        });
      }
    }
    return statistics.finish();
  }

  std::vector<Notice> notices() const {
    std::vector<Notice> all = warnings_;
    if (!is_whole() && options_.data.data_split_num > 1) {
      all.push_back({.message = "data_split_num has no effect, since the corpus is read through an index"});
    }
    if (specs_.size() > 1) {
      const CorpusSampler sampler = unfiltered(corpora_);
      for (std::size_t i = 0; i < corpora_.size(); ++i) {
        all.push_back({.message = concat("the corpus '", sampler.names()[i], "' has ", std::setprecision(6),
                                         corpora_[i].corpus.hours(), " hours, and makes about ", std::setprecision(3),
                                         100 * sampler.shares()[i], "% of the mixture")});
      }
    }
    return all;
  }

  SlicedLoader<SpeechBatch> for_training(const SpeechPipeline& pipeline) const {
    if (slices() == 1) {
      return {1, [loader = resumable(pipeline, /*training=*/true)](std::int64_t) { return loader; }};
    }
    return {slices(), [self = shared_from_this(), pipeline](std::int64_t slice) {
              return self->loader({self->member(slice)}, self->first_slots_[slice], pipeline, /*training=*/true);
            }};
  }

  Loader<SpeechBatch> for_validation(const SpeechPipeline& pipeline) const {
    return slices() == 1 ? resumable(pipeline, /*training=*/false) : reopened(order_)->for_validation(pipeline);
  }

 private:
  bool is_whole() const { return order_ == Order::whole; }
  std::int64_t slices() const { return is_whole() ? options_.data.data_split_num : 1; }
  CorpusSampler unfiltered(const std::vector<WeightedCorpus>& corpora) const {
    return {corpora, {}, options_.data.epochs};
  }

  /// Opens a corpus of the mixture, or a slice of the manifest.
  WeightedCorpus open(std::size_t i) const {
    CorpusOptions indexing = options_.data.corpus;
    indexing.seconds_of = indexing.seconds_of ? indexing.seconds_of : etude::seconds_of;
    const CorpusSpec& spec = specs_[is_whole() ? 0 : i];
    const ManifestOptions reading{.seconds_of = nullptr,
                                  .slice = static_cast<std::int64_t>(i),
                                  .num_slices = slices(),
                                  .on_progress = indexing.on_progress};
    Corpus corpus = is_whole() ? Corpus(read_manifest(spec.path, reading), spec.path) : Corpus(spec.path, indexing);
    corpus.options_ = indexing;
    corpus.options_.num_workers = options_.data.loader.num_workers;
    return {std::move(corpus), spec.name, spec.weight};
  }

  /// A corpus with its measured lengths. A slice's records are read again.
  WeightedCorpus member(std::size_t i) const {
    WeightedCorpus one = corpora_[i];
    if (!one.corpus.index_) {
      const Corpus again = open(i).corpus;
      if (again.size() != one.corpus.size()) {
        throw InputError("a manifest in " + again.path().string() + " has changed during the run: start the run again");
      }
      one.corpus.index_ = again.index_;
    }
    return one;
  }

  static WeightedCorpus with_stated_lengths(WeightedCorpus one) {
    one.corpus.source_lens_.reset();
    one.corpus.frames_per_hour_ = Corpus::kFramesPerHour;
    return one;
  }

  /// The same data in one slice, and in another order.
  std::shared_ptr<const SpeechSource> reopened(Order order) const {
    SpeechDatasetOptions options = options_;
    options.data.data_split_num = 1;
    return std::make_shared<const SpeechSource>(specs_, frontend_, options, order);
  }

  /// A loader that takes up a stored run's order when the trainer resumes that run.
  Loader<SpeechBatch> resumable(const SpeechPipeline& pipeline, bool training) const {
    const auto reopen = [self = shared_from_this(), pipeline, training](const Facts& saved) {
      const Order order = order_of(self->specs_, self->options_.data, saved);
      return order == self->order_ ? std::nullopt : std::optional(self->reopened(order)->resumable(pipeline, training));
    };
    return {Internal{}, loader(corpora_, 0, pipeline, training), reopen};
  }

  /// The frames that the front end makes of a `source_len`, with so many times 10 ms more.
  std::int64_t frames_for(std::int64_t source_len, std::int64_t margin) const {
    return options_.count_frontend_frames
               ? source_len
               : frontend_->num_frames((source_len + margin) * frontend_->sample_rate() / 100);
  }

  /// The one filter. It decides on an utterance by that utterance alone.
  void filter(Corpus& corpus, const SpeechPipeline& pipeline) const {
    const bool measured = order_ != Order::stated_windows;
    const auto cache_name = [&](const char* what) { return pipeline.name.empty() ? "" : concat(what, pipeline.name); };
    const auto tokens = [&](const Utterance& utterance) { return targets_of(pipeline, utterance).size(); };
    const auto min_frames = [&](const Utterance& utterance) {
      return pipeline.min_frames(targets_of(pipeline, utterance));
    };
    if (measured) {
      corpus.target_lens_ = corpus.column("counting the tokens", tokens, cache_name("tokens of "));
    }
    corpus.limit_lengths(options_.data.limits);
    if (!options_.count_frontend_frames && frontend_->max_samples() < std::numeric_limits<std::int64_t>::max()) {
      corpus.reject_by_length("longer than the model takes", [&](std::int64_t source_len, std::int64_t) {
        return is_too_long(source_len, *frontend_, options_.data.speed_perturb);
      });
    }
    if (pipeline.min_frames) {
      const Corpus::Column fewest =
          corpus.column("filtering the transcripts", min_frames, cache_name("min_frames of "));
      corpus.leave_out("too short for its transcript", [&](std::size_t place) {
        return frames_for(corpus.source_len(place), measured ? 1 : 0) < fewest.get()[place];
      });
    }
  }

  /// `first_slot` is the cache's number for the first utterance of these corpora.
  Loader<SpeechBatch> loader(std::vector<WeightedCorpus> corpora, std::size_t first_slot,
                             const SpeechPipeline& pipeline, bool training) const {
    const DataOptions& data = options_.data;
    const SamplerOptions batching = training ? data.sampler : data.validation_sampler();
    for (WeightedCorpus& one : corpora) {
      if (training) {
        filter(one.corpus, pipeline);
      } else {
        one.weight.reset();
      }
    }
    const CorpusSampler sampler = is_whole()
                                      ? CorpusSampler::whole(corpora[0].corpus, batching)
                                      : CorpusSampler(corpora, batching, training ? data.epochs : EpochOptions{});
    const auto self = shared_from_this();
    SpeechBatchMaker make{
        .pipeline = pipeline,
        .speeds = training ? data.speed_perturb : std::vector<double>{},
        .pad_value = data.float_pad_value,
        .may_fall_short = training && !is_whole(),
        .sampler = sampler,
        .features_of = [self, first_slot](std::size_t index, const Utterance& utterance, double speed, Rng& rng) {
          return self->cache_->get(first_slot + index, index, utterance, speed, rng);
        }};
    if (batching.num_shapes > 0) {
      // An index file may have stored features, with a frame for each 10 ms up to the very end.
      make.frames_for = [self](std::int64_t length) { return self->frames_for(length, self->is_whole() ? 1 : 3); };
    }
    return {sampler, make, data.loader};
  }

  std::vector<CorpusSpec> specs_;
  std::shared_ptr<const Frontend> frontend_;
  SpeechDatasetOptions options_;
  Order order_;
  /// The corpora of a mixture, or the slices of a manifest, with their measured lengths.
  std::vector<WeightedCorpus> corpora_;
  std::vector<std::size_t> first_slots_;
  std::vector<Notice> warnings_;
  std::optional<FeatureCache> cache_;
};

}  // namespace etude::detail
