// Configs from YAML, with command-line overrides. Not part of etude.hpp, since it needs yaml-cpp.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>

#include "etude/config/detail/yaml_converter.hpp"
#include "etude/config/secrets.hpp"
#include "etude/config/section.hpp"
#include "etude/formats/text_file.hpp"

namespace etude {

/// Reads a YAML file, or a JSON file. Throws InputError if the file cannot be read or parsed.
inline Config load_yaml(const std::filesystem::path& path) {
  const std::string text = detail::read_settings(path, 16);
  Config config;
  config.values = detail::YamlReader(config, path.string(), /*has_lines=*/true).parse(text, "");
  if (!config.values.is_object()) {
    throw InputError(path.string() + " holds no settings: write them as `key: value` lines");
  }
  return config;
}

/// Applies one override as Hydra does: `++a.b=value` sets a key, `+a.b=value` only adds a key, and `a.b=value` only
/// changes a key. The value is YAML. A `{...}` is merged into a section that is there. Throws InputError if the
/// override is malformed, or may not set that key.
inline void apply_override(Config& config, const std::string& argument) {
  const std::size_t pluses = argument.find_first_not_of('+');
  const std::size_t equals = argument.find('=');
  const std::string shown = cut_at_secret(argument);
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
  const std::string text = argument.substr(equals + 1);
  const bool merges = target->is_object() && text.starts_with('{');
  if (pluses < 2 && existed == (pluses == 1) && !merges) {
    throw InputError(name + ": the config " + (existed ? "already has " : "has no ") + path + "; write ++" +
                     shown.substr(pluses) + " to set it anyway");
  }
  // Only brackets and quotes are read as YAML, so that a path may hold '#', ':' or '*'.
  nlohmann::json value = text;
  if (!detail::is_secret(path) || detail::plain_scalar(text).is_boolean()) {
    const bool is_yaml = text == "null" || text.find_first_of("[{\"'") == 0;
    value =
        is_yaml ? detail::YamlReader(config, name, /*has_lines=*/false).parse(text, path) : detail::plain_scalar(text);
  }
  detail::merge_override(config, *target, value, path, name, /*may_add=*/pluses > 0);
  // Any key may turn out to be unknown, and its value a secret under a misspelt name. So a place leaves the value out.
  for (auto& [key, origin] : config.origins) {
    if (origin == name) {
      origin = "the override " + argument.substr(0, equals);
    }
  }
}

/// YAML that `load_yaml` reads back as the same values.
inline std::string to_yaml(const nlohmann::json& values) {
  YAML::Emitter out;
  detail::emit(out, values);
  return std::string(out.c_str()) + "\n";
}

}  // namespace etude
