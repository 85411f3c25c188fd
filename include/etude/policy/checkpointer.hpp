// What a checkpoint policy gives the trainer. The trainer knows what a run's state is; the policy, when and where it
// goes.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/run.hpp"
#include "etude/core/state.hpp"

namespace etude {

/// A tensor, or one rank's flat slice of it.
struct TensorShard {
  /// The values.
  at::Tensor tensor{};
  /// Where the values lie in the whole tensor; nothing if they are the whole tensor.
  std::optional<FlatSlice> slice{};
};

/// One rank's part of all that a run needs in order to go on. The tensors are the run's own, which the next update
/// changes.
struct RunState {
  /// Only rank 0's values are stored. The values may hold infinities and NaN, which JSON text cannot and MessagePack
  /// can.
  nlohmann::json values = nlohmann::json::object();
  /// By part ("model", "optimizer", "average", "best" and "extras"), and then by name.
  std::map<std::string, std::map<std::string, TensorShard>> parts{};
  /// How many ranks, from rank 0, have tensors of their own to store.
  int writers = 1;
};

/// A stored state, whose tensors are read on demand and on the CPU, however they were sliced.
class SavedState {
 public:
  virtual ~SavedState() = default;

  /// Where the state is stored, for messages.
  virtual std::string place() const = 0;
  /// The stored `RunState::values`.
  virtual const nlohmann::json& values() const = 0;
  /// The shape of each whole tensor in a part, which may have none.
  virtual std::map<std::string, std::vector<std::int64_t>> shapes(const std::string& part) const = 0;
  /// One whole tensor.
  virtual at::Tensor read(const std::string& part, const std::string& name) const = 0;
  /// Elements `begin` to `begin + count` of a tensor, in row-major order. Override it to read less than the whole.
  virtual at::Tensor read_flat(const std::string& part, const std::string& name, std::int64_t begin,
                               std::int64_t count) const {
    return read(part, name).flatten().narrow(0, begin, count);
  }
  /// The answer for `Run::branched`.
  virtual bool is_branch_point() const { return false; }
};

/// A SavedState in memory, for a store that can give back what each writer stored.
class LoadedState final : public SavedState {
 public:
  /// Takes each writer's state, rank 0's first. It throws an InputError if slices are missing.
  LoadedState(std::string place, const std::vector<RunState>& writers) : place_(std::move(place)) {
    if (writers.empty()) {
      throw InputError(place_ + " has no state: give it at least rank 0's");
    }
    values_ = writers.front().values;
    std::map<std::pair<std::string, std::string>, std::int64_t> filled;
    for (const RunState& state : writers) {
      for (const auto& [part, shards] : state.parts) {
        for (const auto& [name, shard] : shards) {
          const FlatSlice slice = shard.slice.value_or(FlatSlice{shard.tensor.sizes().vec()});
          at::Tensor& whole = tensors_[part][name];
          if (!whole.defined()) {
            whole = at::empty(slice.shape, shard.tensor.scalar_type());
            shapes_[part][name] = slice.shape;
          }
          whole.view(-1).narrow(0, slice.begin, shard.tensor.numel()).copy_(shard.tensor.detach().flatten());
          filled[{part, name}] += shard.tensor.numel();
        }
      }
    }
    for (const auto& [key, count] : filled) {
      if (count != tensors_[key.first][key.second].numel()) {
        throw InputError(detail::concat(place_, ": the slices of '", key.second,
                                        "' do not make up the tensor: give it each writer's state once"));
      }
    }
  }

  std::string place() const override { return place_; }
  /// Rank 0's values.
  const nlohmann::json& values() const override { return values_; }
  std::map<std::string, std::vector<std::int64_t>> shapes(const std::string& part) const override {
    return shapes_.contains(part) ? shapes_.at(part) : std::map<std::string, std::vector<std::int64_t>>{};
  }
  /// A copy of one whole tensor.
  at::Tensor read(const std::string& part, const std::string& name) const override {
    return tensors_.at(part).at(name).clone();
  }

