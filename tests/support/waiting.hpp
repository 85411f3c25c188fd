// Waits on a condition, in place of sleeping for a fixed time.
#pragma once

#include <chrono>
#include <functional>
#include <iostream>
#include <limits>
#include <stdexcept>
#include <thread>

#include "support/stopwatch.hpp"

namespace testing {

/// Returns once the condition holds. Throws if it does not within the time limit.
inline void await_condition(const std::function<bool()>& condition, double seconds = 60) {
  for (const support::Stopwatch watch; !condition(); std::this_thread::sleep_for(std::chrono::milliseconds(5))) {
    if (watch.seconds() > seconds) {
      throw std::runtime_error("a condition that the test waits for has not come true in time");
    }
  }
}

/// For a child process that plays a stalled rank. Blocks until the test kills the child, or closes the child's input.
inline void stall_until_killed() { std::cin.ignore(std::numeric_limits<std::streamsize>::max()); }

}  // namespace testing
