// Builds a sampler's batches ahead of time, on worker threads.
#pragma once

#include <c10/core/DeviceGuard.h>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
#include <memory>
#include <optional>
#include <stop_token>
#include <type_traits>
#include <utility>
#include <vector>

#include "etude/core/batch.hpp"
#include "etude/data/corpus_sampler.hpp"
#include "etude/data/detail/batch_iterator.hpp"
#include "etude/data/detail/order/any_sampler.hpp"
#include "etude/data/detail/ordered_pool.hpp"
#include "etude/data/sampler.hpp"

namespace etude {

/// A loader's function throws this for an utterance that it cannot read. The loader then builds the batch without
/// that utterance, and the trainer decides by `max_unreadable` whether to go on.
class UnreadableUtterance : public InputError {
 public:
  /// `index` is the utterance's place in the data set.
  UnreadableUtterance(std::size_t index, std::string key, const std::string& why)
      : InputError(why), index_(index), key_(std::move(key)) {}

  /// The utterance's place in the data set.
  std::size_t index() const { return index_; }
  /// The utterance's name in reports.
  const std::string& key() const { return key_; }

 private:
  std::size_t index_;
  std::string key_;
};

/// A range of batches, each built by `make(indices, rng)`. With workers, `make` runs on several threads at once.
/// `make` must take all its randomness from `rng`, which follows from the seed, the epoch and the batch's place alone.
template <class Batch>
class Loader {
 public:
  /// Builds one batch.
  using Make = std::function<Batch(const Indices&, Rng&)>;

  /// Batches a manifest, or any list of lengths. Throws InputError for a bad option.
  Loader(BatchSampler sampler, Make make, const LoaderOptions& options = {})
      : options_(detail::check(options)),
        sampler_(std::make_shared<const detail::ListedSampler>(std::move(sampler))),
        make_(std::move(make)) {}

  /// Batches indexed corpora. In `make`, `sampler[index]` gives each utterance. Throws InputError for a bad option.
  Loader(const CorpusSampler& sampler, Make make, const LoaderOptions& options = {})
      : options_(detail::check(options)), sampler_(sampler.sampler_), make_(std::move(make)) {}

  /// For SpeechDataset. `facts` are added to the fingerprint. `reopen` gives the loader that a stored run had, if that
  /// is another than `loader`.
  Loader(detail::Internal /*unused*/, Loader loader, Facts facts,
         std::function<std::optional<Loader>(const Facts&)> reopen)
      : Loader(std::move(loader)) {
    facts_ = std::move(facts);
    reopen_ = std::move(reopen);
  }

  /// Takes up the order of batches that a stored run had, by that run's fingerprint. The trainer calls it on a resume.
  void restore_order(const Facts& saved) const {
    if (const std::optional<Loader> stored = reopen_ ? reopen_(saved) : std::nullopt) {
      sampler_ = stored->sampler_;
      make_ = stored->make_;
      facts_ = stored->facts_;
      batches_ = sampler_->batches(key_);
    }
  }

  /// Chooses the order and the randomness of the passes that follow. The trainer calls it.
  void set_seed(std::uint64_t seed) const { plan({seed, key_.epoch, key_.batches_per_update}); }
  /// Chooses the epoch, from 0, of the passes that follow. The trainer calls it.
  void set_epoch(std::int64_t epoch) const { plan({key_.seed, epoch, key_.batches_per_update}); }
  /// Says how many batches an update takes on all ranks together, for `epoch_updates`. The trainer calls it.
  void set_batches_per_update(std::int64_t count) const {
    detail::require_option(count >= 1, "the number of batches in an update", count, "at least 1");
    plan({key_.seed, key_.epoch, count});
  }

  /// The number of batches in the present epoch.
  std::size_t size() const { return batches_->size(); }
  /// Whether every epoch is empty. Unlike `size`, this does not plan an epoch.
  bool has_no_batches() const { return sampler_->size().utterances == 0; }
  /// How much data the loader has. The size of a batch is the mean of the present epoch's first thousand.
  DataSize data_size() const {
    DataSize found = sampler_->size();
    const std::size_t count = std::min<std::size_t>(size(), 1000);
    for (std::size_t i = 0; i < count; ++i) {
      found.utterances_per_batch = found.utterances_per_batch.value_or(0) +
                                   (static_cast<double>(batches_->at(i).size()) / static_cast<double>(count));
    }
    return found;
  }
  /// The utterances that are in no batch.
  const std::vector<Reject>& rejects() const { return sampler_->rejects(); }
  /// The utterances that are known to be unreadable. The trainer counts them against `max_unreadable` at its start.
  std::vector<Reject> unreadable() const { return sampler_->unreadable(); }
  /// What the batches depend on.
  Facts fingerprint() const {
    Facts facts = sampler_->fingerprint(key_.batches_per_update);
    facts.insert(facts_.begin(), facts_.end());
    return facts;
  }

