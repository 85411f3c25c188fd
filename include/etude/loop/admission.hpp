// What can be known about the data before training, and is therefore said then.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "etude/core/batch.hpp"
#include "etude/core/checksum.hpp"
#include "etude/core/error.hpp"
#include "etude/core/report.hpp"
#include "etude/core/state.hpp"
#include "etude/loop/cursor.hpp"

namespace etude::detail {

/// Stands in for validation data that was not given.
struct NoData {};

struct DataFacts {
  std::string name{};  // "training" or "validation"
  bool given = false;
  std::optional<std::int64_t> batches{};
  std::vector<Reject> rejects{};
  Facts fingerprint{};

  /// One notice for each reason.
  std::vector<Notice> notices() const {
    std::map<std::string, std::vector<std::string>> keys_by_reason;
    for (const Reject& reject : rejects) {
      keys_by_reason[reject.reason].push_back(reject.key);
    }
    std::vector<Notice> notices;
    notices.reserve(keys_by_reason.size());
    for (const auto& [reason, keys] : keys_by_reason) {
      notices.push_back({.kind = NoticeKind::rejected,
                         .message = concat("left ", keys.size(), keys.size() == 1 ? " utterance" : " utterances",
                                           " out of the ", name, " data (", reason, "): ", list_of(keys, 5)),
                         .keys = keys});
    }
    return notices;
  }

  [[noreturn]] void refuse_as_empty() const {
    std::string message = concat("the ", name, " data has no batches: check its source and its filters");
    for (const Notice& notice : notices()) {
      message += "; " + notice.message;
    }
    throw InputError(message);
  }
};

/// As much as can be known of a source without drawing a batch from it.
template <class Source>
Facts fingerprint_of(Source& source) {
  if constexpr (requires { Facts(source.fingerprint()); }) {
    return source.fingerprint();
  } else if constexpr (requires { source.set_epoch(0); }) {
    return {};
  } else if constexpr (std::ranges::contiguous_range<Source>) {
    Checksum content;
    for (const auto& batch : source) {
      const BatchNote note = note_of(batch, 0);
      content.add(little_endian(note.utterances.value_or(0)));
      for (const std::string& key : note.keys) {
        content.add(key);
      }
      for (const Shape& shape : note.shapes) {
        content.add(concat(at::IntArrayRef(shape)));
      }
    }
    return {{"batches", concat(std::size(source), " (checksum ", content.text(), ")")}};
  } else {
    return {{"batches", size_of(source) ? concat(*size_of(source)) : "uncounted"}};
  }
}

template <class Source>
DataFacts facts_of(const std::string& name, Source& source) {
  if constexpr (std::same_as<std::remove_const_t<Source>, NoData>) {
    return {.name = name};
  } else {
    DataFacts facts{.name = name,
                    .given = true,
                    .batches = size_of(source),
                    .rejects = rejects_of(source),
                    .fingerprint = fingerprint_of(source)};
    // A source with set_epoch may not know its size before the first call.
    if (facts.batches == 0 && (!facts.rejects.empty() || !requires { source.set_epoch(0); })) {
      facts.refuse_as_empty();
    }
    return facts;
  }
}

}  // namespace etude::detail
