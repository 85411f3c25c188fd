// The checks before the first update: what cannot be meant is refused, with the key that allows it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <vector>

#include "etude/checkpoint/pretrained.hpp"

namespace asr {

/// Counts cases of one kind, and keeps the first few to show.
struct Cases {
  std::int64_t count = 0;
  std::string shown{};

  void add(const std::string& text) {
    if (++count <= 5) {
      shown += (count > 1 ? ", " : "") + text;
    } else if (count == 6) {
      shown += ", ...";
    }
  }
};

/// The tokens of some transcripts that the model cannot write.
struct UnknownTokens {
  std::int64_t all = 0;
  std::int64_t unknown = 0;
  /// Which tokens, or where the first is.
  std::string examples{};
  NLOHMANN_DEFINE_TYPE_INTRUSIVE(UnknownTokens, all, unknown, examples)

  double share() const { return all > 0 ? static_cast<double>(unknown) / static_cast<double>(all) : 0; }
  std::string message() const {
    return c10::str(unknown, " of the transcripts' ", all, " tokens are unknown to the model: ", examples,
                    ". Write the transcripts in the case and with the punctuation of the model's tokens");
  }
};

/// Warns of a data set's unknown tokens, and throws if they make more than the share `limit`.
inline void check_tokens(const std::string& name, const UnknownTokens& tokens, double limit,
                         std::vector<etude::Notice>& notices) {
  if (tokens.share() > limit) {
    throw etude::InputError(c10::str(name, ": ", tokens.message(),
                                     ". To train on them as they are, set dataset_conf.max_unknown_share to ",
                                     std::ceil(100 * tokens.share()) / 100));
  }
  if (tokens.unknown > 0) {
    notices.push_back({.kind = etude::NoticeKind::warning, .message = name + ": " + tokens.message()});
  }
}

/// Throws if the files lack parameters that the user has not excluded, which would stay random. A LoRA adapter is meant
/// to start afresh.
inline void check_loaded(const std::vector<etude::LoadReport>& reports, const etude::ModuleView& module) {
  std::set<std::string> lacking;
  for (const etude::LoadReport& report : reports) {
    lacking.insert(report.missing.begin(), report.missing.end());
  }
  for (const etude::LoadReport& report : reports) {
    std::ranges::for_each(report.loaded, [&](const std::string& name) { lacking.erase(name); });
  }
  Cases random;
  const etude::NamedTensors parameters = module.parameters();
  for (const auto& [name, tensor] : parameters) {
    if (lacking.contains(name) && name.find("lora_") == std::string::npos) {
      random.add(name);
    }
  }
  if (random.count > 0) {
    throw etude::InputError(c10::str(reports.back().path, " lacks ", random.count, " of the model's ",
                                     parameters.size(), " parameters, which would stay random: ", random.shown,
                                     ". Use the model that the file was made for, name the new parts in excludes, or "
                                     "set ignore_init_mismatch to true"));
  }
}

}  // namespace asr
