// The collectives of one group of ranks, all in place and all on c10d.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "etude/parallel/detail/comm/joined_work.hpp"
#include "etude/parallel/detail/comm/watchdog.hpp"

namespace etude::detail {

/// Each call starts a collective, which `wait` completes. A group of one rank does nothing.
class ProcessGroup {
 public:
  ProcessGroup() = default;
  ProcessGroup(BackendPtr backend, Watchdog& watchdog, Traffic& traffic)
      : backend_(std::move(backend)), watchdog_(&watchdog), traffic_(&traffic), on_device_(is_nccl(*backend_)) {}

  int rank() const { return backend_ ? backend_->getRank() : 0; }
  int size() const { return backend_ ? backend_->getSize() : 1; }

  /// This rank's equal part of a flat tensor.
  at::Tensor own_part(const at::Tensor& whole) const { return part_of(rank(), whole); }

  WorkPtr all_reduce(const at::Tensor& tensor, c10d::ReduceOp::RedOpType operation = c10d::ReduceOp::SUM) const {
    return start(tensor, [&] {
      c10d::AllreduceOptions options;
      options.reduceOp = operation;
      std::vector tensors{tensor};
      return backend_->allreduce(tensors, options);
    });
  }

  /// Leaves the sum in this rank's own part, and anything in the rest. Gloo's reduce-scatter is slower than its
  /// all-reduce.
  WorkPtr reduce_scatter(at::Tensor whole) const {
    if (!on_device_) {
      return all_reduce(whole);
    }
    return start(whole, [&] {
      at::Tensor part = own_part(whole);
      return backend_->_reduce_scatter_base(part, whole);
    });
  }

  /// Fills in the other ranks' parts. Gloo's all-gather goes through a second buffer of the whole size, so each rank
  /// broadcasts a large part instead, which Gloo does in place.
  WorkPtr all_gather(at::Tensor whole) const {
    return start(whole, [&]() -> WorkPtr {
      at::Tensor part = own_part(whole);
      if (!whole.is_cpu() || part.nbytes() < kLeastBroadcast) {
        return backend_->_allgather_base(whole, part);
      }
      std::vector<WorkPtr> parts;
      parts.reserve(size());
      for (int from = 0; from < size(); ++from) {
        parts.push_back(begin_broadcast(part_of(from, whole), from));
      }
      return c10::make_intrusive<JoinedWork>(std::move(parts));
    });
  }

  WorkPtr broadcast(const at::Tensor& tensor, int from) const {
    return start(tensor, [&] { return begin_broadcast(tensor, from); });
  }

  /// Under NCCL this only makes the current stream wait.
  void wait(const WorkPtr& work) const {
    if (!work) {
      return;
    }
    watchdog_->require_intact();
    if (on_device_) {
      watchdog_->call_nccl([&] { work->wait(); });
    } else {
      watchdog_->await(*work, watchdog_->timeout());
    }
  }

  /// Makes the host wait too.
  void synchronize(const WorkPtr& work) const {
    wait(work);
    if (work) {
      watchdog_->await_device();
    }
  }

 private:
  static constexpr std::size_t kLeastBroadcast = std::size_t{1} << 20U;

  at::Tensor part_of(int rank, const at::Tensor& whole) const {
    const std::int64_t length = whole.numel() / size();
    return whole.narrow(0, rank * length, length);
  }

  WorkPtr begin_broadcast(const at::Tensor& tensor, int from) const {
    c10d::BroadcastOptions options;
    options.rootRank = from;
    std::vector tensors{tensor};
    return backend_->broadcast(tensors, options);
  }

  template <class Start>
  WorkPtr start(const at::Tensor& tensor, const Start& begin) const {
    if (size() == 1) {
      return {};
    }
    watchdog_->require_intact();
    ++traffic_->collectives;
    traffic_->bytes += static_cast<std::int64_t>(tensor.nbytes());
    return on_device_ ? watchdog_->launch(begin, tensor.device()) : begin();
  }

  BackendPtr backend_;
  Watchdog* watchdog_ = nullptr;
  Traffic* traffic_ = nullptr;
  bool on_device_ = false;
};

}  // namespace etude::detail
