// What can be known about the data before training, and is therefore said then.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "etude/core/batch_note.hpp"
#include "etude/core/checksum.hpp"
#include "etude/core/error.hpp"
#include "etude/core/report.hpp"
#include "etude/core/state.hpp"
#include "etude/loop/cursor.hpp"
#include "etude/loop/mail.hpp"

namespace etude::detail {

/// Stands in for validation data that was not given.
struct NoData {};

struct DataFacts {
  std::string name{};  // "training" or "validation"
  bool given = false;
  std::optional<std::int64_t> batches{};
  std::vector<Reject> rejects{};
  Facts fingerprint{};
  Dealing dealing = Dealing::in_turn;

  /// The facts of all ranks' data. All ranks ask together.
  DataFacts pooled(const World& world) const {
    if (dealing == Dealing::unsaid && world.size() > 1) {
      throw InputError(
          concat("with several ranks, say whose batches the ", name, " data gives: pass ",
                 "etude::per_rank(source) if each rank has its own, or etude::strided(source) if all have the same"));
    }
    nlohmann::json own{{"fingerprint", fingerprint}, {"rejects", nlohmann::json::array()}};
    for (std::size_t i = 0; i < rejects.size() && dealing == Dealing::per_rank; ++i) {
      own["rejects"].push_back(nlohmann::json::array({rejects[i].key, rejects[i].reason}));
    }
    const std::vector<nlohmann::json> all = gather(world, Topic::start, own);
    if (dealing != Dealing::per_rank) {
      return *this;
    }
    DataFacts facts{.name = name, .given = given, .dealing = dealing};
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      facts.fingerprint[concat("share of rank ", rank)] = all[rank].at("fingerprint").dump();
      for (const nlohmann::json& reject : all[rank].at("rejects")) {
        facts.rejects.push_back({.key = reject[0], .reason = reject[1]});
      }
    }
    return facts;
  }

  void announce(Mail& mail) const {
    for (const Notice& notice : notices()) {
      mail.announce(notice);
    }
  }

  /// One notice for each reason.
  std::vector<Notice> notices() const {
    std::vector<Notice> notices;
    for (const auto& [reason, keys] : keys_by_reason(rejects)) {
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

template <class Given>
DataFacts facts_of(const std::string& name, Given& given) {
  if constexpr (std::same_as<std::remove_const_t<Given>, NoData>) {
    return {.name = name};
  } else {
    auto& source = source_of(given);
    DataFacts facts{.name = name,
                    .given = true,
                    .batches = size_of(source),
                    .rejects = rejects_of(source),
                    .fingerprint = fingerprint_of(source),
                    .dealing = dealing_of(given)};
    // A source with set_epoch may not know its size before the first call.
    const bool known = !facts.rejects.empty() || !requires { source.set_epoch(0); };
    if (facts.batches == 0 && known && facts.dealing != Dealing::per_rank) {
      facts.refuse_as_empty();
    }
    return facts;
  }
}

}  // namespace etude::detail
