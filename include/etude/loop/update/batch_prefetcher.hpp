// One pass over a data source, which delivers this rank's batches on the device.
#pragma once

#include <c10/core/StreamGuard.h>

#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <optional>
#include <stop_token>
#include <utility>
#include <vector>

#include "etude/core/detail/device.hpp"
#include "etude/core/world.hpp"
#include "etude/loop/bind/data_source.hpp"
#include "etude/loop/metrics/phase_clock.hpp"
#include "etude/loop/update/copy_stream.hpp"

namespace etude::detail {

/// A batch on the device. `forward` runs the model on the batch, or rethrows the out-of-memory error from the batch's
/// copy.
struct MicroBatch {
  BatchInfo info{};
  std::function<StepOutput()> forward{};
};

/// Which batches a pass delivers.
struct PassOptions {
  DataSharding sharding = DataSharding::round_robin;
  /// How many batches all ranks together have taken already, and the most batches that one rank has taken.
  std::int64_t taken = 0;
  std::int64_t max_local_batches = 0;
  /// Whether a batch is still needed when later batches are drawn.
  bool keeps_batches = false;
  /// Called with a batch's place in the order of all ranks' batches, before the source makes it.
  DataSource::BeforeDraw before_draw{};
  /// Cuts the pass short.
  std::stop_token stop{};
};

class BatchPrefetcher {
 public:
  BatchPrefetcher(const DataSource& source, const World& world, const PassOptions& options, PhaseClock& clock)
      : device_(world.device()),
        ranks_(world.size()),
        keeps_batches_(options.keeps_batches),
        stop_(options.stop),
        clock_(clock) {
    const Stopwatch watch;
    if (options.sharding == DataSharding::per_rank) {
      index_ = (options.max_local_batches * ranks_) + world.rank();
      const auto before_draw = [draw = options.before_draw, ranks = ranks_, rank = world.rank()](std::int64_t own) {
        draw((own * ranks) + rank);
      };
      next_ = source.open(options.max_local_batches, 1, device_, before_draw, options.stop);
    } else {
      index_ = options.taken + world.rank();
      next_ = source.open(index_, ranks_, device_, options.before_draw, options.stop);
    }
    if (device_.is_cuda()) {
      copies_.emplace(device_);
    }
    clock_.add_data_wait(watch.seconds());
  }

  /// Whether this rank has another batch. After a request to stop, only a batch that was fetched before counts.
  bool more() { return fill(1); }

  /// Call only after `more()` has said yes.
  MicroBatch take() {
    MicroBatch batch = std::move(ready_.front());
    ready_.pop_front();
    if (copies_) {
      copies_->join();
    }
    if (is_asynchronous(device_) && owns_memory_) {
      fill(1);  // so that the next batch travels while the present batch is trained on
    }
    return batch;
  }

  /// Describes the next `count` batches, or as many as are left.
  std::vector<BatchInfo> look_ahead(std::int64_t count) {
    fill(count);
    std::vector<BatchInfo> infos;
    for (std::int64_t i = 0; i < std::min(count, std::ssize(ready_)); ++i) {
      infos.push_back(ready_[i].info);
    }
    return infos;
  }

  /// Takes the remaining batches without running them.
  std::vector<BatchInfo> drain() {
    std::vector<BatchInfo> infos;
    while (more()) {
      infos.push_back(take().info);
    }
    return infos;
  }

 private:
  bool fill(std::int64_t count) {
    while (std::ssize(ready_) < count && !ended_ && !stop_.stop_requested()) {
      const TraceSpan span("etude::data");
      const Stopwatch watch;
      fetch();
      clock_.add_data_wait(watch.seconds());
    }
    return std::ssize(ready_) >= count;
  }

  void fetch() {
    if (copies_ && !owns_memory_) {
      copies_->synchronize();
    }
    std::optional<HostBatch> host = next_();
    ended_ = !host;
    if (ended_) {
      return;
    }
    owns_memory_ = host->owns_memory;
    host->info.index = std::exchange(index_, index_ + ranks_);
    MicroBatch& batch = ready_.emplace_back(MicroBatch{std::move(host->info)});
    if (!host->move_to) {
      return;
    }
    try {
      const c10::OptionalStreamGuard guard(copies_ ? std::optional(copies_->after_queued_work()) : std::nullopt);
      batch.forward = host->move_to(device_, /*copy=*/keeps_batches_ && !owns_memory_);
    } catch (const std::exception& error) {
      if (!is_out_of_memory(error)) {
        throw;
      }
      batch.forward = [failure = std::current_exception()]() -> StepOutput { std::rethrow_exception(failure); };
    }
  }

  at::Device device_;
  std::int64_t ranks_;
  bool keeps_batches_;
  std::stop_token stop_;
  PhaseClock& clock_;
  std::int64_t index_ = 0;  // the next batch's place in the order of all ranks' batches
  DataSource::Next next_;
  std::optional<CopyStream> copies_;
  std::deque<MicroBatch> ready_;
  bool owns_memory_ = true;  // the batch that was fetched last
  bool ended_ = false;
};

}  // namespace etude::detail
