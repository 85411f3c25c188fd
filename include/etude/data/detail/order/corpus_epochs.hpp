// A mixture's epochs, as a Loader takes them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "etude/data/detail/order/any_sampler.hpp"
#include "etude/data/detail/order/read_ahead.hpp"
#include "etude/data/detail/order/window_planner.hpp"

namespace etude::detail {

/// A window, with the number of its first batch in the endless stream.
struct WindowStart {
  WindowId id{};
  std::uint64_t first_batch = 0;
};

/// What the epochs of one seed share.
struct SharedPlan {
  SharedPlan(std::shared_ptr<const Mixture> mixture, std::uint64_t seed) : planner(std::move(mixture), seed) {}

  std::mutex mutex;
  WindowPlanner planner;
  /// With epochs in updates: a window that an epoch has reached, from which a later epoch can count on.
  WindowStart reached;
};

/// Keeps where each window starts, but the batches of only the last few windows. Windows are counted
/// when they are first needed, which reads nothing but the index's table.
class CorpusEpoch final : public EpochBatches, public std::enable_shared_from_this<CorpusEpoch> {
 public:
  CorpusEpoch(std::shared_ptr<const Mixture> mixture, std::shared_ptr<SharedPlan> plan, const EpochKey& key)
      : mixture_(std::move(mixture)), plan_(std::move(plan)), epoch_(key.epoch) {
    require_option(key.epoch >= 0, "the epoch", key.epoch, "0 or more");
    if (mixture_->frames() == 0) {
      size_ = 0;
    } else if (const std::int64_t updates = mixture_->options().epoch_updates; updates > 0) {
      size_ = updates * key.batches_per_update;
      first_batch_ = *size_ * key.epoch;
    }
  }

  std::size_t size() const override {
    const std::scoped_lock lock(plan_->mutex);
    while (!size_) {
      count_next_window();
      size_ = next_->id.round > epoch_ ? std::optional(next_->first_batch) : std::nullopt;
    }
    return *size_;
  }

  Indices at(std::size_t batch) const override {
    const std::scoped_lock lock(plan_->mutex);
    const std::size_t window = window_of(batch);
    return batches_of(window)[first_batch_ + batch - windows_[window].first_batch];
  }

  std::function<void(std::size_t)> read_ahead(std::size_t stride) const override {
    if (std::ranges::none_of(mixture_->members(),
                             [](const MixtureMember& one) { return one.index().summary().has_shards; })) {
      return {};
    }
    // Reading stays a window ahead of the batch that is asked for.
    return [self = shared_from_this(), stride, ahead = std::make_shared<ReadAhead>(mixture_), next = std::size_t{0},
            due = std::size_t{0}](std::size_t batch) mutable {
      if (batch < due || next >= self->size()) {
        return;
      }
      next = std::max(next, batch);
      due = next;
      Indices indices;
      for (const std::size_t end = self->end_of_window(next); next < end; next += stride) {
        std::ranges::copy(self->at(next), std::back_inserter(indices));
      }
      ahead->request(std::move(indices));
    };
  }

 private:
  std::size_t end_of_window(std::size_t batch) const {
    const std::size_t batches = size();
    const std::scoped_lock lock(plan_->mutex);
    const std::size_t window = window_of(batch);
    return std::min<std::size_t>(
        batches, (window + 1 < windows_.size() ? windows_[window + 1] : *next_).first_batch - first_batch_);
  }

  // The rest are called with the mutex held.

  void count_next_window() const {
    const bool in_updates = mixture_->options().epoch_updates > 0;
    if (!next_ && in_updates) {
      next_ = plan_->reached.first_batch <= first_batch_ ? plan_->reached : WindowStart{};
    }
    const WindowStart start = next_.value_or(WindowStart{{epoch_, 0}, 0});
    next_ = {plan_->planner.after(start.id), start.first_batch + plan_->planner.batches(start.id).size()};
    if (next_->first_batch > std::max(first_batch_, start.first_batch)) {
      windows_.push_back(start);
    }
    if (in_updates && start.first_batch <= first_batch_ + *size_) {
      plan_->reached = start;
    }
  }

  std::size_t window_of(std::size_t batch) const {
    while (!next_ || next_->first_batch <= first_batch_ + batch) {
      count_next_window();
    }
    return std::ranges::upper_bound(windows_, first_batch_ + batch, {}, &WindowStart::first_batch) - windows_.begin() -
           1;
  }

  const std::vector<Indices>& batches_of(std::size_t window) const {
    std::erase_if(recent_,
                  [window](const auto& entry) { return entry.first + 3 < window || entry.first > window + 3; });
    if (!recent_.contains(window)) {
      recent_[window] = plan_->planner.batches(windows_[window].id);
    }
    return recent_[window];
  }

  std::shared_ptr<const Mixture> mixture_;
  std::shared_ptr<SharedPlan> plan_;
  std::int64_t epoch_;
  std::uint64_t first_batch_ = 0;  // 0 unless epochs are in updates
  mutable std::optional<std::size_t> size_;
  mutable std::vector<WindowStart> windows_;
  mutable std::optional<WindowStart> next_;  // the first window that has not been counted
  mutable std::map<std::size_t, std::vector<Indices>> recent_;
};

}  // namespace etude::detail
