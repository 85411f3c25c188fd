// Figures that are worked out from rejects and from reports.
#pragma once

#include <algorithm>

#include "etude/core/report.hpp"

namespace etude::detail {

/// The rejects that have one reason.
struct RejectGroup {
  std::vector<std::string> keys{};
  std::int64_t count = 0;

  /// "a, b, c, d, e and 7 more"
  std::string listed() const {
    const std::int64_t shown = std::min<std::int64_t>(5, std::ssize(keys));
    return list_of({keys.begin(), keys.begin() + shown}) +
           (count > shown ? concat(" and ", count - shown, " more") : "");
  }
};

inline std::map<std::string, RejectGroup> group_by_reason(const std::vector<Reject>& rejects) {
  std::map<std::string, RejectGroup> groups;
  for (const Reject& reject : rejects) {
    RejectGroup& group = groups[reject.reason];
    group.keys.push_back(reject.key);
    group.count += reject.count;
  }
  return groups;
}

inline std::int64_t count_of(const std::vector<Reject>& rejects) {
  std::int64_t count = 0;
  for (const Reject& reject : rejects) {
    count += reject.count;
  }
  return count;
}

inline double padding_share(std::int64_t frames, std::int64_t padded_frames) {
  return padded_frames > 0 ? 1 - (static_cast<double>(frames) / static_cast<double>(padded_frames)) : 0;
}

/// The validation metric that `user` relies on. Throws an error that lists the metrics, if none has that name.
inline double metric_for(const std::string& user, const Metrics& metrics, const std::string& name) {
  const auto found = metrics.find(name);
  if (found == metrics.end()) {
    throw InputError(
        concat(user, " watches '", name, "', which validation does not report: ", suggest(name, names_of(metrics))));
  }
  return found->second;
}

}  // namespace etude::detail
