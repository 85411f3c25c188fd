// Looks up keys such as "train_conf.max_epoch" in a Config.
#pragma once

#include <string>

#include "etude/config/section.hpp"

namespace etude::detail {

inline nlohmann::json::json_pointer pointer_to(const std::string& dotted) {
  nlohmann::json::json_pointer pointer;
  for (const std::string& part : split(dotted, '.')) {
    pointer /= part;
  }
  return pointer;
}

/// Null where the config does not have the key.
inline nlohmann::json value_at(const Config& config, const std::string& dotted) {
  try {
    return config.values.at(pointer_to(dotted));
  } catch (const nlohmann::json::exception&) {
    return nullptr;
  }
}

inline std::string origin_of(const Config& config, const std::string& dotted) {
  return config.origins.contains(dotted) ? config.origins.at(dotted) : "the config";
}

}  // namespace etude::detail
