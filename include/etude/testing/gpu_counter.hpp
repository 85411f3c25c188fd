// Counts what a SimulatedGpu does. This header is light, so a program's other files need not include the simulator.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <ostream>
#include <string>

namespace etude::testing {

/// Work for a GPU. Views and allocations are free. An operator counts as one kernel unless PyTorch's CUDA code shows
/// more. The kernels that cuBLAS and cuDNN add by themselves are not counted, and nor are the memsets of large sums.
struct GpuWork {
  /// A copy counts as a kernel.
  std::int64_t kernels = 0;
  /// The distinct elements of device memory that each kernel reads, and those that it writes.
  std::int64_t bytes = 0;
  /// The times that the host waited for all work on a stream. A wait for an event is not among them.
  std::int64_t waits = 0;

  /// Adds each count.
  GpuWork& operator+=(const GpuWork& other) {
    kernels += other.kernels;
    bytes += other.bytes;
    waits += other.waits;
    return *this;
  }

  /// Whether all counts are equal.
  bool operator==(const GpuWork&) const = default;

  /// Prints the counts, for a test's message.
  friend std::ostream& operator<<(std::ostream& out, const GpuWork& work) {
    return out << work.kernels << " kernels, " << work.bytes << " bytes, " << work.waits << " waits";
  }
};

/// The total, and its parts.
struct GpuCounts : GpuWork {
  /// By names such as "aten::addmm", and "etude::layer_norm" for etude's own kernels.
  std::map<std::string, GpuWork> operators{};
  /// The replays of CUDA graphs.
  std::int64_t replays = 0;
  /// How many of the kernels ran in those replays.
  std::int64_t replayed_kernels = 0;
};

}  // namespace etude::testing

namespace etude::detail::simulated {

/// The counts of the counters that are alive.
struct Ledger {
  std::mutex mutex;
  std::list<testing::GpuCounts> open;

  static Ledger& instance() {
    static auto* const ledger = new Ledger;  // autograd's thread outlives static objects
    return *ledger;
  }

  void add(const std::string& name, const testing::GpuWork& work) {
    const std::scoped_lock lock(mutex);
    for (testing::GpuCounts& counts : open) {
      counts += work;
      counts.operators[name] += work;
    }
  }

  void add_replay(std::int64_t kernels) {
    const std::scoped_lock lock(mutex);
    for (testing::GpuCounts& counts : open) {
      ++counts.replays;
      counts.replayed_kernels += kernels;
    }
  }
};

}  // namespace etude::detail::simulated

namespace etude::testing {

/// Counts the work of all threads from its construction on. Without a SimulatedGpu, it counts nothing.
class GpuCounter {
 public:
  GpuCounter() {
    const std::scoped_lock lock(ledger_.mutex);
    counts_ = ledger_.open.emplace(ledger_.open.end());
  }

  GpuCounter(const GpuCounter&) = delete;
  GpuCounter& operator=(const GpuCounter&) = delete;

  ~GpuCounter() {
    const std::scoped_lock lock(ledger_.mutex);
    ledger_.open.erase(counts_);
  }

  /// The work so far.
  GpuCounts counts() const {
    const std::scoped_lock lock(ledger_.mutex);
    return *counts_;
  }

 private:
  detail::simulated::Ledger& ledger_ = detail::simulated::Ledger::instance();
  std::list<GpuCounts>::iterator counts_;
};

}  // namespace etude::testing
