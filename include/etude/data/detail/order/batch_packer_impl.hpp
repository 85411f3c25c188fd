// The definitions for etude/data/detail/order/batch_packer.hpp.
#pragma once

#include <algorithm>
#include <array>

#include "etude/data/detail/order/batch_packer.hpp"
#include "etude/data/detail/order/shapes.hpp"

namespace etude::detail {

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

ETUDE_INLINE std::int64_t BatchPacker::padded_length(std::int64_t longest, std::int64_t count) const {
  const auto shape =
      std::ranges::find_if(shapes_, [&](const BatchShape& one) { return one.length >= longest && one.count <= count; });
  if (shape != shapes_.end()) {
    return shape->length;
  }
  return shapes_.empty() ? longest : shapes_.back().length;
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
