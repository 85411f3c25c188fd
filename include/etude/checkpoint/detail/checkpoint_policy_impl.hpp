// The definitions for etude/checkpoint/checkpoint_policy.hpp.
#pragma once

#include "etude/checkpoint/checkpoint_policy.hpp"
#include "etude/checkpoint/detail/checkpoint_manager.hpp"

namespace etude::detail {

template <class Lazy>
std::unique_ptr<Checkpointer> make_checkpoint_manager(Run& run, const StateAccess& state,
                                                      const CheckpointOptions& options, const StageProbe& probe) {
  return std::make_unique<CheckpointManager<Lazy>>(run, state, options, probe);
}

#ifdef ETUDE_COMPILED
template std::unique_ptr<Checkpointer> make_checkpoint_manager<void>(Run&, const StateAccess&, const CheckpointOptions&,
                                                                     const StageProbe&);
#endif

}  // namespace etude::detail
