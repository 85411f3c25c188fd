// Validates the exports that have no score yet, so that all ranks agree on the weights to hand on.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "etude/checkpoint/detail/exporter.hpp"
#include "etude/checkpoint/detail/lock.hpp"
#include "etude/checkpoint/detail/shared_folder.hpp"
#include "etude/formats/weights_file.hpp"

namespace etude::detail {

/// A template for CheckpointManager's reason.
template <class = void>
class ExportValidator {
 public:
  using Validate = std::function<Metrics(const WeightReader&)>;

  /// As in StateAccess.
  struct Judges {
    Validate validate{};
    Validate validate_initial{};
    std::function<bool(const Metrics&)> passes_guard{};
  };

  /// Rank 0 holds the lock by the time of the first call.
  ExportValidator(std::filesystem::path dir, const Communicator& communicator, const std::optional<FolderLock>& lock,
                  Judges judges, const NoticeRelay& notices)
      : dir_(std::move(dir)), communicator_(communicator), lock_(lock), judges_(std::move(judges)), notices_(notices) {}

  /// Collective. Gives the pretrained weights a score again, if other validation data has taken their score away.
  void score_initial(InitialWeights& initial) const {
    if (!initial.mark.empty() && initial.scores.empty() &&
        communicator_.all_reduce_and(!lock_ || has_mark(dir_ / kInitialWeights, initial.mark), Topic::checkpoint)) {
      initial.scores = scores_of(kInitialWeights, judges_.validate_initial);
    }
  }

  /// Collective. Publishes the weights to hand on, and gives their file's name, if any weights may be handed on.
  /// Without `validates`, only the exports that have a score compete.
  std::string recommend(const Exporter& exporter, RunHistory& history, bool validates) const {
    if (validates) {
      score_initial(history.initial);
    }
    const std::string average = communicator_.broadcast_object(exporter.average(), Topic::checkpoint);
    Recommendation choice = exporter.recommendation(history);
    if (validates && !average.empty()) {
      enter_average(average, choice);
    }
    run_on_rank_zero(communicator_, [&] {
      lock_->require_own_folder();
      choice.publish(dir_);
    });
    std::string winner = communicator_.broadcast_object(choice.winner(), Topic::checkpoint);
    if (const std::optional<Notice> notice = choice.notice(); notice && validates && lock_) {
      notices_.tell(*notice);
    }
    return winner;
  }

 private:
  /// Collective.
  Metrics scores_of(const std::string& name, const Validate& validate) const {
    if (communicator_.rank() > 0) {
      return validate([](const std::string& /*tensor*/) { return at::Tensor(); });
    }
    const WeightsFile file(dir_ / name);
    const std::map<std::string, Shape> shapes = file.shapes();
    return validate(
        [&](const std::string& tensor) { return shapes.contains(tensor) ? file.read(tensor) : at::Tensor(); });
  }

  /// Collective. An average that has not passed the guard is removed, since people take that file by habit.
  void enter_average(const std::string& average, Recommendation& choice) const {
    const Metrics scores = scores_of(average, judges_.validate);
    if (!judges_.passes_guard(scores)) {
      run_on_rank_zero(communicator_, [&] {
        lock_->require_own_folder();
        remove_path(dir_ / average);
      });
      if (lock_) {
        notices_.warn(concat("removed ", average, ", which has not passed the guard"));
      }
    } else if (!scores.empty()) {
      choice.add(average, scores);
    }
  }

  std::filesystem::path dir_;
  const Communicator& communicator_;
  const std::optional<FolderLock>& lock_;
  Judges judges_;
  const NoticeRelay& notices_;
};

}  // namespace etude::detail
