// The weights that a run starts from. A resume takes its checkpoint's weights, so it cannot be given others.
#pragma once

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "etude/checkpoint/pretrained.hpp"

namespace asr {

struct StartingWeights {
  /// The checksum of an exported model's trained weights, if it has any.
  std::string exported{};
  /// Each `init_param`'s file.
  std::vector<std::string> files{};
  /// Which parts of those files go where.
  nlohmann::json parts = nlohmann::json::array();
  NLOHMANN_DEFINE_TYPE_INTRUSIVE(StartingWeights, exported, files, parts)

  void add(const etude::PretrainedOptions& options) {
    const std::filesystem::path path = (options.path / "").lexically_normal().parent_path();
    // JSON holds only UTF-8.
    files.push_back(nlohmann::json::parse(
        nlohmann::json(path.string()).dump(-1, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace)));
    parts.push_back({options.src, options.dst, options.excludes, options.file_excludes});
    for (const etude::ScopeRule& rule : options.scope_map) {
      parts.push_back({rule.file, rule.model});
    }
  }

  /// What `add` was given. A tensor of another shape was either refused at the start, or ignored.
  std::vector<etude::PretrainedOptions> options() const {
    std::vector<etude::PretrainedOptions> all;
    for (const nlohmann::json& part : parts) {
      if (part.size() == 2 && !all.empty()) {
        all.back().scope_map.push_back({part.at(0), part.at(1)});
      } else {
        all.push_back({.path = files.at(all.size()),
                       .excludes = part.at(2),
                       .ignore_init_mismatch = true,
                       .src = part.at(0),
                       .dst = part.at(1),
                       .file_excludes = part.at(3)});
      }
    }
    return all;
  }

  /// Throws unless these are the weights that the run in `dir` began with. A resume need not name them again.
  void require_same(const StartingWeights& began_with, const std::filesystem::path& dir) const {
    const auto same_file = [](const std::string& a, const std::string& b) {
      std::error_code code;
      return a == b || std::filesystem::equivalent(a, b, code);
    };
    const std::string start = "cannot resume in " + dir.string() + ": the run began with ";
    if (exported != began_with.exported) {
      throw etude::InputError(start + "other weights than exported_model has. Name the run's own export, or train " +
                              "into a new folder");
    }
    if (!files.empty() && !(std::ranges::equal(files, began_with.files, same_file) && parts == began_with.parts)) {
      throw etude::InputError(start + (began_with.files.empty() ? "no init_param" : began_with.in_words()) +
                              ", and the config has " + in_words() +
                              (files == began_with.files ? ", with other excludes or scopes" : "") +
                              ". Remove init_param to go on, or train into a new folder to start from it");
    }
  }

 private:
  std::string in_words() const { return "the init_param " + c10::Join(" and ", files); }
};

}  // namespace asr
