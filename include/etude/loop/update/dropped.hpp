// The batches that are left when an epoch stops with the shortest rank.
#pragma once

#include <cstdint>
#include <vector>

#include "etude/core/detail/batch_info.hpp"
#include "etude/loop/metrics/rank_zero_logger.hpp"

namespace etude::detail {

/// Collective. Tells what the ranks had left when the shortest ended the epoch, and gives the number of utterances.
inline std::int64_t report_dropped(RankZeroLogger& logger, const std::vector<BatchInfo>& left, std::int64_t epoch) {
  nlohmann::json own = nlohmann::json::array();
  for (const BatchInfo& info : left) {
    own.push_back(nlohmann::json::array({info.utterances.value_or(1), info.keys}));
  }
  Notice notice{.kind = NoticeKind::rejected};
  std::int64_t batches = 0;
  std::int64_t utterances = 0;
  for (const nlohmann::json& theirs : logger.all_gather_object(own, Topic::batch)) {
    for (const nlohmann::json& batch : theirs) {
      ++batches;
      utterances += batch[0].get<std::int64_t>();
      notice.keys.insert(notice.keys.end(), batch[1].begin(), batch[1].end());
    }
  }
  if (batches > 0) {
    notice.message = concat("epoch ", epoch, " stopped with the shortest rank, and dropped ", batches, " batches (",
                            utterances, " utterances)");
    logger.notify(notice);
  }
  return utterances;
}

}  // namespace etude::detail