  /// A pass over batches `first`, `first + stride`, ..., bound for `device`. The others are not built. Once
  /// a stop is requested, no further batch is begun, and the pass ends. Throws InputError for a stride below 1.
  BatchStream<Batch> stream(std::int64_t first = 0, std::int64_t stride = 1, at::Device device = at::kCPU,
                            const std::stop_token& stop = {}) const {
    detail::require_option(first >= 0 && stride >= 1, "a stream's stride", stride, "at least 1, from batch 0 or later");
    const std::int64_t left = std::max<std::int64_t>(0, std::ssize(*batches_) - first);
    const bool pin = options_.pin_memory && device.is_cuda();
    const bool built_ahead = options_.num_workers > 0;  // otherwise `make` may write each batch over the last
    const auto build = [=, make = make_, sampler = sampler_, batches = batches_, key = key_](std::size_t step) {
      if (stop.stop_requested()) {
        return Loaded<Batch>{};
      }
      const std::int64_t index = first + (static_cast<std::int64_t>(step) * stride);
      Indices indices = batches->at(index);
      auto loaded = load(make, *sampler, indices,
                         Rng(detail::derive_seed(key.seed, detail::Draw::augmentation, key.epoch, index)));
      loaded.hours = sampler->hours_by_corpus(indices);
      loaded.owns_memory = built_ahead;
      if (pin && loaded.batch) {
        loaded.batch = pinned(std::move(*loaded.batch), device);
      }
      return loaded;
    };
    const std::size_t count = (left + stride - 1) / stride;
    const std::size_t ahead = std::max<std::int64_t>(1, options_.num_workers * options_.prefetch_factor);
    const auto pool = std::make_shared<detail::OrderedPool<Loaded<Batch>>>(options_.num_workers);
    const auto top_up = [=, shared = std::make_shared<decltype(build)>(build)] {
      while (pool->pending() < std::min(ahead, count - pool->taken())) {
        pool->submit([shared, step = pool->taken() + pool->pending()] { return (*shared)(step); });
      }
    };
    top_up();
    return BatchStream<Batch>([=, read_ahead = batches_->read_ahead(stride)] {
      std::optional<Loaded<Batch>> loaded;
      if (pool->taken() < count && !stop.stop_requested()) {
        if (read_ahead) {
          read_ahead(first + (pool->taken() * stride));
        }
        top_up();  // in case the last batch has thrown
        loaded.emplace(pool->take());
        top_up();
      }
      return stop.stop_requested() ? std::nullopt : std::move(loaded);
    });
  }

  /// Starts a pass over all batches. Here an unreadable utterance is an InputError.
  detail::BatchIterator<Batch> begin() const { return detail::BatchIterator(stream()); }
  /// The end of a pass.
  std::default_sentinel_t end() const { return {}; }

 private:
  void plan(const detail::EpochKey& key) const {
    if (key != key_) {
      batches_ = sampler_->batches(key);
      key_ = key;
    }
  }

  /// Takes the unreadable utterances out of `indices`.
  static Loaded<Batch> load(const Make& make, const detail::AnySampler& sampler, Indices& indices, const Rng& fresh) {
    Loaded<Batch> loaded;
    while (!indices.empty() && !loaded.batch) {
      try {
        Rng rng = fresh;
        loaded.batch.emplace(make(indices, rng));
      } catch (const UnreadableUtterance& fault) {
        if (std::erase(indices, fault.index()) == 0) {
          throw;
        }
        loaded.unreadable.push_back({sampler.unique_key(fault.index(), fault.key()), fault.what()});
      }
    }
    return loaded;
  }

  static Batch pinned(Batch batch, at::Device device) {
    const c10::DeviceGuard guard(device);  // or a worker would open a context on device 0
    if constexpr (requires { batch = batch.pin_memory(); }) {
      batch = batch.pin_memory();
    } else if constexpr (requires { detail::replace(batch, batch.pin_memory()); }) {
      detail::replace(batch, batch.pin_memory());
    } else if constexpr (std::ranges::range<Batch> || detail::TupleLike<Batch> || detail::is_example<Batch>) {
      detail::for_each_leaf(batch, []<class Leaf>(Leaf& leaf) {
        if constexpr (std::same_as<Leaf, at::Tensor>) {
          leaf = detail::pinned(leaf);
        }
      });
    }
    return batch;
  }

  LoaderOptions options_;
  std::function<std::optional<Loader>(const Facts&)> reopen_;
  // A const loader has to reshuffle too.
  mutable std::shared_ptr<const detail::AnySampler> sampler_;
  mutable Make make_;
  mutable Facts facts_;
  mutable detail::EpochKey key_;
  mutable std::shared_ptr<const detail::EpochBatches> batches_ = sampler_->batches(key_);
};

/// Deduces the batch's type from what `make` returns.
template <class Make>
Loader(BatchSampler, Make, const LoaderOptions& = {}) -> Loader<std::invoke_result_t<Make&, const Indices&, Rng&>>;
/// The same for indexed corpora.
template <class Make>
Loader(CorpusSampler, Make, const LoaderOptions& = {}) -> Loader<std::invoke_result_t<Make&, const Indices&, Rng&>>;

}  // namespace etude
