// What a run is, as far as that decides whether another run's checkpoint can be its past.
#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "etude/core/agreement.hpp"
#include "etude/loop/admission.hpp"
#include "etude/loop/team.hpp"

namespace etude::detail {

struct Identity {
  /// Each tensor's type and shape, as the run began.
  Facts model{};
  /// What decides the order and the content of the batches.
  Facts data{};
  /// What a user may want to change on the way.
  Facts settings{};
  std::int64_t ranks = 1;
  std::int64_t accum_grad = 1;
  NLOHMANN_DEFINE_TYPE_INTRUSIVE(Identity, model, data, settings, ranks, accum_grad)
};

inline std::string signature_of(at::ScalarType dtype, at::IntArrayRef shape) { return concat(dtype, shape); }

inline Identity identity_of(const Parts& parts, const FitOptions& options, const DataFacts& train,
                            const DataFacts& valid) {
  Identity identity{.data = {{"the seed", concat(options.seed)}},
                    .settings = {{"grad_clip", concat(options.grad_clip)},
                                 {"grad_clip_type", concat(options.grad_clip_type)},
                                 {"running_average.ema_decay", concat(options.running_average.ema_decay)},
                                 {"running_average.interval", concat(options.running_average.interval)}},
                    .ranks = parts.world.size(),
                    .accum_grad = options.accum_grad};
  if (const GradNoise& noise = options.grad_noise; noise.scale > 0) {
    identity.settings["grad_noise"] = concat(noise.scale, ", ", noise.interval, ", ", noise.decay);
  }
  std::int64_t trainable = 0;
  for (const auto& [name, tensor] : parts.module.state_dict()) {
    identity.model["'" + name + "'"] = signature_of(tensor.scalar_type(), tensor.sizes());
    trainable += tensor.requires_grad() ? tensor.numel() : 0;
  }
  identity.settings["the number of trainable parameters"] = concat(trainable);
  for (const DataFacts* facts : {&train, &valid}) {
    for (const auto& [name, value] : facts->fingerprint) {
      identity.data[concat("the ", facts->name, " data's ", name)] = value;
    }
  }
  return identity;
}

/// The run's identity, once it is known to make sense, and to be the same on all ranks.
inline Identity agreed_identity(const Team& parts, const FitOptions& o, const DataFacts& train,
                                const DataFacts& valid) {
  if (!valid.given && o.early_stopping.patience > 0) {
    throw InputError("early stopping needs validation data: pass some to fit, or set its patience to 0");
  }
  if (!valid.given && !parts.roster.watchers().empty()) {
    throw InputError(
        concat("the scheduler watches '", parts.roster.watchers().front()->metric(), "': pass validation data to fit"));
  }
  Identity identity = identity_of(parts, o, train, valid);
  const EarlyStopping& stop = o.early_stopping;
  Facts facts{{"max_epoch", concat(o.max_epoch)},
              {"accum_grad", concat(o.accum_grad)},
              {"max_update", concat(o.max_update)},
              {"validate_interval", concat(o.validate_interval)},
              {"log_interval", concat(o.log_interval)},
              {"max_unreadable", concat(o.max_unreadable)},
              {"max_skipped_in_a_row", concat(o.max_skipped_in_a_row)},
              {"early_stopping",
               concat(stop.patience, " ", stop.metric, " ", stop.better == Better::lower, " ", stop.min_delta)},
              {"the checkpoint policy", parts.make_checkpointer ? "present" : "absent"}};
  for (const Facts* more : {&identity.model, &identity.data, &identity.settings}) {
    facts.insert(more->begin(), more->end());
  }
  require_same(parts.world, facts);
  return identity;
}

}  // namespace etude::detail
