// What the writer of one format reports on one served file.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "etude/serving/conversion_report.hpp"

namespace etude::detail {

struct Placement {
  /// `TunedWeight::name` of each weight that the file holds, changed or not. The changed ones have been written.
  std::set<std::string> found{};
  std::vector<ReplacedTensor> replaced{};
  /// The file's matrices that hold no weight's starting values: their names by their numbers of elements.
  std::multimap<std::int64_t, std::string> unmatched{};
};

}  // namespace etude::detail
