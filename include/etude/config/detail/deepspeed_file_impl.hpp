// The definitions for etude/config/deepspeed_file.hpp.
#pragma once

#include <string>
#include <vector>

#include "etude/config/deepspeed_file.hpp"

namespace etude {

ETUDE_INLINE void DeepSpeedFile::check(Run& run) const {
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
  const auto warn = [&](const std::string& message) { run.tell({.kind = NoticeKind::warning, .message = message}); };
  if (const std::int64_t batches = run.options().accum_grad * run.world().size();
      batches_per_update > 0 && batches != batches_per_update) {
    warn(concat(path, " asks for updates of ", batches_per_update, " batches through train_batch_size, but accum_grad ",
                "and the number of ranks make them ", batches));
  }
  for (const auto& [key, config_key, value] : defaults) {
    if (own.contains(config_key) && own.at(config_key) != value) {
      warn(concat(path, " has no ", key, ", which DeepSpeed would take as ", value.dump(), ", but this run has ",
                  own.at(config_key).dump(), ": state it in the file"));
    }
  }
  for (const auto& section : sections.items()) {
    unused.push_back(section.key());
  }
  for (const Notice& notice : notices) {
    run.tell(notice);
  }
  if (!unused.empty()) {
    warn(concat("the trainer was built with parts of its own, so these in ", path,
                " have no effect: ", detail::list_of(unused), "; merge_deepspeed puts them to use"));
  }
}

}  // namespace etude
