// The corpora behind a SpeechDataset: opens and checks them, filters them, and makes their loaders.
#pragma once

#include <cmath>
#include <iomanip>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "etude/data/read_manifest.hpp"
#include "etude/data/sliced_loader.hpp"
#include "etude/speech/detail/batch_maker.hpp"
#include "etude/speech/detail/feature_statistics.hpp"
#include "etude/speech/detail/input_scale.hpp"
#include "etude/speech/detail/recording_checker.hpp"
#include "etude/speech/detail/released_filter.hpp"
#include "etude/speech/detail/utterance_filter.hpp"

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
      contents_.push_back(corpus.content());
      if (slices() > 1) {
        corpus.index_.reset();  // only one slice's records are in memory at a time
      }
    }
    warnings_ = checker.warnings(specs_.size() == 1 ? specs_[0].path.string() : "the mixture");
    cache_.emplace(frontend_, options_.feature_cache_gb * 0x1p30, hours);
    if (order != Order::stated_windows) {
      find_input();
      require_same_scale(*this);
    }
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
    for (const std::scoped_lock lock(mutex_); const auto& [training, own] : filter_notices_) {
      std::ranges::copy(own, std::back_inserter(all));
    }
    if (!is_whole() && options_.data.data_split_num > 1) {
      all.push_back({.message = "data_split_num has no effect, since the corpus is read through an index"});
    }
    if (specs_.size() > 1) {
      const CorpusSampler sampler = unfiltered(corpora_);
      for (std::size_t i = 0; i < corpora_.size(); ++i) {
        all.push_back({.message = concat("the corpus '", sampler.names()[i], "' has ",
                                         duration_in_words(corpora_[i].corpus.hours()), ", and makes about ",
                                         std::setprecision(3), 100 * sampler.shares()[i], "% of the mixture")});
      }
    }
    return all;
  }

  /// Throws InputError if stored features of one source are on another scale than the input of the other source.
  void require_same_scale(const SpeechSource& other) const {
    const bool has_choice = this != &other || corpora_.size() > 1 || (has_audio_ && has_features_);
    if ((has_features_ || other.has_features_) && has_choice && !options_.data.allow_mixed_scales &&
        !is_released(options_.stored_run) && !is_released(other.options_.stored_run)) {
      const std::vector<InputScale> own = scales();
      require_one_scale(own, this == &other ? own : other.scales());
    }
  }

  SlicedLoader<SpeechBatch> for_training(const SpeechPipeline& pipeline) const {
    const Use use = noted(use_of(pipeline, /*training=*/true));
    return {slices(), [self = shared_from_this(), use](std::int64_t slice) { return self->resumable(use, slice); }};
  }

  Loader<SpeechBatch> for_validation(const SpeechPipeline& pipeline) const {
    const auto source = slices() == 1 ? shared_from_this() : reopened(order_, options_.stored_run, /*slices=*/1);
    return source->resumable(noted(source->use_of(pipeline, /*training=*/false)), 0);
  }

 private:
  /// The entry of a fingerprint that says whether the data is audio or stored features.
  static constexpr const char* kInput = "input";

  /// What a loader is for.
  struct Use {
    SpeechPipeline pipeline;
    bool training;
    /// Null for a run that release 544e3c4 has stored.
    std::shared_ptr<const UtteranceFilter> filter{};
    /// The data as a stored run had it, once a resume has asked for that. All slices share it.
    std::shared_ptr<std::shared_ptr<const SpeechSource>> stored =
        std::make_shared<std::shared_ptr<const SpeechSource>>();
  };

  /// Release 544e3c4 did not record the input.
  static bool is_released(const Facts& stored_run) { return !stored_run.empty() && !stored_run.contains(kInput); }

  bool is_whole() const { return order_ == Order::whole; }
  std::int64_t slices() const { return is_whole() ? options_.data.data_split_num : 1; }
  CorpusSampler unfiltered(const std::vector<WeightedCorpus>& corpora) const {
    return {corpora, {}, options_.data.epochs};
  }

  /// Opens a corpus of the mixture, or a slice of the manifest.
  WeightedCorpus open(std::size_t i) const {
    CorpusOptions indexing = options_.data.corpus;
    indexing.seconds_of = indexing.seconds_of ? indexing.seconds_of : etude::seconds_of;
    indexing.reader_version = is_released(options_.stored_run) ? 1 : indexing.reader_version;
    const CorpusSpec& spec = specs_[is_whole() ? 0 : i];
    const ManifestOptions reading{.seconds_of = nullptr,
                                  .slice = static_cast<std::int64_t>(i),
                                  .num_slices = slices(),
                                  .on_progress = indexing.on_progress,
                                  .reader_version = indexing.reader_version};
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
      if (again.content() != contents_[i]) {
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

  /// The same data in another order, for another run, or in fewer slices.
  std::shared_ptr<const SpeechSource> reopened(Order order, const Facts& stored_run, std::int64_t slices) const {
    SpeechDatasetOptions options = options_;
    options.stored_run = stored_run;
    options.data.data_split_num = slices;
    return std::make_shared<const SpeechSource>(specs_, frontend_, options, order);
  }

  static bool is_stored(const Corpus& corpus, std::size_t place) {
    return corpus.extents_.get()[place] >= Corpus::kStoredFrames;
  }

  void find_input() {
    for (const WeightedCorpus& one : corpora_) {
      for (std::size_t place = 0; place < one.corpus.size(); ++place) {
        has_features_ = has_features_ || is_stored(one.corpus, place);
        has_audio_ = has_audio_ || (!is_stored(one.corpus, place) && !one.corpus.faults_.contains(place));
      }
    }
  }

  std::string input() const {
    if (has_features_) {
      return has_audio_ ? "audio and stored features" : "stored features";
    }
    return "audio";
  }

  /// From some 16 evenly spaced utterances of each kind in each corpus.
  std::vector<InputScale> scales() const {
    std::vector<InputScale> all;
    for (std::size_t i = 0; i < corpora_.size(); ++i) {
      const Corpus corpus = member(i).corpus;
      for (const bool stored : {false, true}) {
        std::vector<at::Tensor> features;
        for (std::size_t place = 0; place < corpus.size(); ++place) {
          if (is_stored(corpus, place) == stored && !corpus.faults_.contains(place)) {
            Rng rng(0);
            features.push_back(cache_->get(first_slots_[i] + place, place, corpus[place], 1, rng));
            place += corpus.size() / 16;
          }
        }
        if (!features.empty()) {
          all.emplace_back(corpus.path().string(), stored, features);
        }
      }
    }
    return all;
  }

  Use use_of(const SpeechPipeline& pipeline, bool training) const {
    if (is_released(options_.stored_run)) {
      return {pipeline, training};
    }
    const auto filter = std::make_shared<UtteranceFilter>(LengthTests{frontend_, options_.data, pipeline}, training);
    for (std::size_t i = 0; i < corpora_.size(); ++i) {
      filter->add(member(i).corpus);
    }
    filter->decide([this](std::size_t i, std::size_t place) { return member(i).corpus[place].key; });
    return {pipeline, training, filter};
  }

  /// Keeps the filter's notices for `notices`.
  Use noted(Use use) const {
    const std::scoped_lock lock(mutex_);
    filter_notices_[use.training] = use.filter ? use.filter->notices() : std::vector<Notice>{};
    return use;
  }

  /// A loader that takes up a stored run's order and filters when the trainer resumes that run.
  Loader<SpeechBatch> resumable(const Use& use, std::size_t slice) const {
    const auto reopen = [self = shared_from_this(), use,
                         slice](const Facts& saved) -> std::optional<Loader<SpeechBatch>> {
      const Order order = self->slices() > 1 ? self->order_ : order_of(self->specs_, self->options_.data, saved);
      if (order == self->order_ && is_released(saved) == !use.filter) {
        return std::nullopt;
      }
      std::shared_ptr<const SpeechSource>& source = *use.stored;
      if (!source || source->options_.stored_run != saved) {
        source = self->reopened(order, saved, self->slices());
      }
      return source->resumable(source->use_of(use.pipeline, use.training), slice);
    };
    if (use.filter) {
      return {Internal{}, loader(use, slice), {{kInput, input()}}, reopen};
    }
    return {Internal{}, released_loader(use, slice), {}, reopen};
  }

  /// The model may have learnt its `min_frames` only since the run began, so the run's fingerprint decides.
  Loader<SpeechBatch> released_loader(Use use, std::size_t slice) const {
    Loader<SpeechBatch> filtered = loader(use, slice);
    if (!use.pipeline.min_frames || has_same_utterances(options_.stored_run, filtered.fingerprint())) {
      return filtered;
    }
    use.pipeline.min_frames = nullptr;
    Loader<SpeechBatch> plain = loader(use, slice);
    return has_same_utterances(options_.stored_run, plain.fingerprint()) ? plain : filtered;
  }

  ReleasedFilter released_filter() const { return {*frontend_, options_, order_ != Order::stated_windows}; }

  /// `index` is the utterance's number in a loader whose first corpus is number `first`. A recording that has changed
  /// since it was measured may no longer fit the model.
  at::Tensor features_of(std::size_t first, std::size_t index, const Utterance& utterance, double speed,
                         Rng& rng) const {
    const std::size_t slot = first_slots_[first] + index;
    const Corpus& corpus = corpora_[first + utterance.corpus].corpus;
    const std::size_t place = slot - first_slots_[first + utterance.corpus];
    if (const auto fault = corpus.faults_.find(place); fault != corpus.faults_.end()) {
      throw UnreadableUtterance(index, utterance.key, fault->second.reason);
    }
    at::Tensor features = cache_->get(slot, index, utterance, speed, rng);
    if (const std::uint32_t stamp = Corpus::file_stamp(utterance);
        corpus.stamps_ && stamp != Corpus::kNoFile && stamp != corpus.stamps_.get()[place]) {
      throw UnreadableUtterance(
          index, utterance.key,
          concat(utterance.where(), ": ", utterance.source,
                 " has changed during the run: start the run again, once the file has been written"));
    }
    return features;
  }

  /// The loader of one slice, or of all corpora.
  Loader<SpeechBatch> loader(const Use& use, std::size_t slice) const {
    const DataOptions& data = options_.data;
    const bool training = use.training;
    SamplerOptions batching = training ? data.sampler : data.validation_sampler();
    batching.keep_oversized = batching.keep_oversized || (use.filter && use.filter->keeps_oversized());
    std::vector<WeightedCorpus> corpora = slices() == 1 ? corpora_ : std::vector{member(slice)};
    for (std::size_t i = 0; i < corpora.size(); ++i) {
      if (use.filter) {
        use.filter->apply(slice + i, corpora[i].corpus);
      } else if (training) {
        released_filter().apply(corpora[i].corpus, use.pipeline);
      }
      corpora[i].weight = training ? corpora[i].weight : std::nullopt;
    }
    const CorpusSampler sampler = is_whole()
                                      ? CorpusSampler::whole(corpora[0].corpus, batching)
                                      : CorpusSampler(corpora, batching, training ? data.epochs : EpochOptions{});
    const auto self = shared_from_this();
    SpeechBatchMaker make{.pipeline = use.pipeline,
                          .speeds = training ? data.speed_perturb : std::vector<double>{},
                          .pad_value = data.float_pad_value,
                          .may_fall_short = training && !is_whole(),
                          .sampler = sampler,
                          .features_of = std::bind_front(&SpeechSource::features_of, self, slice)};
    if (batching.num_shapes > 0) {
      // An index file may have stored features, with a frame for each 10 ms up to the very end.
      make.frames_for = [self](std::int64_t length) {
        return frames_for(*self->frontend_, self->options_, length, self->is_whole() ? 1 : 3);
      };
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
  /// What each of those held when it was first opened.
  std::vector<std::string> contents_;
  bool has_audio_ = false;
  bool has_features_ = false;
  std::vector<Notice> warnings_;
  mutable std::mutex mutex_;
  /// The notices of the last loader for validation, and for training.
  mutable std::map<bool, std::vector<Notice>> filter_notices_;
  std::optional<FeatureCache> cache_;
};

}  // namespace etude::detail
