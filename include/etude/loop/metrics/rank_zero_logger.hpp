// Brings reports and notices to the reporters, which only rank 0 runs.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "etude/loop/bind/hooks.hpp"
#include "etude/policy/communicator.hpp"

namespace etude::detail {

class RankZeroLogger {
 public:
  RankZeroLogger(const World& world, const Hooks& hooks) : communicator_(world), hooks_(hooks) {}

  /// For figures that cover all ranks.
  void report(const Report& report) const {
    if (communicator_.rank() == 0) {
      hooks_.on_report(report);
    }
  }

  /// For a notice that all ranks have alike.
  void notify(const Notice& notice) {
    if (held_ && communicator_.rank() == 0) {
      held_->push_back(notice);
    } else if (communicator_.rank() == 0) {
      hooks_.on_notice(notice);
    }
  }

  void warn(std::string message) { notify({.kind = NoticeKind::warning, .message = std::move(message)}); }

  void notify_all(const std::vector<Notice>& notices) {
    for (const Notice& notice : notices) {
      notify(notice);
    }
  }

  /// For a notice that may be this rank's alone. The next `all_gather_object` takes it to rank 0, which drops repeats.
  void notify_from_rank(const Notice& notice) {
    notify(notice);
    if (communicator_.rank() > 0) {
      outbox_.push_back(nlohmann::json::array({notice.kind, notice.message, notice.keys}));
    } else if (communicator_.size() > 1) {
      seen_.insert(notice.message);
    }
  }

  /// Keeps notices back until `release`, for reporters that have not begun.
  void hold() { held_.emplace(); }

  void release() { notify_all(std::exchange(held_, std::nullopt).value()); }

  /// Collective. `Communicator::all_gather_object`, with the ranks' notices carried along.
  std::vector<nlohmann::json> all_gather_object(nlohmann::json own, Topic topic) {
    std::vector<nlohmann::json> all =
        communicator_.all_gather_object(nlohmann::json::array({std::move(own), std::exchange(outbox_, {})}), topic);
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      for (const nlohmann::json& notice : all[rank][1]) {
        if (const std::string message = notice[1]; seen_.insert(message).second) {
          notify({.kind = notice[0], .message = concat("rank ", rank, ": ", message), .keys = notice[2]});
        }
      }
      all[rank] = nlohmann::json(std::move(all[rank][0]));
    }
    seen_.clear();
    return all;
  }

 private:
  Communicator communicator_;
  const Hooks& hooks_;
  std::optional<std::vector<Notice>> held_;
  nlohmann::json outbox_;
  std::set<std::string> seen_;
};

}  // namespace etude::detail
