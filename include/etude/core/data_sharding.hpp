// How a data source's batches are shared among several ranks.
#pragma once

#include <utility>

#include "etude/core/detail/sharded_source.hpp"

namespace etude {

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
