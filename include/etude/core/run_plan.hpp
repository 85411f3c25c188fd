// What a run is about to do.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace etude {

/// How much a data source has, as far as it can say without being read.
struct DataSize {
  /// The utterances, without the rejected ones.
  std::optional<std::int64_t> utterances{};
  /// The utterances' length, with frames of 10 ms.
  std::optional<double> hours{};
  /// The mean size of a batch.
  std::optional<double> utterances_per_batch{};
};

/// Two sources together. A figure that either source lacks is unknown in the sum. The size of a batch is the first
/// source's.
inline DataSize operator+(const DataSize& a, const DataSize& b) {
  return {a.utterances && b.utterances ? std::optional(*a.utterances + *b.utterances) : std::nullopt,
          a.hours && b.hours ? std::optional(*a.hours + *b.hours) : std::nullopt, a.utterances_per_batch};
}

/// What a reporter's `on_plan(const RunPlan&)` is given on rank 0, once, when the first epoch's batches are known.
struct RunPlan {
  /// The module's class.
  std::string model{};
  /// The number of values in the module's parameters.
  std::int64_t parameters = 0;
  /// How many of those values are trained.
  std::int64_t trainable = 0;
  /// The training data.
  DataSize train{};
  /// All validation sets together, if there are any.
  std::optional<DataSize> valid{};
  /// "cpu" or "cuda".
  std::string device{};
  /// The number of processes.
  int ranks = 1;
  /// Each policy's `description()`, or else the name of its type.
  std::vector<std::string> policies{};
  /// The batches in an update, on each rank.
  std::int64_t accum_grad = 1;
  /// The updates in the present epoch, where the source knows its size.
  std::optional<std::int64_t> updates_per_epoch{};
  /// The last epoch, from 1.
  std::int64_t max_epoch = 0;
  /// The update with which the run will end, as far as the present epoch's length tells.
  std::optional<std::int64_t> last_update{};
  /// "resuming from ...", as the notice has it; empty for a fresh start.
  std::string resumed{};
  /// The kernel policy's description; empty if there is no such policy, or if the policy does nothing.
  std::string kernels{};
  /// Under a kernel policy, the model's `fused_operators()`: the count of each fused operator, by name.
  std::map<std::string, std::int64_t> fused_operators{};
};

}  // namespace etude
