// How a data source's batches are shared among several ranks.
#pragma once

#include <cstdint>
#include <utility>

namespace etude {
namespace detail {

enum class DataSharding : std::uint8_t {
  unspecified,  ///< the source is the list for all ranks, but cannot skip ahead, so the user has to choose
  round_robin,  ///< rank r takes batches r, r + ranks, ...
  per_rank,     ///< each rank takes all of its own source
};

/// It refers to a source that was given by name, and owns one that was not.
template <class Source>
struct ShardedSource {
  Source sharded_source;
  DataSharding sharding;
};

}  // namespace detail

/// Says that this rank's source has batches of its own, which no other rank has.
template <class Source>
detail::ShardedSource<Source> per_rank(Source&& source) {
  return {std::forward<Source>(source), detail::DataSharding::per_rank};
}

/// Says that every rank's source gives the same batches. Each rank goes through all of them, and trains on its share.
template <class Source>
detail::ShardedSource<Source> strided(Source&& source) {
  return {std::forward<Source>(source), detail::DataSharding::round_robin};
}

}  // namespace etude
