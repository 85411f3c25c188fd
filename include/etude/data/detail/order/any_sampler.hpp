// What a Loader needs of either sampler.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/run_plan.hpp"
#include "etude/data/sampler.hpp"

namespace etude::detail {

/// The entry of a fingerprint by which a run on measured lengths is told from a run on the index's stated lengths.
inline constexpr const char* kMeasuredLengths = "measured lengths";

/// One epoch's batches, for any thread.
class EpochBatches {
 public:
  virtual ~EpochBatches() = default;

  virtual std::size_t size() const = 0;
  virtual Indices at(std::size_t batch) const = 0;

  /// For a pass that takes every `stride`th batch: a function to call with each batch's number, just before the batch
  /// is needed. The function may be empty.
  virtual std::function<void(std::size_t)> read_ahead(std::size_t /*stride*/) const { return {}; }
};

struct ListedBatches final : EpochBatches {
  explicit ListedBatches(std::vector<Indices> all) : batches(std::move(all)) {}
  std::size_t size() const override { return batches.size(); }
  Indices at(std::size_t batch) const override { return batches[batch]; }

  std::vector<Indices> batches;
};

struct EpochKey {
  std::uint64_t seed = 0;
  std::int64_t epoch = 0;
  std::int64_t batches_per_update = 1;

  bool operator==(const EpochKey&) const = default;
};

class AnySampler {
 public:
  virtual ~AnySampler() = default;

  virtual std::shared_ptr<const EpochBatches> batches(const EpochKey& key) const = 0;
  /// Without the size of a batch.
  virtual DataSize size() const = 0;
  virtual const std::vector<Reject>& rejects() const = 0;
  virtual std::vector<Reject> unreadable() const { return {}; }
  virtual Facts fingerprint(std::int64_t batches_per_update) const = 0;
  /// The key, with more if other utterances may have it too.
  virtual std::string unique_key(std::size_t /*index*/, const std::string& key) const { return key; }
  /// Empty but for a mixture.
  virtual std::map<std::string, double> hours_by_corpus(const Indices& /*batch*/) const { return {}; }
};

/// A BatchSampler's epoch is made whole, and kept in memory.
class ListedSampler final : public AnySampler {
 public:
  explicit ListedSampler(BatchSampler sampler) : sampler_(std::move(sampler)) {}

  std::shared_ptr<const EpochBatches> batches(const EpochKey& key) const override {
    return std::make_shared<const ListedBatches>(sampler_.batches(key.seed, key.epoch));
  }
  DataSize size() const override { return {sampler_.size(), sampler_.hours()}; }
  const std::vector<Reject>& rejects() const override { return sampler_.rejects(); }
  Facts fingerprint(std::int64_t /*batches_per_update*/) const override { return sampler_.fingerprint(); }

 private:
  BatchSampler sampler_;
};

}  // namespace etude::detail
