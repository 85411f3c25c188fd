// The batches that are left when an epoch stops with the shortest rank.
#pragma once

#include <cstdint>
#include <vector>

#include "etude/core/batch_note.hpp"
#include "etude/loop/mail.hpp"

namespace etude::detail {

/// Tells what the ranks had left when the shortest ended the epoch, and gives the number of utterances.
inline std::int64_t report_dropped(Mail& mail, const std::vector<BatchNote>& left, std::int64_t epoch) {
  nlohmann::json own = nlohmann::json::array();
  for (const BatchNote& note : left) {
    own.push_back(nlohmann::json::array({note.utterances.value_or(1), note.keys}));
  }
  Notice notice{.kind = NoticeKind::rejected};
  std::int64_t batches = 0;
  std::int64_t utterances = 0;
  for (const nlohmann::json& theirs : mail.gather(Topic::batch, own)) {
    for (const nlohmann::json& batch : theirs) {
      ++batches;
      utterances += batch[0].get<std::int64_t>();
      notice.keys.insert(notice.keys.end(), batch[1].begin(), batch[1].end());
    }
  }
  if (batches > 0) {
    notice.message = concat("epoch ", epoch, " stopped with the shortest rank, and dropped ", batches, " batches (",
                            utterances, " utterances)");
    mail.announce(notice);
  }
  return utterances;
}

}  // namespace etude::detail
