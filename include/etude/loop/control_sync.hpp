// What the ranks decide together between updates: whether to go on, to save, or to stop.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "etude/loop/metrics/rank_zero_logger.hpp"

namespace etude::detail {

/// A request on any rank applies to all ranks, from the next `all_gather` on.
class ControlSync {
 public:
  enum Request : std::uint8_t {
    kStop = 1,
    kSave = 2,
    kPreempt = 4,
    kCompareWeights = 8,
    kAgreeOnKernels = 16,
    kCancel = 32
  };

  ControlSync(RankZeroLogger& logger, bool stop_with_shortest)
      : logger_(logger), stop_with_shortest_(stop_with_shortest) {}

  void request(Request request) { own_ |= request; }

  /// Whether this rank has another batch in the epoch.
  void set_has_data(bool has_data) { has_data_ = has_data; }

  /// Collective. Each rank's `payload` comes back, which saves the metrics an exchange of their own.
  std::vector<nlohmann::json> all_gather(nlohmann::json payload) {
    std::vector<nlohmann::json> all = logger_.all_gather_object(
        nlohmann::json::array({std::exchange(own_, 0), has_data_, std::move(payload)}), Topic::control);
    with_data_.clear();
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      requested_ |= all[rank][0].get<unsigned>();
      if (all[rank][1].get<bool>()) {
        with_data_.push_back(static_cast<int>(rank));
      }
      all[rank] = nlohmann::json(std::move(all[rank][2]));
    }
    epoch_goes_on_ = stop_with_shortest_ ? with_data_.size() == all.size() : !with_data_.empty();
    return all;
  }

  bool epoch_goes_on() const { return epoch_goes_on_; }
  int first_rank_with_data() const { return with_data_.empty() ? 0 : with_data_.front(); }

  /// Whether any rank has made this request since it was last taken.
  bool take(Request request) { return (std::exchange(requested_, requested_ & ~unsigned{request}) & request) != 0; }

 private:
  RankZeroLogger& logger_;
  bool stop_with_shortest_;
  unsigned own_ = 0;
  bool has_data_ = false;
  unsigned requested_ = 0;
  bool epoch_goes_on_ = false;
  std::vector<int> with_data_;
};

}  // namespace etude::detail
