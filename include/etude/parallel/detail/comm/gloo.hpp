// c10d's Gloo backend.
#pragma once

#include <c10/util/ScopeExit.h>
#include <sched.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <string>

#include "etude/parallel/detail/comm/watchdog.hpp"

#if !__has_include(<gloo/algorithm.h>)
#error \
    "etude needs its stand-ins for Gloo's headers: add `pkg-config --cflags etude`, or -I <prefix>/include/etude/stand-ins"
#endif
#ifndef USE_C10D_GLOO
#define USE_C10D_GLOO
#endif
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

namespace etude::detail {

/// `address` is this machine's; if it is empty, the address of the host name is used. GLOO_SOCKET_IFNAME overrides
/// both.
inline BackendPtr make_gloo(const StorePtr& store, int rank, int size, std::chrono::milliseconds timeout,
                            const std::string& address) {
  // Gloo's socket thread spins on a lock. Where the cores are busy, it preempts the very thread that holds the lock,
  // and each collective then costs a time slice. Threads that are born under SCHED_BATCH do not preempt on waking.
  const sched_param priority{};
  const bool lowered = ::sched_getscheduler(0) == SCHED_OTHER && ::sched_setscheduler(0, SCHED_BATCH, &priority) == 0;
  // Gloo's threads inherit this mask too. Without the mask, a write to a dead rank would end this rank silently.
  sigset_t broken_pipe;
  sigset_t mask;
  ::sigemptyset(&broken_pipe);
  ::sigaddset(&broken_pipe, SIGPIPE);
  ::pthread_sigmask(SIG_BLOCK, &broken_pipe, &mask);
  const auto put_back = c10::make_scope_exit([&] {
    ::pthread_sigmask(SIG_SETMASK, &mask, nullptr);
    if (lowered) {
      ::sched_setscheduler(0, SCHED_OTHER, &priority);
    }
  });

  using Gloo = c10d::ProcessGroupGloo;
  const auto options = Gloo::Options::create(timeout);
  if (const char* interfaces = std::getenv("GLOO_SOCKET_IFNAME"); interfaces != nullptr && *interfaces != '\0') {
    options->devices.push_back(Gloo::createDeviceForInterface(split(interfaces, ',').front()));
  } else {
    options->devices.push_back(address.empty() ? Gloo::createDefaultDevice() : Gloo::createDeviceForHostname(address));
  }
  return c10::make_intrusive<Gloo>(store, rank, size, options);
}

}  // namespace etude::detail
