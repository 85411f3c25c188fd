// The wrapper that `per_rank` and `strided` make.
#pragma once

#include <cstdint>

namespace etude::detail {

enum class DataSharding : std::uint8_t {
  unspecified,  ///< the source is the list for all ranks, but cannot skip ahead, so the user has to choose
  round_robin,  ///< rank r takes batches r, r + ranks, ...
  per_rank,     ///< each rank takes all of its own source
};

/// Refers to a source that was given as a variable, and owns a temporary source.
template <class Source>
struct ShardedSource {
  Source sharded_source;
  DataSharding sharding;
};

}  // namespace etude::detail
