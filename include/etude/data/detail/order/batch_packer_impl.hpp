// The definitions for etude/data/detail/order/batch_packer.hpp.
#pragma once

#include <algorithm>
#include <array>
#include <limits>
#include <set>
#include <vector>

#include "etude/data/detail/order/batch_packer.hpp"

namespace etude::detail {

/// At most `count` lengths, in rising order, that leave the least padding. `histogram` counts utterances by length.
/// They are multiples of 8, which suits subsampling and tensor cores; with very long utterances, of more.
inline std::vector<std::int64_t> best_lengths(const std::map<std::int64_t, std::int64_t>& histogram,
                                              std::size_t count) {
  constexpr std::int64_t most_candidates = 512;
  const std::int64_t step = 8 * (1 + (histogram.rbegin()->first / (8 * most_candidates)));
  std::vector<std::int64_t> tops{0};
  std::vector<double> up_to{0};  // how many utterances fit each top
  for (const auto& [length, utterances] : histogram) {
    if (const std::int64_t top = std::max(step, (length + step - 1) / step * step); top != tops.back()) {
      tops.push_back(top);
      up_to.push_back(up_to.back());
    }
    up_to.back() += static_cast<double>(utterances);
  }
  // After round k, best[i] is the cheapest choice of k lengths or fewer that ends with tops[i].
  struct Choice {
    double frames = std::numeric_limits<double>::infinity();
    std::vector<std::int64_t> lengths{};
  };
  std::vector<Choice> best(tops.size());
  best[0].frames = 0;
  for (std::size_t round = 0; round < count; ++round) {
    for (std::size_t i = tops.size() - 1; i > 0; --i) {
      for (std::size_t j = 0; j < i; ++j) {
        if (const double frames = best[j].frames + ((up_to[i] - up_to[j]) * static_cast<double>(tops[i]));
            frames < best[i].frames) {
          best[i] = {frames, best[j].lengths};
          best[i].lengths.push_back(tops[i]);
        }
      }
    }
  }
  return best.back().lengths;
}

ETUDE_INLINE void BatchPacker::choose_shapes(const std::map<std::int64_t, std::int64_t>& histogram) {
  for (std::int64_t length : best_lengths(histogram, options_.num_shapes)) {
    std::int64_t count = options_.batch_size;
    if (options_.batch_type == BatchType::length) {
      length = options_.keep_oversized ? length : std::min(length, options_.batch_size);
      count = std::max<std::int64_t>(1, count / length);
      count = options_.batch_size_sample_max > 0 ? std::min(count, options_.batch_size_sample_max) : count;
    }
    shapes_.push_back({length, count});
  }
}

ETUDE_INLINE std::vector<Indices> BatchPacker::pack(Indices items, const std::vector<std::int64_t>& lengths,
                                                    Rng& rng) const {
  if (options_.shuffle) {
    rng.shuffle(items);
  }
  std::vector<Indices> batches =
      shapes_.empty() ? pack_sorted(std::move(items), lengths, rng) : pack_by_shape(items, lengths);
  if (options_.shuffle) {
    rng.shuffle(batches);
  }
  return batches;
}

ETUDE_INLINE std::int64_t BatchPacker::padded_length(const Indices& batch, const LengthOf& length_of) const {
  const std::int64_t count = std::ssize(batch);
  std::int64_t longest = 0;
  for (const std::size_t index : batch) {
    longest = std::max(longest, length_of(index));
  }
  const auto shape =
      std::ranges::find_if(shapes_, [&](const BatchShape& one) { return one.length >= longest && one.count <= count; });
  if (shape != shapes_.end()) {
    return shape->length;
  }
  return shapes_.empty() ? longest : shapes_.back().length;
}

ETUDE_INLINE EpochPlan BatchPacker::plan(std::size_t count, const BatchAt& batch_at, const LengthOf& length_of) const {
  EpochPlan sums{.batches = static_cast<std::int64_t>(count)};
  std::set<std::pair<std::size_t, std::int64_t>> shapes;
  for (std::size_t i = 0; i < count; ++i) {
    const Indices batch = batch_at(i);
    const std::int64_t padded = padded_length(batch, length_of);
    sums.utterances += std::ssize(batch);
    sums.padded_frames += std::ssize(batch) * padded;
    shapes.emplace(batch.size(), padded);
    for (const std::size_t index : batch) {
      sums.frames += length_of(index);
    }
  }
  sums.shapes = std::ssize(shapes);
  return sums;
}

ETUDE_INLINE Facts BatchPacker::fingerprint() const {
  Facts facts{
      {"batch_type", std::array{"example", "length", "token"}.at(static_cast<std::size_t>(options_.batch_type))},
      {"batch_size", concat(options_.batch_size)},
      {"sort_size", concat(options_.sort_size)},
      {"shuffle", options_.shuffle ? "true" : "false"},
      {"batch_size_sample_max", concat(options_.batch_size_sample_max)},
      {"keep_oversized", options_.keep_oversized ? "true" : "false"}};
  if (options_.num_shapes > 0) {
    facts["num_shapes"] = concat(options_.num_shapes);
  }
  if (options_.length_jitter > 0) {
    facts["length_jitter"] = concat(options_.length_jitter);
  }
  return facts;
}

/// Items that do not fill a batch of their shape go into the next longer shape, so only the last batch is short.
ETUDE_INLINE std::vector<Indices> BatchPacker::pack_by_shape(const Indices& order,
                                                             const std::vector<std::int64_t>& lengths) const {
  std::vector<Indices> members(shapes_.size());
  for (const std::size_t index : order) {
    members[std::ranges::lower_bound(shapes_, lengths[index], {}, &BatchShape::length) - shapes_.begin()].push_back(
        index);
  }
  std::vector<Indices> batches;
  Indices waiting;
  for (std::size_t shape = 0; shape < shapes_.size(); ++shape) {
    waiting.insert(waiting.end(), members[shape].begin(), members[shape].end());
    auto next = waiting.begin();
    for (const std::int64_t count = shapes_[shape].count; waiting.end() - next >= count; next += count) {
      batches.emplace_back(next, next + count);
    }
    waiting.erase(waiting.begin(), next);
  }
  if (!waiting.empty()) {
    batches.push_back(waiting);
  }
  return batches;
}

ETUDE_INLINE bool BatchPacker::fits(std::int64_t count, std::int64_t longest) const {
  if (options_.batch_type == BatchType::example) {
    return count <= options_.batch_size;
  }
  return longest <= options_.batch_size / count &&
         (options_.batch_size_sample_max == 0 || count <= options_.batch_size_sample_max);
}

ETUDE_INLINE std::vector<Indices> BatchPacker::pack_sorted(Indices order, const std::vector<std::int64_t>& lengths,
                                                           Rng& rng) const {
  std::vector<double> jittered(options_.length_jitter > 0 ? lengths.size() : 0);
  for (std::size_t i = 0; i < jittered.size(); ++i) {
    jittered[i] = static_cast<double>(lengths[i]) * (1 + rng.uniform(-options_.length_jitter, options_.length_jitter));
  }
  for (std::int64_t start = 0; options_.sort_size > 0 && start < std::ssize(order);
       start += std::min(options_.sort_size, std::ssize(order))) {
    const auto first = order.begin() + start;
    std::stable_sort(first, first + std::min(options_.sort_size, std::ssize(order) - start),
                     [&](std::size_t a, std::size_t b) {
                       return jittered.empty() ? lengths[a] < lengths[b] : jittered[a] < jittered[b];
                     });
  }
  std::vector<Indices> batches;
  std::int64_t longest = 0;
  for (const std::size_t index : order) {
    longest = std::max(longest, lengths[index]);
    if (batches.empty() || !fits(std::ssize(batches.back()) + 1, longest)) {
      batches.emplace_back();
      longest = lengths[index];
    }
    batches.back().push_back(index);
  }
  return batches;
}

}  // namespace etude::detail