 private:
  std::string place_;
  nlohmann::json values_;
  std::map<std::string, std::map<std::string, std::vector<std::int64_t>>> shapes_;
  std::map<std::string, std::map<std::string, at::Tensor>> tensors_;
};

/// Gives the whole tensor of this name in the module's `state_dict()`, or an undefined tensor if there is none.
using WeightReader = std::function<at::Tensor(const std::string& name)>;

/// How a checkpointer reads and sets the run's state. It may be kept for as long as the checkpointer lives.
struct StateAccess {
  /// Collective. This rank's part of the state. Call it only from `save_if_due` or `save_initial_weights`.
  std::function<RunState()> capture;
  /// Collective. Call it at most once, from `make_checkpointer`. It throws an InputError for a state that this run
  /// cannot go on from exactly, unless only the data differs and `allow_changed_data` is set. If the validation data
  /// differs, `Run::validation` is empty afterwards, and earlier scores must not be compared with later scores.
  std::function<void(const SavedState& saved, bool allow_changed_data)> restore;
  /// Collective. Whether the present weights may be handed on: they and their last validation's loss are finite, and
  /// the run has neither diverged nor skipped too many updates. Call it only from `save_if_due`.
  std::function<bool()> is_sound{};
  /// Collective. The validation metrics of other weights, which only rank 0 reads. The run stays as it was, and no
  /// callback is called. They are empty if the run is cancelled meanwhile. Call it only from `save_if_due`, in a run
  /// that validates.
  std::function<Metrics(const WeightReader& read)> validate{};
  /// The validation metrics of the pretrained weights; empty if the run has none, or its validation data has changed.
  std::function<Metrics()> initial_scores{};
  /// Collective. As `validate`, for the pretrained weights once the validation data has changed. The result becomes
  /// `initial_scores`. It may also be called after `restore`, and has to be if the run has a guard.
  std::function<Metrics(const WeightReader& read)> validate_initial{};
  /// Whether `FitOptions::guard` lets weights with these validation metrics be handed on. True without a guard.
  std::function<bool(const Metrics& scores)> passes_guard{};
};

/// The places from which a run can be resumed.
enum class SavePoint : std::uint8_t {
  update,       ///< after an update, and its validation if it has one
  last_update,  ///< the same, when the epoch's end comes next
  epoch,        ///< after an epoch's validation and hooks
  end,          ///< at the end of the run, whatever its status
};

/// A checkpoint policy's work for one call to `fit`. The policy's `make_checkpointer` is collective, and resumes the
/// run.
class Checkpointer {
 public:
  virtual ~Checkpointer() = default;

  /// Called on each rank between updates, and may not communicate. For what happens outside the loop, such as a timer
  /// or a signal, call `Run::request_save` or `Run::request_preemption` here.
  virtual void poll() {}
  /// Collective. All ranks must decide alike: by the arguments, and by `Run::every` or `Run::validations`. It has to
  /// save if `requested`, and at `SavePoint::end` unless nothing has changed since the last save.
  virtual void save_if_due(SavePoint point, bool requested) = 0;
  /// Collective. Called before the first update of a run from pretrained weights, with their validation metrics. Gives
  /// true if the policy keeps these weights, and hands them on unless later weights beat them.
  virtual bool save_initial_weights(const Metrics& /*scores*/) { return false; }

  /// Collective. Called after the callbacks have seen the run end, or before `fit` throws because the run has ended
  /// with unsound weights. It is not called after any other failure.
  virtual void close() {}

  /// The metric by which the checkpoints are ranked, if they are, with the best value kept. This call may not
  /// communicate.
  virtual std::optional<BestScore> best_score() const { return std::nullopt; }
  /// After the save at `SavePoint::end`: the file of the weights to use, if there is such a file. This call may not
  /// communicate.
  virtual std::filesystem::path weights_file() const { return {}; }
};

}  // namespace etude
