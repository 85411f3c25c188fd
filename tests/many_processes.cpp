// ctest starts this program some thousand times, with more ranks at once than there are cores. This file spares those
// processes two kinds of work that no test needs.
#include <sys/epoll.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <thread>

namespace {

/// At its end, LibTorch takes every operator out of the dispatcher, which is over a quarter of a short test's time.
/// This handler is the program's first, so it runs after the destructors of the tests and of etude, and before that
/// work.
[[gnu::constructor(101)]] void end_before_libtorch() {
  ::on_exit(
      [](int status, void* /*argument*/) {
        std::cout.flush();
        std::fflush(nullptr);
        ::_exit(status);
      },
      nullptr);
}

}  // namespace

/// Gloo's thread polls without a pause while another thread holds a connection's lock, even if that thread is waiting
/// for a core. So a caller that keeps coming back sooner than it could have read anything gives its core up.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library's names are reserved
extern "C" int epoll_wait(int descriptor, epoll_event* events, int capacity, int milliseconds) {
  using Clock = std::chrono::steady_clock;
  thread_local Clock::time_point returned;
  thread_local int idle_rounds = 0;
  idle_rounds = Clock::now() - returned < std::chrono::nanoseconds(500) ? idle_rounds + 1 : 0;
  if (idle_rounds > 8) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  const int count = ::epoll_pwait(descriptor, events, capacity, milliseconds, nullptr);
  returned = Clock::now();
  return count;
}
