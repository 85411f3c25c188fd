// What a DeepSpeed JSON file says.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "etude/core/run.hpp"
#include "etude/parallel/deepspeed_policy.hpp"

namespace etude {

/// A DeepSpeed JSON file, as `read_deepspeed` gives it.
struct DeepSpeedFile {
  /// Something that the file says about the rest of the trainer.
  struct Setting {
    /// Its key in the file, and the key of the same thing in a FunASR config.
    std::string key{};
    std::string config_key{};
    nlohmann::json value{};
  };

  std::string path{};
  DeepSpeedOptions options{.stage = 0};
  std::vector<Setting> settings{};
  /// The file's `optimizer` and `scheduler`, until `merge_deepspeed` has taken them.
  nlohmann::json sections = nlohmann::json::object();
  /// Whether the precision is "auto".
  bool auto_precision = false;
  /// What to tell the user when the run starts, such as the keys that have no effect here.
  std::vector<Notice> notices{};

  /// Refuses a run whose options are at odds with the file, and tells it what has no effect.
  void check(Run& run) const {
    using detail::concat;
    const nlohmann::json own{{"train_conf.accum_grad", run.options().accum_grad},
                             {"train_conf.grad_clip", run.options().grad_clip}};
    std::vector<std::string> unused;
    for (const auto& [key, config_key, value] : settings) {
      if (own.contains(config_key) && own.at(config_key) != value) {
        throw InputError(concat(path, " sets ", key, " to ", value.dump(), ", but FitOptions has ",
                                config_key.substr(config_key.find('.') + 1), " at ", own.at(config_key).dump(),
                                ": make them agree, or write \"auto\" in the file"));
      }
      if (config_key.starts_with("train_conf.loss_scaler")) {
        unused.push_back(key);
      }
    }
    for (const auto& section : sections.items()) {
      unused.push_back(section.key());
    }
    for (const Notice& notice : notices) {
      run.tell(notice);
    }
    if (!unused.empty()) {
      run.tell({.kind = NoticeKind::warning,
                .message = concat("the trainer was built with parts of its own, so these in ", path,
                                  " have no effect: ", detail::list_of(unused), "; merge_deepspeed puts them to use")});
    }
  }
};

}  // namespace etude
