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

ETUDE_INLINE std::map<std::string, std::vector<std::string>> keys_by_reason(const std::vector<Reject>& rejects) {
  std::map<std::string, std::vector<std::string>> keys;
  for (const Reject& reject : rejects) {
    keys[reject.reason].push_back(reject.key);
  }
  return keys;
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
