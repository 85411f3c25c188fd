// The sizes that an exported model takes.
#pragma once

#include <cstdint>
#include <limits>

namespace etude {

/// The sizes that one dimension of an input may have, both ends included.
struct SizeRange {
  /// The smallest size.
  std::int64_t low = 0;
  /// The largest size.
  std::int64_t high = std::numeric_limits<std::int64_t>::max();
};

}  // namespace etude
