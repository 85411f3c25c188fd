// Whether this thread runs under KernelPolicy. As with autocast, that is one of the thread's dispatch keys.
#pragma once

#include <c10/core/DispatchKeySet.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cstdint>

namespace etude::detail::kernels {

/// LibTorch keeps this key for its tests. It comes before autocast, autograd and the key that gathers sharded weights.
inline constexpr c10::DispatchKey kModeKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

enum class Mode : std::uint8_t {
  unset,  // the fused functions run their kernels, and ATen's operators are LibTorch's own
  on,     // ATen's operators go to the kernels too
  off,    // the fused functions run their definitions
};

inline Mode current_mode() {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  if (keys.excluded_.has(kModeKey)) {
    return Mode::off;
  }
  return keys.included_.has(kModeKey) ? Mode::on : Mode::unset;
}

inline void set_mode(Mode mode) {
  c10::impl::tls_set_dispatch_key_included(kModeKey, mode == Mode::on);
  c10::impl::tls_set_dispatch_key_excluded(kModeKey, mode == Mode::off);
}

/// Inside a kernel's operator, ATen's do only what they are asked: no interception, autocast, autograd or view
/// tracking.
class PlainAten {
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::autocast_dispatch_keyset | c10::DispatchKeySet(kModeKey) |
                                            c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

}  // namespace etude::detail::kernels
