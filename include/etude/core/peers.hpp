// How the parts of a run talk to the other ranks, without knowing how they are reached.
#pragma once

#include <cstdint>
#include <exception>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace etude::detail {

/// What an exchange is about. Ranks that come with different topics are out of step.
enum class Topic : std::uint8_t {
  start,
  next,
  batch,
  reference,
  window,
  ledger,
  buffers,
  weights,
  validation,
  checkpoint,
  end,
  service,  ///< a sharding engine needs the others' help, which they give from within any exchange
  failure,  ///< this rank has thrown, which answers any exchange
};

class Peers {
 public:
  virtual ~Peers() = default;

  /// Every rank's value, in the order of the ranks. It throws if any rank has failed, died or stalled.
  virtual std::vector<nlohmann::json> gather(Topic topic, const nlohmann::json& own) = 0;
  /// Makes the other ranks throw too, unless they have already.
  virtual void share_failure(const std::exception_ptr& failure) noexcept = 0;
  /// Whether the exception on its way up came from an exchange.
  virtual bool failing() const = 0;
  /// False once the ranks can no longer be brought into step.
  virtual bool intact() const = 0;
  /// Throws the reason if they cannot.
  virtual void require_intact() const = 0;
  /// Returns once every rank's collectives have ended on its device. All ranks call it together.
  virtual void flush() = 0;

  /// What to say that this rank was doing, should it fail: "forward, in update 3".
  virtual void doing(const std::string& activity) = 0;
  /// Between these, this rank answers when the others ask who is still alive.
  virtual void enter() = 0;
  virtual void leave() noexcept = 0;
};

}  // namespace etude::detail
