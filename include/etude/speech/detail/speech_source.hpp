// The corpora behind a SpeechDataset: opens and checks them, filters them, and makes their loaders.
#pragma once

#include <cmath>
#include <iomanip>
#include <memory>
#include <vector>

#include "etude/data/read_manifest.hpp"
#include "etude/data/sliced_loader.hpp"
#include "etude/speech/cmvn.hpp"
#include "etude/speech/detail/batch_maker.hpp"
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

  static Order default_order(const std::vector<CorpusSpec>& specs, const DataOptions& data) {
    // Slices are the other way to hold a large manifest.
    const bool sliced = data.data_split_num > 1 && data.index_above_mb > 0;
    return can_be_whole(specs, data, sliced ? kAnySize : data.index_above_mb) ? Order::whole : Order::windows;
  }

  SpeechSource(std::vector<CorpusSpec> specs, std::shared_ptr<const Frontend> frontend, SpeechDatasetOptions options,
               Order order)
      : specs_(std::move(specs)), frontend_(std::move(frontend)), options_(std::move(options)), order_(order) {
    options_.count_frontend_frames = options_.count_frontend_frames && order != Order::stated_windows;
    open();
    RecordingChecker checker(*frontend_, options_);
    double hours = 0;
    for (WeightedCorpus one : corpora_) {
      one.corpus.options_.num_workers = options_.data.loader.num_workers;
      if (order != Order::stated_windows) {
        checker.check(one.corpus);
      }
      hours += one.corpus.hours();
      first_slots_.push_back(checked_.empty() ? 0 : first_slots_.back() + checked_.back().corpus.size());
      checked_.push_back(std::move(one));
    }
    warnings_ = checker.warnings(specs_.size() == 1 ? specs_[0].path.string() : "the mixture");
    cache_.emplace(frontend_, options_.feature_cache_gb * 0x1p30, hours);
  }

  const std::vector<WeightedCorpus>& corpora() const { return corpora_; }

  Cmvn cmvn() const {
    constexpr double sample_size = 2000;
    const std::vector<double> shares = is_whole() ? std::vector<double>{} : unfiltered(corpora_).shares();
    std::vector<std::pair<std::size_t, std::size_t>> sample;  // each utterance's corpus, and its place there
    for (std::size_t i = 0; i < corpora_.size(); ++i) {
      const std::size_t size = corpora_[i].corpus.size();
      const std::size_t count =
          is_whole() ? size : std::min<std::size_t>(size, std::llround(std::ceil(sample_size * shares[i])));
      for (std::size_t taken = 0; taken < count; ++taken) {
        sample.emplace_back(i, taken * size / count);
      }
    }
    const auto compute = [&](const Indices& one, Rng& rng) {
      const auto [corpus, place] = sample[one[0]];
      return cache_->get(first_slots_[corpus] + place, one[0], corpora_[corpus].corpus[place], 1, rng);
    };
    return cmvn_of(
        {BatchSampler(std::vector<std::int64_t>(sample.size()), {.batch_size = 1, .sort_size = 0, .shuffle = false}),
         compute,
         {.num_workers = options_.data.loader.num_workers}});
  }

  std::vector<Notice> notices() const {
    std::vector<Notice> all = warnings_;
    if (!is_whole() && options_.data.data_split_num > 1) {
      all.push_back({.message = "data_split_num has no effect, since the corpus is read through an index"});
    }
    if (specs_.size() > 1) {
      const CorpusSampler sampler = unfiltered(checked_);
      for (std::size_t i = 0; i < checked_.size(); ++i) {
        all.push_back({.message = concat("the corpus '", sampler.names()[i], "' has ", std::setprecision(6),
                                         checked_[i].corpus.hours(), " hours, and makes about ", std::setprecision(3),
                                         100 * sampler.shares()[i], "% of the mixture")});
      }
    }
    return all;
  }

  SlicedLoader<SpeechBatch> for_training(const SpeechPipeline& pipeline) const {
    if (slices() == 1) {
      return {1, [loader = resumable(pipeline, /*training=*/true)](std::int64_t) { return loader; }};
    }
    return {slices(), [self = shared_from_this(), pipeline, corpora = filtered(pipeline)](std::int64_t slice) {
              return self->loader({corpora[slice]}, self->first_slots_[slice], pipeline, /*training=*/true);
            }};
  }

  Loader<SpeechBatch> for_validation(const SpeechPipeline& pipeline) const {
    return slices() == 1 ? resumable(pipeline, /*training=*/false) : reopened(order_)->for_validation(pipeline);
  }

 private:
  static constexpr double kAnySize = std::numeric_limits<double>::infinity();

  static bool can_be_whole(const std::vector<CorpusSpec>& specs, const DataOptions& data, double manifest_mb) {
    return specs.size() == 1 && !data.corpus.use_features && data.epochs.epoch_hours == 0 &&
           data.epochs.epoch_updates == 0 && !needs_index(specs[0].path, manifest_mb);
  }

  bool is_whole() const { return order_ == Order::whole; }
  std::int64_t slices() const { return is_whole() ? options_.data.data_split_num : 1; }
  CorpusSampler unfiltered(const std::vector<WeightedCorpus>& corpora) const {
    return {corpora, {}, options_.data.epochs};
  }

  void open() {
    CorpusOptions indexing = options_.data.corpus;
    indexing.seconds_of = indexing.seconds_of ? indexing.seconds_of : etude::seconds_of;
    for (const CorpusSpec& spec : specs_) {
      for (std::int64_t slice = 0; slice < slices(); ++slice) {
        const ManifestOptions reading{
            .seconds_of = nullptr, .slice = slice, .num_slices = slices(), .on_progress = indexing.on_progress};
        corpora_.push_back(
            {is_whole() ? Corpus(read_manifest(spec.path, reading), spec.path) : Corpus(spec.path, indexing), spec.name,
             spec.weight});
        corpora_.back().corpus.options_ = indexing;
      }
    }
  }

  /// The same data in one slice, and in another order.
  std::shared_ptr<const SpeechSource> reopened(Order order) const {
    SpeechDatasetOptions options = options_;
    options.data.data_split_num = 1;
    return std::make_shared<const SpeechSource>(specs_, frontend_, options, order);
  }

  /// The order of the run that had this fingerprint, as far as this data can have that order.
  Order order_of(const Facts& saved) const {
    if (saved.contains("corpus 1")) {
      return saved.contains(kMeasuredLengths) ? Order::windows : Order::stated_windows;
    }
    const bool becomes_whole =
        !is_whole() && saved.contains("utterances") && can_be_whole(specs_, options_.data, kAnySize);
    return becomes_whole ? Order::whole : order_;
  }

  /// A loader that takes up a stored run's order when the trainer resumes that run.
  Loader<SpeechBatch> resumable(const SpeechPipeline& pipeline, bool training) const {
    const auto reopen = [self = shared_from_this(), pipeline, training](const Facts& saved) {
      std::optional<Loader<SpeechBatch>> stored;
      if (const Order order = self->order_of(saved); order != self->order_) {
        stored = self->reopened(order)->resumable(pipeline, training);
        // A run whose data has changed starts its epoch again, so it can do without the stated lengths.
        if (order == Order::stated_windows && stored->fingerprint().at("corpus 1") != saved.at("corpus 1")) {
          stored.reset();
        }
      }
      return stored;
    };
    return {Internal{}, loader(training ? filtered(pipeline) : checked_, 0, pipeline, training), reopen};
  }

  /// The frames that the front end makes of a `source_len`, with so many times 10 ms more.
  std::int64_t frames_for(std::int64_t source_len, std::int64_t margin) const {
    return options_.count_frontend_frames
               ? source_len
               : frontend_->num_frames((source_len + margin) * frontend_->sample_rate() / 100);
  }

  /// The one filter. It decides on an utterance by that utterance alone.
  std::vector<WeightedCorpus> filtered(const SpeechPipeline& pipeline) const {
    const bool measured = order_ != Order::stated_windows;
    const auto cache_name = [&](const char* what) { return pipeline.name.empty() ? "" : concat(what, pipeline.name); };
    const auto tokens = [&](const Utterance& utterance) { return targets_of(pipeline, utterance).size(); };
    const auto min_frames = [&](const Utterance& utterance) {
      return pipeline.min_frames(targets_of(pipeline, utterance));
    };
    std::vector<WeightedCorpus> corpora = checked_;
    for (WeightedCorpus& one : corpora) {
      Corpus& corpus = one.corpus;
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
    return corpora;
  }

  /// `first_slot` is the cache's number for the first utterance of these corpora.
  Loader<SpeechBatch> loader(std::vector<WeightedCorpus> corpora, std::size_t first_slot,
                             const SpeechPipeline& pipeline, bool training) const {
    const DataOptions& data = options_.data;
    const SamplerOptions batching = training ? data.sampler : data.validation_sampler();
    for (WeightedCorpus& one : corpora) {
      one.weight = training ? one.weight : std::nullopt;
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

  /// The statistics of the features that a loader gives, an utterance at a time.
  Cmvn cmvn_of(const Loader<at::Tensor>& loader) const {
    std::string first_fault;
    std::int64_t frames = 0;
    at::Tensor sums = torch::zeros({}, at::kDouble);  // of the values, and of their squares
    ProgressTask task(options_.data.corpus.on_progress, "computing the features' statistics");
    for (auto stream = loader.stream(); const auto loaded = stream.next_loaded(); task.advance(1, std::ssize(loader))) {
      if (loaded->batch) {
        const at::Tensor exact = loaded->batch->to(at::kDouble);
        frames += exact.size(0);
        sums = sums + torch::stack({exact.sum(0), exact.square().sum(0)});
      } else if (first_fault.empty()) {
        first_fault = loaded->unreadable.front().reason;
      }
    }
    if (frames == 0) {
      throw InputError("no training recording can be read. The first: " + first_fault);
    }
    const auto listed = [](const at::Tensor& tensor) {
      const at::Tensor values = tensor.to(at::kFloat);
      return std::vector<float>(values.data_ptr<float>(), values.data_ptr<float>() + values.numel());
    };
    const at::Tensor mean = sums[0] / frames;
    return {listed(mean), listed((sums[1] / frames - mean.square()).clamp_min(1e-4).sqrt())};
  }

  std::vector<CorpusSpec> specs_;
  std::shared_ptr<const Frontend> frontend_;
  SpeechDatasetOptions options_;
  Order order_;
  /// The corpora of a mixture, or the slices of a manifest: as they were opened, and with their measured lengths.
  std::vector<WeightedCorpus> corpora_;
  std::vector<WeightedCorpus> checked_;
  std::vector<std::size_t> first_slots_;
  std::vector<Notice> warnings_;
  std::optional<FeatureCache> cache_;
};

}  // namespace etude::detail
