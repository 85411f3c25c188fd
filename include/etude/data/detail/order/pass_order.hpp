// The order of one pass through a corpus.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include "etude/core/random.hpp"
#include "etude/data/detail/index/index_file.hpp"

namespace etude::detail {

/// A random permutation that takes no memory: a Feistel network, applied again while the result is out of range.
class Permutation {
 public:
  Permutation(std::uint64_t size, std::uint64_t seed)
      : size_(size), half_bits_(std::max<unsigned>(2, (std::bit_width(size - 1) + 1) / 2)), seed_(seed) {}

  std::uint64_t operator()(std::uint64_t place) const {
    const std::uint64_t mask = (std::uint64_t{1} << half_bits_) - 1;
    do {
      std::uint64_t left = place >> half_bits_;
      std::uint64_t right = place & mask;
      for (std::uint64_t round = 0; round < 4; ++round) {
        left = std::exchange(right, left ^ (Rng(seed_ + (right * 4) + round).bits() & mask));
      }
      place = (left << half_bits_) | right;
    } while (place >= size_);
    return place;
  }

 private:
  std::uint64_t size_;
  unsigned half_bits_;
  std::uint64_t seed_;
};

/// Separate files are read in any order. Shards are shuffled and taken in groups, and within a group, runs of
/// neighbours are shuffled. So reading stays among a few shards at a time, and goes on for a while wherever it starts.
class PassOrder {
 public:
  /// Without a seed, the order is the index's own.
  PassOrder(const IndexFile& index, std::optional<std::uint64_t> seed, std::int64_t open_shards) {
    if (seed && index.summary().has_shards) {
      shuffle_runs(index, Rng(*seed), open_shards);
      return;
    }
    runs_ = {{0, index.table().size()}};
    if (seed) {
      permutation_.emplace(index.table().size(), *seed);
    }
  }

  /// Calls `visit` with the utterances at places `from` to `to` of the pass, while it gives true.
  template <class Visit>
  void walk(std::uint64_t from, std::uint64_t to, const Visit& visit) const {
    auto run = std::ranges::upper_bound(runs_, from, {}, &Run::end_place);
    for (std::uint64_t place = from; place < to; ++place) {
      if (place == run->end_place) {
        ++run;
      }
      const std::uint64_t index = run->first + place - (run == runs_.begin() ? 0 : (run - 1)->end_place);
      if (!visit(permutation_ ? (*permutation_)(index) : index)) {
        return;
      }
    }
  }

 private:
  /// Changing it changes the order of every run on shards.
  static constexpr std::uint64_t kRunLength = 64;

  struct Run {
    std::uint64_t first;
    /// Its length, until the runs are in order; then the place in the pass at which it ends.
    std::uint64_t end_place;
  };

  void shuffle_runs(const IndexFile& index, Rng rng, std::uint64_t open_shards) {
    std::vector<std::size_t> shards(index.summary().parts.size());
    std::iota(shards.begin(), shards.end(), 0);
    rng.shuffle(shards);
    const std::size_t groups = ((shards.size() - 1) / open_shards) + 1;
    for (std::size_t group = 0; group < groups; ++group) {
      std::vector<Run> runs;
      for (std::size_t i = group * shards.size() / groups; i < (group + 1) * shards.size() / groups; ++i) {
        const std::uint64_t end = index.end_of(shards[i]);
        for (std::uint64_t first = index.summary().parts[shards[i]].first; first < end; first += kRunLength) {
          runs.push_back({first, std::min(kRunLength, end - first)});
        }
      }
      rng.shuffle(runs);
      for (const Run& run : runs) {
        runs_.push_back({run.first, run.end_place + (runs_.empty() ? 0 : runs_.back().end_place)});
      }
    }
  }

  std::optional<Permutation> permutation_;
  std::vector<Run> runs_;
};

}  // namespace etude::detail
