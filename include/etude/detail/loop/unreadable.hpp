// The utterances that a run has had to go on without.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "etude/detail/loop/rank_zero_logger.hpp"

namespace etude::detail {

/// Each counts once, however many epochs meet it.
class UnreadableUtterances {
 public:
  UnreadableUtterances(std::int64_t limit, std::set<std::string>& keys, RankZeroLogger& logger)
      : limit_(limit), keys_(keys), logger_(logger) {}

  /// Where none is allowed, the rank that meets one fails before it trains on the rest of that batch.
  void require_allowed(const std::vector<Reject>& found) const {
    if (limit_ == 0 && !found.empty()) {
      refuse(found.front(), "mend it, or set max_unreadable to go on without such utterances");
    }
  }

  /// All ranks make the same calls.
  void add(const std::vector<Reject>& found) const {
    for (const Reject& reject : found) {
      if (!keys_.insert(reject.key).second) {
        continue;
      }
      if (std::ssize(keys_) > limit_) {
        refuse(reject,
               concat("that makes ", keys_.size(), ", and max_unreadable is ", limit_, ": mend them, or raise it"));
      }
      logger_.notify({.kind = NoticeKind::rejected,
                      .message = concat("going on without '", reject.key, "', which is unreadable: ", reject.reason),
                      .keys = {reject.key}});
    }
  }

 private:
  [[noreturn]] static void refuse(const Reject& reject, const std::string& fix) {
    throw InputError(concat("the utterance '", reject.key, "' is unreadable (", reject.reason, "); ", fix));
  }

  std::int64_t limit_;
  std::set<std::string>& keys_;
  RankZeroLogger& logger_;
};

}  // namespace etude::detail
