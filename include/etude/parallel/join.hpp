// Joins the other ranks of a job.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include "etude/core/world.hpp"

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

namespace etude {

/// A World on a c10d group that the host already has, such as `process_group->getBackend(device.type())`, and the store
/// that it was made with. Gradients and weights go through that group; etude adds a Gloo group of its own for agreeing.
/// Collective. Throws InputError if either is null.
World adopt_group(const c10::intrusive_ptr<c10d::Backend>& group, const c10::intrusive_ptr<c10d::Store>& store,
                  const JoinOptions& options = {});

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/parallel/detail/join_impl.hpp"
#endif
