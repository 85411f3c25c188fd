// Configs from YAML, with command-line overrides. Not part of etude.hpp, since it needs yaml-cpp.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>

#include "etude/config/resolve.hpp"
#include "etude/detail/config/yaml_converter.hpp"
#include "etude/formats/text_file.hpp"

namespace etude {

/// Reads a YAML file, or a JSON one.
inline Config load_yaml(const std::filesystem::path& path) {
  const std::string text = detail::read_settings(path, 16);
  Config config;
  config.values = detail::YamlReader(config, path.string(), /*has_lines=*/true).parse(text, "");
  if (!config.values.is_object()) {
    throw InputError(path.string() + " holds no settings: write them as `key: value` lines");
  }
  return config;
}

/// Applies one override as Hydra does: `++a.b=value` sets a key, `+a.b=value` only adds one, and `a.b=value` only
/// changes one. The value is YAML.
inline void apply_override(Config& config, const std::string& argument) {
  const std::size_t pluses = argument.find_first_not_of('+');
  const std::size_t equals = argument.find('=');
  // A misspelt key's value is as secret as the right one's.
  const bool secret = argument.substr(0, equals).find("wandb_t") != std::string::npos;
  const std::string shown =
      secret || detail::is_secret(argument.substr(0, equals)) ? argument.substr(0, equals) + "=..." : argument;
  const std::string name = "the override " + shown;
  const std::string path = equals == std::string::npos ? "" : argument.substr(pluses, equals - pluses);
  if (pluses > 2 || ("." + path + ".").find("..") != std::string::npos || !detail::is_utf8_text(argument)) {
    throw InputError(name + " is not understood: write it as ++section.key=value");
  }
  nlohmann::json* target = &config.values;
  bool existed = true;
  for (std::size_t start = 0, dot = 0; dot != std::string::npos; start = dot + 1) {
    dot = path.find('.', start);
    if (!target->is_object() && !target->is_null()) {
      throw InputError(name + ": " + path.substr(0, start - 1) + " is a value, not a section: set it whole");
    }
    const std::string key = path.substr(start, dot - start);
    existed = target->contains(key);
    if (!existed) {
      config.origins[path.substr(0, dot)] = name;
    }
    target = &(*target)[key];
  }
  if (pluses < 2 && existed == (pluses == 1)) {
    throw InputError(name + ": the config " + (existed ? "already has " : "has no ") + path + "; write ++" +
                     shown.substr(pluses) + " to set it anyway");
  }
  // Only brackets and quotes are read as YAML, so that a path may hold '#', ':' or '*'.
  const std::string text = argument.substr(equals + 1);
  std::erase_if(config.origins, [&](const auto& origin) { return origin.first.starts_with(path + "."); });
  config.origins[path] = name;
  if (detail::is_secret(path)) {
    *target = text;
  } else if (text == "null" || text.find_first_of("[{\"'") == 0) {
    *target = detail::YamlReader(config, name, /*has_lines=*/false).parse(text, path);
  } else {
    *target = detail::plain_scalar(text);
  }
}

/// YAML that `load_yaml` reads back as the same values.
inline std::string to_yaml(const nlohmann::json& values) {
  YAML::Emitter out;
  detail::emit(out, values);
  return std::string(out.c_str()) + "\n";
}

}  // namespace etude
