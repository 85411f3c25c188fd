// The state that a segment's forward depends on besides arguments and weights, kept so that forward can run again.
#pragma once

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <torch/types.h>

#include <cstddef>
#include <mutex>
#include <utility>
#include <vector>

#include "etude/core/detail/run_context.hpp"
#include "etude/core/state.hpp"
#include "etude/kernels/detail/mode.hpp"

namespace etude::detail {

/// The default generators, autocast, the choice of kernels, and the values of a module's buffers, as they were when
/// this object was made.
class ReplayState {
 public:
  ReplayState(at::Device device, NamedTensors buffers) : device_(device), buffers_(std::move(buffers)) {
    for (const at::Device place : device.is_cpu() ? std::vector{device} : std::vector<at::Device>{at::kCPU, device}) {
      at::Generator generator = default_generator(place);
      const std::scoped_lock lock(generator.mutex());
      settings_.push_back({place, generator.get_state(), at::autocast::is_autocast_enabled(place.type()),
                           at::autocast::get_autocast_dtype(place.type())});
    }
    for (const auto& [name, buffer] : buffers_) {
      values_.push_back(buffer.detach().clone());
    }
  }

  at::Device device() const { return device_; }

  /// A snapshot of the same state as it is now.
  ReplayState now() const { return {device_, buffers_}; }

  void restore() const {
    kernels::set_mode(kernels_);
    for (const Settings& saved : settings_) {
      at::Generator generator = default_generator(saved.device);
      const std::scoped_lock lock(generator.mutex());
      generator.set_state(saved.random);
      at::autocast::set_autocast_enabled(saved.device.type(), saved.autocast);
      at::autocast::set_autocast_dtype(saved.device.type(), saved.dtype);
    }
    for (std::size_t i = 0; i < buffers_.size(); ++i) {
      const at::Tensor& buffer = buffers_[i].second;
      if (buffer.sizes() == values_[i].sizes() && buffer.is_non_overlapping_and_dense()) {
        buffer.variable_data().copy_(values_[i]);  // unseen by autograd, which may have saved the buffer
      }
    }
  }

 private:
  struct Settings {
    at::Device device;
    at::Tensor random;
    bool autocast;
    at::ScalarType dtype;
  };

  at::Device device_;
  NamedTensors buffers_;
  kernels::Mode kernels_ = kernels::current_mode();
  std::vector<Settings> settings_;
  std::vector<at::Tensor> values_;
};

/// Autocast's cache would tie a segment's graph to casts that were made outside it.
class UncachedCasts {
 public:
  UncachedCasts() { at::autocast::set_autocast_cache_enabled(false); }
  UncachedCasts(const UncachedCasts&) = delete;
  UncachedCasts& operator=(const UncachedCasts&) = delete;
  ~UncachedCasts() { at::autocast::set_autocast_cache_enabled(was_enabled_); }

 private:
  bool was_enabled_ = at::autocast::is_autocast_cache_enabled();
};

}  // namespace etude::detail
