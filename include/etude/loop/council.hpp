// What the ranks decide between updates: whether to go on, to save, or to stop.
#pragma once

#include <algorithm>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "etude/loop/mail.hpp"

namespace etude::detail {

/// One rank's wish is enough, and counts from the next meeting on.
class Council {
 public:
  enum Wish : std::uint8_t { kMore = 1, kStop = 2, kSave = 4, kPreempt = 8 };

  Council(Mail& mail, bool stop_with_shortest) : mail_(mail), stop_with_shortest_(stop_with_shortest) {}

  void wish(Wish wish) { own_ |= wish; }
  /// Whether this rank has another batch.
  void set_more(bool more) { own_ = more ? own_ | kMore : own_ & ~unsigned{kMore}; }

  /// Each rank's `enclosure` comes back, which saves an exchange.
  std::vector<nlohmann::json> meet(nlohmann::json enclosure) {
    std::vector<nlohmann::json> all = mail_.gather(Topic::next, nlohmann::json::array({own_, std::move(enclosure)}));
    own_ &= kMore;
    with_data_.clear();
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      const auto wishes = all[rank][0].get<unsigned>();
      decided_ |= wishes;
      if ((wishes & kMore) != 0) {
        with_data_.push_back(static_cast<int>(rank));
      }
      all[rank] = nlohmann::json(std::move(all[rank][1]));
    }
    more_ = stop_with_shortest_ ? with_data_.size() == all.size() : !with_data_.empty();
    return all;
  }

  /// Whether the epoch goes on.
  bool more() const { return more_; }
  int first_with_data() const { return with_data_.empty() ? 0 : with_data_.front(); }

  /// Whether that was decided since it was last taken.
  bool take(Wish wish) { return (std::exchange(decided_, decided_ & ~unsigned{wish}) & wish) != 0; }

 private:
  Mail& mail_;
  bool stop_with_shortest_;
  unsigned own_ = 0;
  unsigned decided_ = 0;
  bool more_ = false;
  std::vector<int> with_data_;
};

}  // namespace etude::detail
