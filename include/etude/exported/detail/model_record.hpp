// What a `.pt2` file says about its model, apart from the graphs and the tensors.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "etude/exported/detail/archive.hpp"

namespace etude::detail::pt2 {

/// It does not change once the file has been read, and a module's copies share it.
struct ModelRecord {
  /// The version of `extra/etude.json`.
  static constexpr std::int64_t kVersion = 1;

  struct Term {
    std::string name{};
    std::size_t loss = 0;  // these two are places among the outputs
    std::size_t weight = 0;
    double scale = 1;
  };

  /// Reads what `etude-export` has added to the file.
  void read_extras(Archive& archive) {
    if (archive.has("extra/etude.json")) {
      metadata = archive.parse("extra/etude.json");
      read_metadata();
    }
    for (const std::string& name : archive.names_in("extra/files/")) {
      if (("/" + name + "/").find("/../") != std::string::npos || name.starts_with('/')) {
        refuse_damaged("the name '" + name + "' leads out of its folder");
      }
      files[name] = archive.text("extra/files/" + name);
    }
  }

  nlohmann::json metadata{};
  std::map<std::string, std::string> files{};
  std::optional<std::size_t> loss{};  // these three are places among the outputs
  std::optional<std::size_t> weight{};
  std::map<std::string, std::size_t> stats{};
  std::vector<Term> terms{};
  std::set<std::string> counts_labels{};  // the graphs to which the loader has added the weight, as the last output
  std::string python_class{};
  std::int64_t min_batch = 0;
  std::int64_t min_eval_batch = 0;
  /// As in GraphContext.
  std::string trains_at{};
  std::map<std::string, std::string> module_types{};

 private:
  void read_metadata() {
    if (const std::int64_t version = integer_in(metadata.at("version")); version != kVersion) {
      throw Refusal(concat("it has the version ", version, " of etude-export's format, and this etude reads ", kVersion,
                           ": upgrade etude"));
    }
    const auto place_of = [&outputs = array_in(metadata.at("outputs"))](const nlohmann::json& name) {
      const auto found = std::ranges::find(outputs, name);
      expect(found != outputs.end(), "the loss, the weight or a stat is none of the outputs");
      return static_cast<std::size_t>(found - outputs.begin());
    };
    if (!metadata.at("loss").is_null()) {
      loss = place_of(metadata.at("loss"));
    }
    if (!metadata.at("weight").is_null()) {
      weight = place_of(metadata.at("weight"));
    }
    for (const nlohmann::json& name : array_in(metadata.at("stats"))) {
      stats[string_in(name)] = place_of(name);
    }
    const nlohmann::json listed = metadata.value("terms", nlohmann::json::array());
    for (const nlohmann::json& term : array_in(listed)) {
      terms.push_back({.name = string_in(term.at("name")),
                       .loss = place_of(term.at("name")),
                       .weight = place_of(term.at("weight")),
                       .scale = term.at("scale").get<double>()});
    }
    min_batch = integer_in(metadata.at("min_batch")) > 1 ? 2 : 1;
    min_eval_batch = integer_in(metadata.at("min_eval_batch")) > 1 ? 2 : 1;
  }
};

}  // namespace etude::detail::pt2
