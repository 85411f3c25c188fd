// Checks and describes the data sources: their fingerprints, and the utterances that are left out.
#pragma once

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "etude/core/detail/data_checksums.hpp"
#include "etude/loop/bind/data_source.hpp"
#include "etude/loop/metrics/rank_zero_logger.hpp"
#include "etude/loop/resume/packing.hpp"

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

/// Collective. Reports the batches that the ranks had left when the shortest rank ended the epoch, and gives the number
/// of utterances.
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

/// The key of one rank's fingerprint, within the fingerprint of `per_rank` data.
inline std::string share_key(std::size_t rank) { return concat("share of rank ", rank); }

/// Collective. Describes a source. For `per_rank` data, the description covers all ranks' sources.
inline DatasetInfo all_gather_info(const DataSource& source, const std::string& label,
                                   const Communicator& communicator) {
  DatasetInfo info = source.describe();
  info.label = label;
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
  nlohmann::json own{{"fingerprint", info.fingerprint}, {"restores_order", source.restore_order != nullptr}};
  if (per_rank) {
    own["rejects"] = pack(info.rejects);
    own["unreadable"] = pack(info.unreadable);
  }
  const std::vector<nlohmann::json> all = communicator.all_gather_object(own, Topic::start);
  if (per_rank) {
    info = {.label = info.label, .sharding = info.sharding};
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      info.fingerprint[share_key(rank)] = all[rank].at("fingerprint").dump();
      for (const auto& [name, list] : {std::pair{"rejects", &info.rejects}, {"unreadable", &info.unreadable}}) {
        for (const nlohmann::json& reject : all[rank].at(name)) {
          unpack(reject, list->emplace_back());
        }
      }
    }
  }
  info.restores_order =
      std::ranges::any_of(all, [](const nlohmann::json& one) { return one.at("restores_order") == true; });
  return info;
}

/// Collective. Describes each validation set.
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
    all.push_back(all_gather_info(set, kValidationLabel + (set.name ? " '" + *set.name + "'" : ""), communicator));
  }
  return all;
}

/// The data of one call to `fit`: the sources, and their descriptions.
class Datasets {
 public:
  /// Collective.
  Datasets(const DataSource& train, const std::vector<DataSource>& valid, std::int64_t accum_grad, const World& world)
      : train_(train), valid_(valid), communicator_(world) {
    if (train.set_batches_per_update) {
      const bool per_rank = train.describe().sharding == DataSharding::per_rank;
      train.set_batches_per_update(accum_grad * (per_rank ? 1 : world.size()));
    }
    infos_.push_back(all_gather_info(train, kTrainingLabel, communicator_));
    for (DatasetInfo& info : all_gather_info(valid, communicator_)) {
      infos_.push_back(std::move(info));
    }
  }

  const DataSource& train() const { return train_; }
  const std::vector<DataSource>& valid() const { return valid_; }
  DataSharding train_sharding() const { return infos_.front().sharding; }
  /// The training data's description, and then each validation set's.
  std::span<const DatasetInfo> infos() const { return infos_; }

  /// All sources' fingerprints, with each key under its source's label, and the seed of their order.
  Facts fingerprint(std::uint64_t seed) const {
    Facts facts{{"the seed", concat(seed)}};
    for (const DatasetInfo& info : infos_) {
      for (const auto& [name, value] : info.fingerprint) {
        facts[info.label + "'s " + name] = value;
      }
    }
    if (valid_.size() > 1) {  // a bare metric's name means the first set's
      facts["the first validation set"] = infos_[1].label;
    }
    return facts;
  }

  /// Collective. Takes a stored run's `fingerprint`. Each source that has `restore_order` may switch to the stored
  /// run's order of batches, and is then described again.
  void restore_order(const Facts& saved) {
    for (std::size_t i = 0; i < infos_.size(); ++i) {
      if (!infos_[i].restores_order) {
        continue;
      }
      const DataSource& source = i == 0 ? train_ : valid_[i - 1];
      if (const Facts own = saved_fingerprint(saved, infos_[i]); source.restore_order && !own.empty()) {
        source.restore_order(own);
      }
      infos_[i] = all_gather_info(source, infos_[i].label, communicator_);
    }
  }

 private:
  /// The fingerprint that this rank's source gave in the stored run; empty if the checkpoint has none.
  Facts saved_fingerprint(const Facts& saved, const DatasetInfo& info) const {
    const Facts facts = fingerprint_under(saved, info.label);
    if (info.sharding != DataSharding::per_rank) {
      return facts.contains(share_key(0)) ? Facts{} : facts;
    }
    const auto share = facts.find(share_key(communicator_.rank()));
    return share != facts.end() ? nlohmann::json::parse(share->second).get<Facts>() : Facts{};
  }

  const DataSource& train_;
  const std::vector<DataSource>& valid_;
  Communicator communicator_;
  std::vector<DatasetInfo> infos_;
};

}  // namespace etude::detail
