// What the writer of one format reports on one served file.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "etude/serving/conversion_report.hpp"

namespace etude::detail {

struct Placement {
  /// `TunedWeight::name` of each weight that the file holds, changed or not. The changed ones have been written.
  std::set<std::string> found{};
  std::vector<ReplacedTensor> replaced{};
};

}  // namespace etude::detail
