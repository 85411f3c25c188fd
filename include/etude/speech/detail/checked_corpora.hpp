// The corpora behind a SpeechDataset: opens and checks them, and reads their features.
#pragma once

#include <cmath>
#include <iomanip>
#include <memory>
#include <vector>

#include "etude/core/detail/amounts.hpp"
#include "etude/data/read_manifest.hpp"
#include "etude/speech/detail/feature_statistics.hpp"
#include "etude/speech/detail/input_scale.hpp"
#include "etude/speech/detail/length_tests.hpp"
#include "etude/speech/detail/recording_checker.hpp"

namespace etude::detail {

/// A run keeps the order that it began with.
enum class BatchOrder : std::uint8_t {
  whole,           ///< one manifest or its slices, with the index in memory: each epoch is batched whole
  windows,         ///< index files: each epoch is batched in windows
  stated_windows,  ///< windows by the lengths that the manifests state, which only stored runs have
};

/// The order of the stored run that had this fingerprint, if the data can have that order; or else the default.
inline BatchOrder order_of(const std::vector<CorpusSpec>& specs, const DataOptions& data, const Facts& saved) {
  if (saved.contains("corpus 1")) {
    return saved.contains(kMeasuredLengths) ? BatchOrder::windows : BatchOrder::stated_windows;
  }
  // Slices are the other way to hold a large manifest.
  const bool any_size = saved.contains("utterances") || (data.data_split_num > 1 && data.index_above_mb > 0);
  const bool whole = specs.size() == 1 && !data.corpus.use_features && data.epochs.epoch_hours == 0 &&
                     data.epochs.epoch_updates == 0 &&
                     (specs[0].manifest ? data.data_split_num == 1
                                        : !needs_index(specs[0].path, any_size ? std::numeric_limits<double>::infinity()
                                                                               : data.index_above_mb));
  return whole ? BatchOrder::whole : BatchOrder::windows;
}

/// Any thread may call it.
class CheckedCorpora {
 public:
  CheckedCorpora(std::vector<CorpusSpec> specs, std::shared_ptr<const Frontend> frontend, SpeechDatasetOptions options,
                 BatchOrder order)
      : specs_(std::move(specs)), frontend_(std::move(frontend)), options_(std::move(options)), order_(order) {
    options_.count_frontend_frames = options_.count_frontend_frames && is_measured();
    RecordingChecker checker(*frontend_, options_);
    double hours = 0;
    for (std::size_t i = 0; i < specs_.size() * slices(); ++i) {
      first_slots_.push_back(i == 0 ? 0 : first_slots_.back() + corpora_.back().corpus.size());
      Corpus& corpus = corpora_.emplace_back(open(i)).corpus;
      if (is_measured()) {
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
    if (is_measured()) {
      find_input();
      require_same_scale(*this);
      if (has_features_ && frontend_->has_cmvn() && !options_.data.allow_mixed_scales &&
          !has_earlier_rules(options_.stored_run)) {
        std::ranges::for_each(scales(), require_normalized);
      }
    }
  }

  const std::vector<CorpusSpec>& specs() const { return specs_; }
  const std::shared_ptr<const Frontend>& frontend() const { return frontend_; }
  const SpeechDatasetOptions& options() const { return options_; }
  BatchOrder order() const { return order_; }
  bool is_whole() const { return order_ == BatchOrder::whole; }
  bool is_measured() const { return order_ != BatchOrder::stated_windows; }
  bool has_features() const { return has_features_; }
  std::int64_t slices() const { return is_whole() ? options_.data.data_split_num : 1; }
  /// Slices have no records here; `member` has them.
  const std::vector<WeightedCorpus>& corpora() const { return corpora_; }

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
          return sample(i, *corpus, place, rng);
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
        all.push_back({.message = concat("the corpus '", sampler.names()[i], "' has ",
                                         duration_in_words(corpora_[i].corpus.hours()), ", and makes about ",
                                         std::setprecision(3), 100 * sampler.shares()[i], "% of the mixture")});
      }
    }
    return all;
  }

  std::string input() const {
    if (has_features_) {
      return has_audio_ ? "audio and stored features" : "stored features";
    }
    return "audio";
  }

  /// Throws InputError if stored features of one source are on another scale than the input of the other source.
  void require_same_scale(const CheckedCorpora& other) const {
    const bool has_choice = this != &other || corpora_.size() > 1 || (has_audio_ && has_features_);
    if ((has_features_ || other.has_features_) && has_choice && !options_.data.allow_mixed_scales &&
        !has_earlier_rules(options_.stored_run) && !has_earlier_rules(other.options_.stored_run)) {
      const std::vector<InputScale> own = scales();
      require_one_scale(own, this == &other ? own : other.scales());
    }
  }

  void require_audio_for_speeds() const {
    if (has_features_ && std::ranges::any_of(options_.data.speed_perturb, [](double speed) { return speed != 1; })) {
      throw InputError("the training data has stored features, whose speed cannot be changed: turn speed_perturb off");
    }
  }

