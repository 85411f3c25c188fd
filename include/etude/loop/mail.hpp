// Brings reports and notices to the reporters, which only rank 0 runs.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/agreement.hpp"
#include "etude/loop/hooks.hpp"

namespace etude::detail {

class Mail {
 public:
  Mail(World world, const Hooks& hooks)
      : world_(std::move(world)), on_report_(hooks.on_report), on_notice_(hooks.on_notice) {}

  /// For figures that cover all ranks.
  void publish(const Report& report) const {
    if (world_.rank() == 0) {
      on_report_(report);
    }
  }

  /// For what all ranks know alike.
  void announce(const Notice& notice) {
    if (world_.rank() == 0) {
      held_ ? held_->push_back(notice) : on_notice_(notice);
    }
  }

  /// For what may be this rank's alone. Another rank's reaches rank 0 with the next `gather`, unless it is a repeat.
  void tell(const Notice& notice) {
    announce(notice);
    if (world_.size() > 1) {
      world_.rank() == 0 ? void(heard_.insert(notice.message))
                         : outbox_.push_back(nlohmann::json::array({notice.kind, notice.message, notice.keys}));
    }
  }

  /// Keeps notices back until `release`, for reporters that have not begun.
  void hold() { held_.emplace(); }

  void release() {
    const std::vector<Notice> held = std::exchange(held_, std::nullopt).value();
    for (const Notice& notice : held) {
      announce(notice);
    }
  }

  /// An exchange that carries the notices too.
  std::vector<nlohmann::json> gather(Topic topic, nlohmann::json own = {}) {
    std::vector<nlohmann::json> all =
        detail::gather(world_, topic, nlohmann::json::array({std::move(own), std::exchange(outbox_, {})}));
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      for (const nlohmann::json& notice : all[rank][1]) {
        if (const std::string message = notice[1]; heard_.insert(message).second) {
          announce({.kind = notice[0], .message = concat("rank ", rank, ": ", message), .keys = notice[2]});
        }
      }
      all[rank] = nlohmann::json(std::move(all[rank][0]));
    }
    heard_.clear();
    return all;
  }

 private:
  World world_;
  Hook<const Report&> on_report_;
  Hook<const Notice&> on_notice_;
  std::optional<std::vector<Notice>> held_;
  nlohmann::json outbox_;
  std::set<std::string> heard_;
};

}  // namespace etude::detail
