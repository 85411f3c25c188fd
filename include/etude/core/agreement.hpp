// Small exchanges between the ranks. A process that is alone hears only itself.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/state.hpp"
#include "etude/core/world.hpp"

namespace etude::detail {

/// Every rank's value, in the order of the ranks.
inline std::vector<nlohmann::json> gather(const World& world, Topic topic, nlohmann::json own = {}) {
  if (Peers* peers = peers_of(world)) {
    return peers->gather(topic, own);
  }
  std::vector<nlohmann::json> all;
  all.push_back(std::move(own));
  return all;
}

/// Rank 0's value.
inline nlohmann::json from_first(const World& world, Topic topic, nlohmann::json own) {
  return std::move(gather(world, topic, world.rank() == 0 ? std::move(own) : nullptr).front());
}

inline bool all_agree(const World& world, Topic topic, bool own) {
  return std::ranges::all_of(gather(world, topic, own), [](const nlohmann::json& answer) { return answer == true; });
}

/// Call after waiting for the device, and before using what it has computed: the wait may have ended because a
/// collective was aborted.
inline void require_intact(const World& world) {
  if (peers_of(world) != nullptr) {
    peers_of(world)->require_intact();
  }
}

/// After this, a rank may exit without cutting a collective short. All ranks call it together.
inline void flush(const World& world) {
  if (peers_of(world) != nullptr) {
    peers_of(world)->flush();
  }
}

template <class... Words>
void doing(const World& world, const Words&... words) {
  if (peers_of(world) != nullptr) {
    peers_of(world)->doing(concat(words...));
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

/// Refuses to go on if this rank's facts are not rank 0's. The others hear of it in their next exchange.
inline void require_same(const World& world, const Facts& facts) {
  const Facts first = from_first(world, Topic::start, facts);
  const auto found = differences(first, facts, " is ", " on rank 0 and ", concat(" on rank ", world.rank()));
  if (!found.empty()) {
    throw InputError("the ranks differ: " + list_of(found, 5) + ". Start them with the same program, options and data");
  }
  gather(world, Topic::start);
}

}  // namespace etude::detail
