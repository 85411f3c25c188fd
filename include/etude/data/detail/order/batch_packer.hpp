// Packs items into batches by their lengths, and counts the result. Both samplers use it.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <utility>

#include "etude/core/random.hpp"
#include "etude/core/state.hpp"
#include "etude/data/detail/option_checks.hpp"

namespace etude::detail {

class BatchPacker {
 public:
  using BatchAt = std::function<Indices(std::size_t)>;
  using LengthOf = std::function<std::int64_t(std::size_t)>;

  explicit BatchPacker(const SamplerOptions& options) : options_(check(options)) {}

  const SamplerOptions& options() const { return options_; }

  /// What an utterance counts for in a batch.
  std::int64_t length_of(std::int64_t source_len, std::int64_t target_len) const {
    return source_len + (options_.batch_type == BatchType::token ? target_len * 6 / 5 : 0);
  }
  bool is_oversized(std::int64_t length) const { return !options_.keep_oversized && !fits(1, length); }
  std::string why_oversized() const { return concat("longer than batch_size ", options_.batch_size); }

  /// Call it once before `pack`, with the number of items of each length, if `num_shapes` is set.
  void choose_shapes(const std::map<std::int64_t, std::int64_t>& histogram);

  /// Shuffles the items, packs them, and shuffles the batches. An item is a place in `lengths`.
  std::vector<Indices> pack(Indices items, const std::vector<std::int64_t>& lengths, Rng& rng) const;

  std::int64_t padded_length(const Indices& batch, const LengthOf& length_of) const;
  /// The sums over `count` batches.
  EpochPlan plan(std::size_t count, const BatchAt& batch_at, const LengthOf& length_of) const;

  /// The options that the batches depend on.
  Facts fingerprint() const;

 private:
  struct BatchShape {
    std::int64_t length;
    std::int64_t count;
  };

  bool fits(std::int64_t count, std::int64_t longest) const;
  std::vector<Indices> pack_by_shape(const Indices& order, const std::vector<std::int64_t>& lengths) const;
  std::vector<Indices> pack_sorted(Indices order, const std::vector<std::int64_t>& lengths, Rng& rng) const;

  SamplerOptions options_;
  std::vector<BatchShape> shapes_;
};

}  // namespace etude::detail

#ifndef ETUDE_COMPILED
#include "etude/data/detail/order/batch_packer_impl.hpp"
#endif
