// A data set that is too large to list in memory at once.
#pragma once

#include "etude/data/loader.hpp"

namespace etude {

/// An epoch is the batches of `open(0)`, then those of `open(1)`, and so on, with one slice in memory at a time. Each
/// loader must own its slice's data, and be the same whenever it is opened.
template <class Batch>
class SlicedLoader {
 public:
  /// Opens a slice by its number, from 0.
  using Open = std::function<Loader<Batch>(std::int64_t)>;

  /// Opens each slice once, so that a bad slice is found now. Throws InputError if `slices` is below 1.
  SlicedLoader(std::int64_t slices, Open open) : slices_(slices), open_(std::move(open)) {
    detail::require_option(slices >= 1, "data_split_num", slices, "at least 1");
    if (slices == 1) {
      only_.emplace(open_(0));
    }
    sum_up();
  }

  /// As Loader has it.
  void restore_order(const Facts& saved) const {
    if (only_) {
      only_->restore_order(saved);
      sum_up();
    } else if (saved != totals_.fingerprint) {
      stored_run_ = saved;
      sum_up();
    }
  }

  /// Chooses the order and the randomness of the passes that follow. The trainer calls it.
  void set_seed(std::uint64_t seed) const {
    seed_ = seed;
    if (only_) {
      only_->set_seed(seed);
    }
  }
  /// Chooses the epoch, from 0. The trainer calls it.
  void set_epoch(std::int64_t epoch) const {
    epoch_ = epoch;
    if (only_) {
      only_->set_epoch(epoch);
    }
  }
  /// The utterances of all slices that are in no batch.
  const std::vector<Reject>& rejects() const { return totals_.rejects; }
  /// The utterances of all slices that are known to be unreadable.
  const std::vector<Reject>& unreadable() const { return totals_.unreadable; }
  /// How much data all slices have.
  DataSize data_size() const { return only_ ? only_->data_size() : totals_.size; }
  /// Whether every slice is empty.
  bool has_no_batches() const { return totals_.empty; }
  /// What the batches depend on.
  const Facts& fingerprint() const { return totals_.fingerprint; }
  /// As Loader has it. With several slices it has no effect.
  void set_batches_per_update(std::int64_t count) const {
    if (only_) {
      only_->set_batches_per_update(count);
      totals_.fingerprint = only_->fingerprint();
    }
  }

  /// The number of batches in the present epoch, which for several slices is not known ahead.
  std::optional<std::int64_t> size_if_known() const {
    return only_ ? std::optional<std::int64_t>(only_->size()) : std::nullopt;
  }

  /// Batches are numbered across the slices, so windows and ranks go on across their borders. The loader must
  /// outlive the stream.
  BatchStream<Batch> stream(std::int64_t first = 0, std::int64_t stride = 1, at::Device device = at::kCPU,
                            const std::stop_token& stop = {}) const {
    return only_ ? only_->stream(first, stride, device, stop)
                 : BatchStream<Batch>(Pass{this, seed_, epoch_, first, stride, device, stop});
  }

  /// Starts a pass over all batches. Here an unreadable utterance is an InputError.
  detail::BatchIterator<Batch> begin() const { return detail::BatchIterator(stream()); }
  /// The end of a pass.
  std::default_sentinel_t end() const { return {}; }

 private:
  struct Totals {
    std::vector<Reject> rejects{};
    std::vector<Reject> unreadable{};
    bool empty = true;
    DataSize size{};
    Facts fingerprint{};
  };

  Loader<Batch> open_slice(std::int64_t slice) const {
    Loader<Batch> loader = open_(slice);
    if (!stored_run_.empty()) {
      loader.restore_order(stored_run_);
    }
    return loader;
  }

  void sum_up() const {
    totals_ = {};
    if (only_) {
      add(*only_, 0);
      return;
    }
    for (std::int64_t slice = 0; slice < slices_; ++slice) {
      const Loader<Batch> loader = open_slice(slice);
      add(loader, slice);
      totals_.size = slice == 0 ? loader.data_size() : totals_.size + loader.data_size();
    }
  }

  void add(const Loader<Batch>& loader, std::int64_t slice) const {
    std::ranges::copy(loader.rejects(), std::back_inserter(totals_.rejects));
    std::ranges::copy(loader.unreadable(), std::back_inserter(totals_.unreadable));
    totals_.empty = totals_.empty && loader.has_no_batches();
    for (const auto& [name, value] : loader.fingerprint()) {
      const bool differs = (name == "utterances" || name.starts_with("corpus")) && slices_ > 1;
      totals_.fingerprint[differs ? detail::concat(name, " in slice ", slice) : name] = value;
    }
  }

  struct Pass {
    const SlicedLoader* owner;
    std::uint64_t seed;
    std::int64_t epoch;
    std::int64_t next;  // counted from the start of `slice`
    std::int64_t stride;
    at::Device device;
    std::stop_token stop;
    std::int64_t slice = -1;
    std::int64_t size = 0;
    std::optional<BatchStream<Batch>> stream{};

    std::optional<Loaded<Batch>> operator()() {
      while (next >= size) {
        stream.reset();
        if (slice + 1 == owner->slices_ || stop.stop_requested()) {
          return std::nullopt;
        }
        next -= size;
        const Loader<Batch> loader = owner->open_slice(++slice);
        loader.set_seed(detail::derive_seed(seed, detail::Draw::slice, 0, slice));
        loader.set_epoch(epoch);
        size = static_cast<std::int64_t>(loader.size());
        stream = loader.stream(next, stride, device, stop);
      }
      next += stride;
      return stream.value().next_loaded();
    }
  };

  std::int64_t slices_;
  Open open_;
  std::optional<Loader<Batch>> only_;
  mutable Totals totals_;
  mutable Facts stored_run_;
  mutable std::uint64_t seed_ = 0;
  mutable std::int64_t epoch_ = 0;
};

/// Deduces the batch's type from the loaders that `open` returns.
template <class Open>
SlicedLoader(std::int64_t, Open) -> SlicedLoader<std::ranges::range_value_t<std::invoke_result_t<Open&, std::int64_t>>>;

}  // namespace etude
