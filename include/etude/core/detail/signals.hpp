// Notices the signals with which schedulers and people ask a job to leave.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstddef>
#include <ctime>
#include <mutex>

namespace etude::detail {

/// Handles SIGTERM, SIGINT and SIGUSR1 while any watch lives, and then puts the earlier handlers back.
class SignalWatch {
 public:
  SignalWatch() {
    const std::scoped_lock lock(mutex);
    if (watches++ > 0) {
      return;
    }
    received = 0;
    first_interrupt = 0;
    struct sigaction action{};
    action.sa_handler = handle;
    action.sa_flags = SA_RESTART;
    for (std::size_t i = 0; i < kSignals.size(); ++i) {
      ::sigaction(kSignals[i], &action, &earlier[i]);
    }
  }
  SignalWatch(const SignalWatch&) = delete;
  SignalWatch& operator=(const SignalWatch&) = delete;

  ~SignalWatch() {
    const std::scoped_lock lock(mutex);
    if (--watches == 0) {
      for (std::size_t i = 0; i < kSignals.size(); ++i) {
        ::sigaction(kSignals[i], &earlier[i], nullptr);
      }
    }
  }

  /// The last signal's number, or 0.
  static int signal() { return received; }
  /// The last signal's number, or 0; each signal is given only once.
  static int take() { return received.exchange(0); }
  static bool handles(int number) { return std::ranges::find(kSignals, number) != kSignals.end(); }

  /// For a child between its fork and its exec, which would lose a signal that the inherited handler took.
  static void reset_in_child() {
    for (const int number : kSignals) {
      std::signal(number, SIG_DFL);
    }
    if (received != 0) {
      std::raise(received);
    }
  }

 private:
  static constexpr std::array<int, 3> kSignals{SIGTERM, SIGINT, SIGUSR1};

  static void handle(int number) {
    received = number;
    if (number != SIGINT) {
      return;
    }
    // A second Ctrl-C ends the process at once. A Ctrl-C that comes straight after the first is a launcher's echo.
    timespec now{};
    ::clock_gettime(CLOCK_MONOTONIC, &now);
    if (first_interrupt == 0) {
      first_interrupt = now.tv_sec;
    } else if (now.tv_sec - first_interrupt >= 2) {
      std::signal(SIGINT, SIG_DFL);
      std::raise(SIGINT);
    }
  }

  static inline std::atomic<int> received{0};
  static inline std::atomic<std::time_t> first_interrupt{0};
  static inline std::mutex mutex;
  static inline int watches = 0;
  static inline std::array<struct sigaction, 3> earlier{};
};

}  // namespace etude::detail
