// One pass over a data source, with each batch delivered on the device.
#pragma once

#include <c10/core/StreamGuard.h>

#include <cstdint>
#include <exception>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "etude/core/batch_note.hpp"
#include "etude/core/device.hpp"
#include "etude/core/error.hpp"
#include "etude/core/world.hpp"
#include "etude/loop/copy_stream.hpp"
#include "etude/loop/cursor.hpp"
#include "etude/loop/phase_clock.hpp"

namespace etude::detail {

/// Which batches a pass delivers, and where.
struct FeedPlan {
  at::Device device = at::kCPU;
  std::uint64_t seed = 0;
  std::optional<std::int64_t> epoch{};  // from 0; validation has none, so its source keeps one order
  // This rank's batches have these places in the order of all ranks' batches.
  std::int64_t first = 0;
  std::int64_t stride = 1;
  bool own_source = false;  // which has only those
  std::function<void(std::int64_t)> before_draw{};
  PhaseClock* clock = nullptr;
};

/// This rank's share of a pass in which all ranks together have taken `taken` batches, and none more than `turns`.
inline FeedPlan share_of(const World& world, Dealing dealing, std::int64_t taken, std::int64_t turns) {
  const bool own = dealing == Dealing::per_rank;
  return {.device = world.device(),
          .first = (own ? turns * world.size() : taken) + world.rank(),
          .stride = world.size(),
          .own_source = own};
}

/// A batch on the device, or the failure to find room for it there.
template <class Batch>
struct Delivery {
  BatchNote note{};
  std::optional<Batch> moved{};
  std::exception_ptr failure{};

  Batch& batch() {
    if (!moved) {
      std::rethrow_exception(failure);
    }
    return *moved;
  }
};

template <class Source>
class Feed {
 public:
  using Batch = BatchOf<Source>;

  Feed(Source& source, FeedPlan plan) : plan_(std::move(plan)), index_(plan_.first) {
    const Stopwatch watch;
    if (plan_.epoch) {
      if constexpr (requires { source.set_seed(plan_.seed); }) {
        source.set_seed(plan_.seed);
      }
      if constexpr (requires { source.set_epoch(*plan_.epoch); }) {
        plan_.before_draw(-1);
        source.set_epoch(*plan_.epoch);
      }
    }
    size_ = size_of(source);
    const std::int64_t spread = plan_.own_source ? plan_.stride : 1;
    cursor_ = open_cursor(source, plan_.first / spread, plan_.stride / spread, plan_.device,
                          [=, draw = plan_.before_draw, shift = plan_.first % spread](std::int64_t index) {
                            draw((index * spread) + shift);
                          });
    if (plan_.device.is_cuda()) {
      copies_.emplace(plan_.device);
    }
    plan_.clock->add_data_wait(watch.seconds());
  }

  /// The number of batches in the whole pass, where the source says.
  std::optional<std::int64_t> size() const { return size_; }

  bool more() {
    if (!next_ && !ended_) {
      const TraceSpan span("etude::data");
      const Stopwatch watch;
      fetch();
      plan_.clock->add_data_wait(watch.seconds());
    }
    return next_.has_value();
  }

  /// Call only after `more()` has said yes.
  Delivery<Batch> take() {
    Delivery<Batch> delivery = std::move(next_).value();
    next_.reset();
    if (copies_) {
      copies_->join();
    }
    if (is_asynchronous(plan_.device) && owns_memory_) {
      more();  // so that the next batch travels while this one is trained on
    }
    return delivery;
  }

  /// Passes over the rest.
  std::vector<BatchNote> drain() {
    std::vector<BatchNote> notes;
    while (more()) {
      notes.push_back(take().note);
    }
    return notes;
  }

 private:
  void fetch() {
    if (copies_ && !owns_memory_) {
      copies_->synchronize();
    }
    std::optional<Loaded<Batch>> loaded = cursor_();
    if (!loaded) {
      ended_ = true;
      return;
    }
    owns_memory_ = loaded->owns_memory;
    std::optional<Batch>& batch = loaded->batch;
    const std::int64_t index = std::exchange(index_, index_ + plan_.stride);
    Delivery<Batch>& delivery = next_.emplace();
    delivery.note = batch ? note_of(*batch, index) : BatchNote{.index = index, .utterances = 0, .empty = true};
    delivery.note.unreadable = std::move(loaded->unreadable);
    if (!batch) {
      return;
    }
    try {
      const c10::OptionalStreamGuard guard(copies_ ? std::optional(copies_->after_queued_work()) : std::nullopt);
      delivery.moved.emplace(etude::to_device(std::move(*batch), plan_.device));
    } catch (const std::exception& error) {
      if (!is_out_of_memory(error)) {
        throw;
      }
      delivery.failure = std::current_exception();
    }
  }

  FeedPlan plan_;
  std::int64_t index_;
  std::optional<std::int64_t> size_;
  Cursor<Batch> cursor_;
  std::optional<CopyStream> copies_;
  std::optional<Delivery<Batch>> next_;
  bool owns_memory_ = false;  // the batch that was fetched last
  bool ended_ = false;
};

}  // namespace etude::detail
