// What a World of several ranks is connected by. Communicator is its public face.
#pragma once

#include <torch/types.h>

#include <cstdint>
#include <exception>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace etude::detail {

/// What an exchange is about. Ranks that come with different topics are out of step.
enum class Topic : std::uint8_t {
  start,
  control,
  batch,
  reference,
  window,
  metrics,
  buffers,
  weights,
  validation,
  checkpoint,
  end,
  user,        ///< a call to Communicator from outside etude
  collective,  ///< the check before one of Communicator's collectives on a tensor
  service,     ///< a sharded strategy needs a collective, which the other ranks join from within any exchange
  failure,     ///< this rank has thrown, which answers any exchange
};

/// The collectives that this rank has issued, and the bytes that it has put into them.
struct Traffic {
  std::int64_t collectives = 0;
  std::int64_t bytes = 0;
};

class CommBackend {
 public:
  virtual ~CommBackend() = default;

  /// Every rank's value, in the order of the ranks. It throws if any rank has failed, died or stalled.
  virtual std::vector<nlohmann::json> all_gather_object(Topic topic, const nlohmann::json& own) = 0;
  /// These work in place, on a contiguous tensor on the World's device. `all_gather` fills in the other ranks' parts.
  virtual void all_reduce(const at::Tensor& tensor, bool maximum) = 0;
  virtual void broadcast(const at::Tensor& tensor, int from) = 0;
  virtual void all_gather(const at::Tensor& whole) = 0;
  /// Collective. Returns once every rank's collectives have ended on its device, so that a rank may exit.
  virtual void flush() = 0;

  /// The traffic of gradients and weights, and that of the small exchanges.
  virtual const Traffic& transfers() const = 0;
  virtual const Traffic& agreements() const = 0;

  /// The seconds that a rank waits for the others.
  virtual double timeout() const = 0;

  /// Makes the other ranks throw too, unless they have already.
  virtual void broadcast_failure(const std::exception_ptr& failure) noexcept = 0;
  /// Whether the exception that is being thrown came from an exchange.
  virtual bool failing() const = 0;
  /// False once the ranks can no longer be brought into step.
  virtual bool intact() const = 0;
  /// Throws the reason if the ranks are no longer intact.
  virtual void require_intact() const = 0;

  /// Names this rank's present work, for the message if this rank fails: "forward, in update 3".
  virtual void set_activity(const std::string& activity) = 0;
  /// Between these calls, this rank answers the failure detectors of the others.
  virtual void enter() = 0;
  virtual void leave() noexcept = 0;
};

}  // namespace etude::detail
