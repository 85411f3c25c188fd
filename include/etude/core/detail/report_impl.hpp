// The definitions for etude/core/report.hpp.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "etude/core/report.hpp"

namespace etude {

ETUDE_INLINE std::string to_string(Status status) {
  return std::vector{"finished", "early_stopped", "preempted"}.at(static_cast<std::size_t>(status));
}

ETUDE_INLINE std::string to_string(Span span) {
  return std::vector{"train", "epoch", "valid"}.at(static_cast<std::size_t>(span));
}

ETUDE_INLINE std::string to_string(NoticeKind kind) {
  return std::vector{"info", "warning", "skipped", "rejected"}.at(static_cast<std::size_t>(kind));
}

namespace detail {

ETUDE_INLINE std::string RejectGroup::listed() const {
  const std::int64_t shown = std::min<std::int64_t>(5, std::ssize(keys));
  return list_of({keys.begin(), keys.begin() + shown}) + (count > shown ? concat(" and ", count - shown, " more") : "");
}

ETUDE_INLINE std::map<std::string, RejectGroup> group_by_reason(const std::vector<Reject>& rejects) {
  std::map<std::string, RejectGroup> groups;
  for (const Reject& reject : rejects) {
    RejectGroup& group = groups[reject.reason];
    group.keys.push_back(reject.key);
    group.count += reject.count;
  }
  return groups;
}

ETUDE_INLINE std::int64_t count_of(const std::vector<Reject>& rejects) {
  std::int64_t count = 0;
  for (const Reject& reject : rejects) {
    count += reject.count;
  }
  return count;
}

ETUDE_INLINE double padding_share(std::int64_t frames, std::int64_t padded_frames) {
  return padded_frames > 0 ? 1 - (static_cast<double>(frames) / static_cast<double>(padded_frames)) : 0;
}

ETUDE_INLINE double metric_for(const std::string& user, const Metrics& metrics, const std::string& name) {
  const auto found = metrics.find(name);
  if (found == metrics.end()) {
    throw InputError(
        concat(user, " watches '", name, "', which validation does not report: ", suggest(name, names_of(metrics))));
  }
  return found->second;
}

}  // namespace detail
}  // namespace etude
