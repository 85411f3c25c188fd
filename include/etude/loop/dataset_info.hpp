// Checks the data sources before training, and tells what they have left out.
#pragma once

#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <vector>

#include "etude/loop/bind/data_source.hpp"
#include "etude/loop/resume/packing.hpp"
#include "etude/policy/communicator.hpp"

namespace etude::detail {

/// One notice for each reason for which utterances were left out.
inline std::vector<Notice> notices_of(const DatasetInfo& info) {
  std::vector<Notice> notices;
  for (const auto& [reason, group] : group_by_reason(info.rejects)) {
    notices.push_back({.kind = NoticeKind::rejected,
                       .message = concat("left ", group.count, group.count == 1 ? " utterance" : " utterances",
                                         " out of ", info.label, " (", reason, "): ", group.listed()),
                       .keys = group.keys});
  }
  return notices;
}

/// Collective. What is known of a source, and of the other ranks' sources too where each rank has its own.
inline DatasetInfo all_gather_info(const DataSource& source, const std::string& label,
                                   const Communicator& communicator) {
  DatasetInfo info = source.describe();
  info.label = source.name ? concat(label, " '", *source.name, "'") : label;
  const bool per_rank = info.sharding == DataSharding::per_rank;
  if (info.empty && !per_rank) {
    std::string message = info.label + " has no batches: check its source and its filters";
    for (const Notice& notice : notices_of(info)) {
      message += "; " + notice.message;
    }
    throw InputError(message);
  }
  if (info.sharding == DataSharding::unspecified && communicator.size() > 1) {
    throw InputError(
        concat("with several ranks, say whose batches ", info.label, " gives: pass ",
               "etude::per_rank(source) if each rank has its own, or etude::strided(source) if all have the same"));
  }
  nlohmann::json own{{"fingerprint", info.fingerprint}};
  if (per_rank) {
    own["rejects"] = pack(info.rejects);
    own["unreadable"] = pack(info.unreadable);
  }
  const std::vector<nlohmann::json> all = communicator.all_gather_object(own, Topic::start);
  if (per_rank) {
    info = {.label = info.label, .sharding = info.sharding};
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      info.fingerprint[concat("share of rank ", rank)] = all[rank].at("fingerprint").dump();
      for (const auto& [name, list] : {std::pair{"rejects", &info.rejects}, {"unreadable", &info.unreadable}}) {
        for (const nlohmann::json& reject : all[rank].at(name)) {
          unpack(reject, list->emplace_back());
        }
      }
    }
  }
  return info;
}

/// Collective. The same for the training data, which may need to know how many batches an update takes.
inline DatasetInfo all_gather_training_info(const DataSource& source, std::int64_t accum_grad,
                                            const Communicator& communicator) {
  if (source.set_batches_per_update) {
    const bool per_rank = source.describe().sharding == DataSharding::per_rank;
    source.set_batches_per_update(accum_grad * (per_rank ? 1 : communicator.size()));
  }
  return all_gather_info(source, "the training data", communicator);
}

/// Collective. The same for each validation set.
inline std::vector<DatasetInfo> all_gather_info(const std::vector<DataSource>& sets, const Communicator& communicator) {
  std::set<std::string> names;
  nlohmann::json own = nlohmann::json::array();
  for (const DataSource& set : sets) {
    if (set.name &&
        (set.name->empty() || set.name->find('/') != std::string::npos || !names.insert(*set.name).second)) {
      throw InputError("a validation set is named '" + *set.name + "': give each a name of its own, without a slash");
    }
    own.push_back(set.name.value_or("one without a name"));
  }
  if (const nlohmann::json first = communicator.broadcast_object(own, Topic::start); first != own) {
    throw InputError(concat("the ranks differ: the validation sets are ", first.dump(), " on rank 0 and ", own.dump(),
                            " on rank ", communicator.rank(), ". Start them with the same program, options and data"));
  }
  std::vector<DatasetInfo> all;
  all.reserve(sets.size());
  for (const DataSource& set : sets) {
    all.push_back(all_gather_info(set, "the validation data", communicator));
  }
  return all;
}

}  // namespace etude::detail
