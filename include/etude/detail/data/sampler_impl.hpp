// The definitions for etude/data/sampler.hpp.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "etude/data/sampler.hpp"
#include "etude/detail/core/checksum.hpp"
#include "etude/detail/core/data_checksums.hpp"
#include "etude/detail/data/shapes.hpp"

namespace etude {

namespace detail {

ETUDE_INLINE SamplerOptions check(const SamplerOptions& o) {
  require_option(o.batch_size >= 1, "batch_size", o.batch_size, "at least 1");
  require_option(o.sort_size >= 0, "sort_size", o.sort_size, "0 or more");
  require_option(o.batch_size_sample_max >= 0, "batch_size_sample_max", o.batch_size_sample_max, "0 or more");
  require_option(o.num_shapes >= 0 && o.num_shapes <= 256, "num_shapes", o.num_shapes, "from 0 to 256");
  require_option(o.num_shapes == 0 || o.batch_type != BatchType::token, "num_shapes", o.num_shapes,
                 "0 for batches by token");
  require_option(o.length_jitter >= 0 && o.length_jitter < 1, "length_jitter", o.length_jitter,
                 "at least 0 and below 1");
  require_option(o.length_jitter == 0 || (o.sort_size > 0 && o.num_shapes == 0), "length_jitter", o.length_jitter,
                 "0 unless utterances are sorted, which needs a sort_size and no num_shapes");
  return o;
}

}  // namespace detail

ETUDE_INLINE BatchSampler::BatchSampler(const Manifest& manifest, const SamplerOptions& options)
    : options_(detail::check(options)), rejects_(manifest.rejects) {
  if (!std::ranges::all_of(manifest.utterances, &Utterance::has_key)) {
    content_without_paths_.emplace();
  }
  for (const Utterance& utterance : manifest.utterances) {
    if (utterance.source_len <= 0 && options.batch_type != BatchType::example) {
      throw InputError(utterance.where() + ": no \"source_len\": add it, in frames of 10 ms, or batch by example");
    }
    const bool spelt = options.batch_type == BatchType::token;
    admit(utterance.source_len + (spelt ? utterance.target_len * 6 / 5 : 0), utterance.key);
    content_.add(utterance.target).add("\n");
    if (content_without_paths_) {
      const std::string name =
          utterance.has_key ? utterance.key : std::filesystem::path(utterance.source).stem().string();
      content_without_paths_->add(name).add(detail::little_endian(lengths_.back()));
      content_without_paths_->add(utterance.target).add("\n");
    }
  }
  choose_shapes();
}

ETUDE_INLINE BatchSampler::BatchSampler(const std::vector<std::int64_t>& lengths, const SamplerOptions& options)
    : options_(detail::check(options)) {
  for (const std::int64_t length : lengths) {
    detail::require_option(length >= 0, "a length", length, "0 or more");
    admit(length, std::to_string(lengths_.size()));
  }
  choose_shapes();
}

ETUDE_INLINE std::vector<Indices> BatchSampler::batches(std::uint64_t seed, std::int64_t epoch) const {
  Rng rng(detail::derive_seed(seed, detail::Draw::order, epoch, 0));
  Indices order = kept_;
  if (options_.shuffle) {
    rng.shuffle(order);
  }
  std::vector<Indices> batches = shapes_.empty() ? pack_sorted(std::move(order), rng) : pack_by_shape(order);
  if (options_.shuffle) {
    rng.shuffle(batches);
  }
  return batches;
}

ETUDE_INLINE std::int64_t BatchSampler::padded_length(const Indices& batch) const {
  std::int64_t longest = 0;
  for (const std::size_t index : batch) {
    longest = std::max(longest, lengths_.at(index));
  }
  const auto shape = std::ranges::find_if(
      shapes_, [&](const BatchShape& one) { return one.length >= longest && one.count <= std::ssize(batch); });
  if (shape != shapes_.end()) {
    return shape->length;
  }
  return shapes_.empty() ? longest : shapes_.back().length;
}

ETUDE_INLINE EpochPlan BatchSampler::plan(std::uint64_t seed, std::int64_t epoch) const {
  EpochPlan plan;
  std::set<std::pair<std::size_t, std::int64_t>> shapes;
  for (const Indices& batch : batches(seed, epoch)) {
    ++plan.batches;
    plan.utterances += std::ssize(batch);
    plan.padded_frames += std::ssize(batch) * padded_length(batch);
    shapes.emplace(batch.size(), padded_length(batch));
    for (const std::size_t index : batch) {
      plan.frames += lengths_[index];
    }
  }
  plan.shapes = std::ssize(shapes);
  return plan;
}

ETUDE_INLINE Facts BatchSampler::fingerprint() const {
  using detail::concat;
  const std::string other = content_without_paths_ ? concat(detail::kWithoutPaths, content_without_paths_->text()) : "";
  Facts facts{
      {"utterances", concat(lengths_.size(), " (", detail::kChecksum, content_.text(), other, ")")},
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

ETUDE_INLINE void BatchSampler::choose_shapes() {
  if (options_.num_shapes == 0 || kept_.empty()) {
    return;
  }
  std::map<std::int64_t, std::int64_t> histogram;
  for (const std::size_t index : kept_) {
    ++histogram[lengths_[index]];
  }
  for (std::int64_t length : detail::best_lengths(histogram, options_.num_shapes)) {
    std::int64_t count = options_.batch_size;
    if (options_.batch_type == BatchType::length) {
      length = options_.keep_oversized ? length : std::min(length, options_.batch_size);
      count = std::max<std::int64_t>(1, count / length);
      count = options_.batch_size_sample_max > 0 ? std::min(count, options_.batch_size_sample_max) : count;
    }
    shapes_.push_back({length, count});
  }
}

/// What does not fill a batch of one shape goes into the next longer one, so only the last batch is short.
ETUDE_INLINE std::vector<Indices> BatchSampler::pack_by_shape(const Indices& order) const {
  std::vector<Indices> members(shapes_.size());
  for (const std::size_t index : order) {
    members[std::ranges::lower_bound(shapes_, lengths_[index], {}, &BatchShape::length) - shapes_.begin()].push_back(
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

ETUDE_INLINE void BatchSampler::admit(std::int64_t length, const std::string& key) {
  content_.add(key).add(detail::little_endian(length));
  if (fits(1, length) || options_.keep_oversized) {
    kept_.push_back(lengths_.size());
  } else {
    rejects_.push_back({.key = key, .reason = detail::concat("longer than batch_size ", options_.batch_size)});
  }
  lengths_.push_back(length);
}

ETUDE_INLINE bool BatchSampler::fits(std::int64_t count, std::int64_t longest) const {
  if (options_.batch_type == BatchType::example) {
    return count <= options_.batch_size;
  }
  return longest <= options_.batch_size / count &&
         (options_.batch_size_sample_max == 0 || count <= options_.batch_size_sample_max);
}

ETUDE_INLINE std::vector<Indices> BatchSampler::pack_sorted(Indices order, Rng& rng) const {
  std::vector<double> jittered(options_.length_jitter > 0 ? lengths_.size() : 0);
  for (std::size_t i = 0; i < jittered.size(); ++i) {
    jittered[i] = static_cast<double>(lengths_[i]) * (1 + rng.uniform(-options_.length_jitter, options_.length_jitter));
  }
  for (std::int64_t start = 0; options_.sort_size > 0 && start < std::ssize(order);
       start += std::min(options_.sort_size, std::ssize(order))) {
    const auto first = order.begin() + start;
    std::stable_sort(first, first + std::min(options_.sort_size, std::ssize(order) - start),
                     [&](std::size_t a, std::size_t b) {
                       return jittered.empty() ? lengths_[a] < lengths_[b] : jittered[a] < jittered[b];
                     });
  }
  std::vector<Indices> batches;
  std::int64_t longest = 0;
  for (const std::size_t index : order) {
    longest = std::max(longest, lengths_[index]);
    if (batches.empty() || !fits(std::ssize(batches.back()) + 1, longest)) {
      batches.emplace_back();
      longest = lengths_[index];
    }
    batches.back().push_back(index);
  }
  return batches;
}

}  // namespace etude
