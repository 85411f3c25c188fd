// The utterances that a run has had to go on without.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "etude/loop/metrics/rank_zero_logger.hpp"

namespace etude::detail {

/// Each utterance counts once, however many epochs meet it.
class UnreadableUtterances {
 public:
  UnreadableUtterances(std::int64_t limit, std::set<std::string>& keys, RankZeroLogger& logger)
      : limit_(limit), keys_(keys), logger_(logger) {}

  /// Where no unreadable utterance is allowed, the rank that meets such an utterance fails before it trains on the rest
  /// of that batch.
  void require_allowed(const std::vector<Reject>& found) const {
    if (limit_ == 0 && !found.empty()) {
      refuse(found.front(), "mend it, or set max_unreadable to go on without such utterances");
    }
  }

  /// All ranks make the same calls.
  void add(const std::vector<Reject>& found) const {
    for (const Reject& reject : found) {
      if (keys_.insert(reject.key).second) {
        require_within_limit(reject);
        tell(reject);
      }
    }
  }

  /// Adds the unreadable utterances that a source found when it was opened. There may be many, so most share one
  /// notice.
  void add_known(std::vector<Reject> found) const {
    constexpr std::size_t told_singly = 10;
    std::erase_if(found, [&](const Reject& reject) { return !keys_.insert(reject.key).second; });
    Notice rest{.kind = NoticeKind::rejected};
    for (std::size_t i = 0; i < found.size(); ++i) {
      require_within_limit(found[i]);
      if (i < told_singly) {
        tell(found[i]);
      } else {
        rest.keys.push_back(found[i].key);
      }
    }
    if (!rest.keys.empty()) {
      rest.message =
          concat("going on without ", rest.keys.size(), " more that are unreadable: ", list_of(rest.keys, 5));
      logger_.notify(rest);
    }
  }

 private:
  void require_within_limit(const Reject& reject) const {
    if (std::ssize(keys_) > limit_) {
      refuse(reject,
             concat("that makes ", keys_.size(), ", and max_unreadable is ", limit_, ": mend them, or raise it"));
    }
  }

  void tell(const Reject& reject) const {
    logger_.notify({.kind = NoticeKind::rejected,
                    .message = concat("going on without '", reject.key, "', which is unreadable: ", reject.reason),
                    .keys = {reject.key}});
  }

  [[noreturn]] static void refuse(const Reject& reject, const std::string& fix) {
    throw InputError(concat("'", reject.key, "' is unreadable (", reject.reason, "); ", fix));
  }

  std::int64_t limit_;
  std::set<std::string>& keys_;
  RankZeroLogger& logger_;
};

}  // namespace etude::detail
