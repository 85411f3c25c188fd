// Times several contenders on one workload, in turn, so that a machine's changing speed affects them alike.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "support/process.hpp"

namespace bench {

struct Settings {
  int rounds = 9;
  /// A Python that has torch and funasr; without one, only the C++ contenders run.
  std::string python{};
  std::string peers_script{};
};

/// `round()` does one round's work, and gives its "ms" and any other figures.
struct Contender {
  std::string name;
  std::function<nlohmann::json()> round;
};

/// A workload in peers.py. It stays alive between rounds, so that starting Python is not timed.
inline Contender peer(const Settings& settings, const std::string& name, const std::vector<std::string>& workload) {
  std::vector<std::string> command{settings.python, settings.peers_script};
  command.insert(command.end(), workload.begin(), workload.end());
  const auto process =
      std::make_shared<support::Process>(command, std::vector<std::string>{}, /*capture_errors=*/false);
  const auto answer = [process, name] {
    while (const auto line = process->read_line(600)) {
      if (line->starts_with("{\"")) {
        return nlohmann::json::parse(*line);
      }
    }
    throw etude::InputError("the peer '" + name + "' ended early: --python must have torch and funasr");
  };
  answer();
  return {name, [process, answer] {
            process->write_line("round");
            return answer();
          }};
}

/// For each contender: the median, least and most milliseconds, and the other figures of the untimed first round.
inline nlohmann::ordered_json contest(const std::vector<Contender>& contenders, int rounds) {
  nlohmann::ordered_json results;
  std::vector<std::vector<double>> times(contenders.size());
  for (int round = 0; round <= rounds; ++round) {
    for (std::size_t i = 0; i < contenders.size(); ++i) {
      nlohmann::json figures = contenders[i].round();
      if (round == 0) {
        figures.erase("ms");
        results[contenders[i].name] = figures;
      } else {
        times[i].push_back(figures.at("ms"));
      }
    }
  }
  for (std::size_t i = 0; i < contenders.size(); ++i) {
    std::ranges::sort(times[i]);
    results[contenders[i].name].update(
        {{"median_ms", times[i][times[i].size() / 2]}, {"min_ms", times[i].front()}, {"max_ms", times[i].back()}});
  }
  return results;
}

/// The loop's own cost, on a model whose arithmetic is next to nothing.
nlohmann::ordered_json overhead(const Settings& settings);

/// How long a save holds training up.
nlohmann::ordered_json saves(const Settings& settings);

}  // namespace bench
