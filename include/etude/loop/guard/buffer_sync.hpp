// Keeps the ranks' buffers equal from update to update.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "etude/policy/detail/module_sync.hpp"

namespace etude::detail {

/// Follows the buffers that the module has at the start, since a later buffer may exist on some ranks only.
class BufferSync {
 public:
  BufferSync(const NamedTensors& buffers, const World& world) : communicator_(world) {
    for (const auto& [name, buffer] : world.size() > 1 ? buffers : NamedTensors{}) {
      stamps_[name] = stamp_of(buffer);
    }
  }

  /// Collective. A buffer whose size differs between the ranks has grown to fit a rank's batches, and is left alone.
  void broadcast(const NamedTensors& buffers, int lead_rank) {
    if (stamps_.empty()) {
      return;
    }
    std::map<std::string, at::Tensor> by_name(buffers.begin(), buffers.end());
    std::vector<std::int64_t> own;  // for each buffer its bytes, and whether it may have changed
    for (const auto& [name, stamp] : stamps_) {
      const at::Tensor& buffer = by_name[name];
      const bool sendable = buffer.defined() && is_dense(buffer) && !buffer.is_inference();
      own.push_back(sendable ? static_cast<std::int64_t>(buffer.nbytes()) : 0);
      own.push_back(sendable && (own.back() <= kAlwaysSent || stamp != stamp_of(buffer)) ? 1 : 0);
    }
    const std::vector<nlohmann::json> all = communicator_.all_gather_object(own, Topic::buffers);
    NamedTensors changed;
    std::size_t place = 0;
    for (const auto& entry : stamps_) {
      if (std::ranges::all_of(all, [&](const nlohmann::json& theirs) { return theirs[place] == own[place]; }) &&
          std::ranges::any_of(all, [&](const nlohmann::json& theirs) { return theirs[place + 1] == 1; })) {
        changed.emplace_back(entry.first, by_name.at(entry.first));
      }
      place += 2;
    }
    broadcast_tensors(changed, lead_rank, communicator_.world());
    for (const auto& [name, buffer] : changed) {
      stamps_[name] = stamp_of(buffer);
    }
  }

 private:
  /// Some kernels write their statistics without counting a version, so only a large table is trusted to be constant.
  static constexpr std::int64_t kAlwaysSent = std::int64_t{1} << 16U;

  /// A tensor's memory and version.
  using Stamp = std::pair<const void*, std::int64_t>;

  static Stamp stamp_of(const at::Tensor& buffer) {
    return is_dense(buffer) && !buffer.is_inference() ? Stamp{buffer.const_data_ptr(), buffer._version()} : Stamp{};
  }

  Communicator communicator_;
  std::map<std::string, Stamp> stamps_;
};

}  // namespace etude::detail