  /// `index` is the utterance's number in a loader whose first corpus is number `first`. A recording that has changed
  /// since it was measured may no longer fit the model.
  at::Tensor features_of(std::size_t first, std::size_t index, const Utterance& utterance, double speed, Rng& rng,
                         const SampleChange& change = {}) const {
    const std::size_t slot = first_slots_[first] + index;
    const Corpus& corpus = corpora_[first + utterance.corpus].corpus;
    const std::size_t place = place_of(first, index, utterance);
    if (const auto fault = corpus.faults_.find(place); fault != corpus.faults_.end()) {
      throw UnreadableUtterance(index, utterance.key, fault->second.reason);
    }
    at::Tensor features = cache_->get(slot, index, utterance, speed, rng, change);
    if (const std::uint32_t stamp = Corpus::file_stamp(utterance);
        corpus.stamps_ && stamp != Corpus::kNoFile && stamp != corpus.stamps_.get()[place]) {
      throw UnreadableUtterance(
          index, utterance.key,
          concat(utterance.where(), ": ", utterance.source,
                 " has changed during the run: start the run again, once the file has been written"));
    }
    return features;
  }

  /// The samples that a recording has at a speed. The other arguments are as for `features_of`.
  std::int64_t samples_at(std::size_t first, std::size_t index, const Utterance& utterance, double speed) const {
    const Corpus& corpus = corpora_[first + utterance.corpus].corpus;
    const std::int64_t samples = corpus.extents_.get()[place_of(first, index, utterance)];
    const std::int64_t step = std::llround(speed * 1000);  // as `change_speed` resamples
    return ((samples * 1000) + step - 1) / step;
  }

 private:
  /// The utterance's place in its own corpus.
  std::size_t place_of(std::size_t first, std::size_t index, const Utterance& utterance) const {
    return first_slots_[first] + index - first_slots_[first + utterance.corpus];
  }

  CorpusSampler unfiltered(const std::vector<WeightedCorpus>& corpora) const {
    return {corpora, {}, options_.data.epochs};
  }

  /// Opens a corpus of the mixture, or a slice of the manifest.
  WeightedCorpus open(std::size_t i) const {
    CorpusOptions indexing = options_.data.corpus;
    indexing.seconds_of = indexing.seconds_of ? indexing.seconds_of : etude::seconds_of;
    indexing.reader_version = has_earlier_rules(options_.stored_run) ? 1 : indexing.reader_version;
    const CorpusSpec& spec = specs_[is_whole() ? 0 : i];
    const ManifestOptions reading{.seconds_of = nullptr,
                                  .slice = static_cast<std::int64_t>(i),
                                  .num_slices = slices(),
                                  .on_progress = indexing.on_progress,
                                  .reader_version = indexing.reader_version,
                                  .text_columns = indexing.text_columns};
    const auto from_files = [&] {
      return is_whole() ? Corpus(read_manifest(spec.path, reading), spec.path) : Corpus(spec.path, indexing);
    };
    Corpus corpus = spec.manifest ? Corpus(*spec.manifest, spec.path) : from_files();
    corpus.options_ = indexing;
    corpus.options_.num_workers = options_.data.loader.num_workers;
    return {std::move(corpus), spec.name, spec.weight};
  }

  static WeightedCorpus with_stated_lengths(WeightedCorpus one) {
    one.corpus.source_lens_.reset();
    one.corpus.frames_per_hour_ = Corpus::kFramesPerHour;
    return one;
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

  /// An utterance's features for statistics. Of a recording that may exhaust the memory, only the start is read.
  at::Tensor sample(std::size_t i, const Corpus& corpus, std::size_t place, Rng& rng) const {
    Utterance utterance = corpus[place];
    if (is_measured() && !is_stored(corpus, place) && !corpus.faults_.contains(place) &&
        corpus.extents_.get()[place] > kMostValidationSeconds * frontend_->sample_rate()) {
      utterance.duration = kMostValidationSeconds;
      return frontend_->forward(read_audio(utterance, frontend_->sample_rate()), rng);
    }
    return cache_->get(first_slots_[i] + place, place, utterance, 1, rng);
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
            features.push_back(sample(i, corpus, place, rng));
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

  std::vector<CorpusSpec> specs_;
  std::shared_ptr<const Frontend> frontend_;
  SpeechDatasetOptions options_;
  BatchOrder order_;
  /// The corpora of a mixture, or the slices of a manifest, with their measured lengths.
  std::vector<WeightedCorpus> corpora_;
  std::vector<std::size_t> first_slots_;
  /// What each of those held when it was first opened.
  std::vector<std::string> contents_;
  bool has_audio_ = false;
  bool has_features_ = false;
  std::vector<Notice> warnings_;
  std::optional<FeatureCache> cache_;
};

}  // namespace etude::detail
