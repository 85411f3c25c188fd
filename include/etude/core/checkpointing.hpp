// Where the loop and a checkpoint policy meet: the loop knows what the state is, and the policy when and where it goes.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "etude/core/run.hpp"
#include "etude/core/state.hpp"

namespace etude::detail {

/// A tensor, or one rank's slice of it.
struct Piece {
  at::Tensor tensor{};
  std::optional<Slice> slice{};
};

using Pieces = std::map<std::string, Piece>;

/// All that a run needs in order to go on. The tensors are the run's own, not copies.
struct RunState {
  nlohmann::json values = nlohmann::json::object();
  /// By part: "model", "optimizer", "average" and "extras".
  std::map<std::string, Pieces> parts{};
  /// How many ranks, from rank 0, have tensors of their own to write. Only rank 0's values count.
  int writers = 1;
};

/// A stored RunState, whose tensors are read on demand, however they were sliced.
class SavedState {
 public:
  virtual ~SavedState() = default;

  /// Its path, for messages.
  virtual std::string place() const = 0;
  virtual const nlohmann::json& values() const = 0;
  virtual std::map<std::string, Shape> shapes(const std::string& part) const = 0;
  /// Elements `begin` to `begin + count` of a tensor, in row-major order.
  virtual at::Tensor read_flat(const std::string& part, const std::string& name, std::int64_t begin,
                               std::int64_t count) const = 0;
  virtual at::Tensor read(const std::string& part, const std::string& name) const = 0;
};

/// The run, as a checkpoint policy sees it.
class Resumable : public Run {
 public:
  virtual bool validates() const = 0;
  /// How many validations there have been.
  virtual std::int64_t validations() const = 0;
};

/// All ranks make these calls together. They are not virtual, so that a program that never saves does not compile them.
struct StateAccess {
  std::function<RunState()> capture;
  /// Refuses a state that this run cannot go on from exactly, unless only the data differs and that is allowed.
  std::function<void(const SavedState& saved, bool allow_changed_data)> restore;
};

/// The places at which a run can be taken up again.
enum class Moment : std::uint8_t {
  update,       ///< after an update, and its validation if it has one
  last_update,  ///< the same, when the epoch's end comes next
  epoch,        ///< after an epoch's validation and hooks
  end,          ///< just before `fit` returns
};

/// A checkpoint policy's work for one call to `fit`. Making one resumes the run.
class Checkpointer {
 public:
  virtual ~Checkpointer() = default;

  /// Passes on what has happened outside the loop: a timer, a signal, a write that failed.
  virtual void poll() = 0;
  /// Saves if a save is due, or was `requested`.
  virtual void reach(Moment moment, bool requested) = 0;
  /// After the callbacks have seen the run end.
  virtual void close() = 0;
};

}  // namespace etude::detail
