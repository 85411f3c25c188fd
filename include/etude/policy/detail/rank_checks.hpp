// Checks that the ranks are alike and still connected.
#pragma once

#include <string>
#include <vector>

#include "etude/core/state.hpp"
#include "etude/policy/communicator.hpp"

namespace etude::detail {

/// Names this rank's present work, for the other ranks' error messages if this rank fails.
template <class... Words>
void set_activity(const World& world, const Words&... words) {
  if (backend_of(world) != nullptr) {
    backend_of(world)->set_activity(concat(words...));
  }
}

/// Call after waiting for the device, and before using what it has computed: the wait may have ended because a
/// collective was aborted.
inline void require_intact(const World& world) {
  if (backend_of(world) != nullptr) {
    backend_of(world)->require_intact();
  }
}

/// "x was 1 and is 2", for each name under which the two differ.
inline std::vector<std::string> differences(const Facts& before, const Facts& now, const std::string& was = " was ",
                                            const std::string& is = " and is ", const std::string& end = "") {
  Facts all = before;
  all.insert(now.begin(), now.end());
  std::vector<std::string> found;
  for (const auto& entry : all) {
    const auto in = [&](const Facts& facts) { return facts.contains(entry.first) ? facts.at(entry.first) : "absent"; };
    if (in(before) != in(now)) {
      found.push_back(concat(entry.first, was, in(before), is, in(now), end));
    }
  }
  return found;
}

/// Collective. Throws on all ranks if any rank's facts differ from rank 0's.
inline void require_same_on_all_ranks(const Communicator& communicator, const Facts& facts) {
  const Facts first = communicator.broadcast_object(facts, Topic::start);
  const auto found = differences(first, facts, " is ", " on rank 0 and ", concat(" on rank ", communicator.rank()));
  if (!found.empty()) {
    throw InputError("the ranks differ: " + list_of(found, 5) + ". Start them with the same program, options and data");
  }
  communicator.barrier(Topic::start);
}

}  // namespace etude::detail
