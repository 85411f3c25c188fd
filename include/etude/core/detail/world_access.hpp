// The library's access to the private parts of a World.
#pragma once

#include "etude/core/world.hpp"

namespace etude::detail {

struct WorldAccess {
  static World make(at::Device device, int rank, int size, std::shared_ptr<CommBackend> backend) {
    return {device, rank, size, std::move(backend)};
  }

  /// One process. Each run in that process gives `warning`, unless it is empty.
  static World alone(at::Device device, std::string warning) {
    World world(device);
    world.warning_ = std::move(warning);
    return world;
  }

  static CommBackend* backend(const World& world) { return world.backend_.get(); }
  static const std::string& warning(const World& world) { return world.warning_; }
};

/// Null for a process that is alone.
inline CommBackend* backend_of(const World& world) { return WorldAccess::backend(world); }

}  // namespace etude::detail
