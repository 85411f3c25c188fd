// The definitions for etude/checkpoint/inspect.hpp.
#pragma once

#include <exception>
#include <utility>

#include "etude/checkpoint/detail/mirror/mirror.hpp"
#include "etude/checkpoint/detail/recovery.hpp"
#include "etude/checkpoint/detail/shared_folder.hpp"
#include "etude/checkpoint/inspect.hpp"
#include "etude/core/detail/data_checksums.hpp"
#include "etude/core/version.hpp"

namespace etude {

ETUDE_INLINE bool has_checkpoint(const std::filesystem::path& dir) { return !detail::Store(dir).names().empty(); }

ETUDE_INLINE std::filesystem::path recommended_weights(const std::filesystem::path& dir) {
  return detail::recommended_in(dir);
}

namespace detail {

inline std::vector<CheckpointInfo> describe_checkpoints(const std::filesystem::path& dir, bool verify) {
  const Store store(dir);
  std::vector<CheckpointInfo> all;
  Retention ranking;
  std::vector<Criterion> criteria;
  for (const std::string& name : store.names()) {
    CheckpointInfo info{.path = store.path_of(name)};
    try {
      const CheckpointReader reader(info.path);
      const nlohmann::json& progress = reader.values().at("ledger").at("progress");
      const RunHistory history = RunHistory::of(reader);
      info.epochs = progress.at("epochs");
      info.updates = progress.at("updates");
      info.bytes = reader.bytes();
      info.scores = history.ranking.entries.back().scores;
      criteria = history.criteria;
      if (verify) {
        reader.verify();
      }
      std::erase_if(ranking.entries, [&](const auto& entry) { return history.spared.contains(entry.name); });
      ranking.entries.push_back(history.ranking.entries.back());
      ranking.entries.back().name = name;
      ranking.ties_by_loss = history.ranking.ties_by_loss;
    } catch (const Error& error) {
      info.problem = error.what();
    }
    if (std::filesystem::exists(info.path)) {  // otherwise the checkpoint has just been pruned
      all.push_back(std::move(info));
    }
  }
  for (CheckpointInfo& info : all) {
    for (const Criterion& criterion : criteria) {
      if (ranking.best(criterion, 1) == std::vector{info.path.filename().string()}) {
        info.best_by.push_back(criterion.metric);
      }
    }
  }
  return all;
}

inline CheckpointState state_in(const CheckpointReader& reader) {
  const Facts data = reader.values().at("identity").at("data");
  return {.path = reader.place(),
          .states = reader.values().at("extras"),
          .train_data = fingerprint_under(data, kTrainingLabel),
          .valid_data = fingerprint_under(data, kValidationLabel),
          .criteria = criteria_in(reader.values().at("checkpoints").at("criteria"))};
}

/// Rank 0's part of `find_resume_point`.
template <class Lazy>
std::optional<CheckpointState> choose_resume_point(const CheckpointOptions& options) {
  const Store store(options.dir);
  NewestCheckpoint newest = NewestCheckpoint::find(options, /*verify=*/false);
  NoticeQueue notices;
  if ((!newest.whole || !options.resume_from.empty()) && !options.mirror.remote.empty()) {
    make_folder(store.root());
    const FolderLock lock(store.root(), random_id());
    newest = Mirror<Lazy>(options, lock, notices).fetch_newest(/*verify=*/false);
  }
  const Recovery recovery(options, std::move(newest));
  if (!recovery.chosen()) {
    return std::nullopt;
  }
  CheckpointState state = state_in(*recovery.chosen());
  state.notices = notices.take();
  return state;
}

}  // namespace detail

ETUDE_INLINE std::vector<CheckpointInfo> inspect_checkpoints(const std::filesystem::path& dir) {
  return detail::describe_checkpoints(dir, /*verify=*/true);
}

ETUDE_INLINE std::vector<CheckpointInfo> list_checkpoints(const std::filesystem::path& dir) {
  return detail::describe_checkpoints(dir, /*verify=*/false);
}

ETUDE_INLINE std::optional<CheckpointState> read_checkpoint_state(const std::filesystem::path& folder) {
  std::error_code code;
  if (!std::filesystem::exists(folder / detail::kManifestFile, code) ||
      !std::filesystem::exists(folder / detail::kStateFile, code)) {
    return std::nullopt;
  }
  return detail::state_in(detail::CheckpointReader(folder));
}

template <class Lazy>
std::optional<CheckpointState> find_resume_point(const CheckpointOptions& options, const World& world) {
  const Communicator communicator(world);
  std::optional<CheckpointState> own;
  nlohmann::json found = nlohmann::json::object();
  detail::run_on_rank_zero(communicator, [&] {
    try {
      CheckpointOptions checked = options;
      checked.criteria.resize(std::max<std::size_t>(checked.criteria.size(), 1));
      checked = detail::check(checked);
      checked.criteria = options.criteria;
      own = detail::choose_resume_point<Lazy>(checked);
      if (own) {
        found = {{"path", own->path.string()},
                 {"states", own->states},
                 {"train", own->train_data},
                 {"valid", own->valid_data},
                 {"criteria", detail::json_of(own->criteria)}};
      }
    } catch (const std::exception& error) {
      found = {{"error", error.what()}, {"bad_input", dynamic_cast<const InputError*>(&error) != nullptr}};
    }
  });
  found = communicator.broadcast_object(std::move(found), detail::Topic::checkpoint);
  if (found.value("bad_input", false)) {
    throw InputError(found.at("error").get<std::string>());
  }
  if (found.contains("error")) {
    throw Error(found.at("error").get<std::string>());
  }
  if (!own && found.contains("path")) {
    own = {found.at("path").get<std::string>(),      found.at("states"), {}, found.at("train"), found.at("valid"),
           detail::criteria_in(found.at("criteria"))};
  }
  return own;
}

#ifdef ETUDE_COMPILED
template std::optional<CheckpointState> find_resume_point<void>(const CheckpointOptions&, const World&);
#endif

}  // namespace etude
