// Reads a JSON file of settings.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>

#include "etude/config/section.hpp"
#include "etude/formats/strict_json.hpp"
#include "etude/formats/text_file.hpp"

namespace etude {

/// Refuses a key that is there twice, a file over 1 MiB, and one that is more than 64 levels deep.
inline Config load_json(const std::filesystem::path& path) {
  const std::string text = detail::read_settings(path, 1);
  try {
    return {detail::StrictJson::parse(text, /*comments=*/true), {{"", path.string()}}};
  } catch (const detail::StrictJson::Malformed& error) {
    throw InputError(path.string() + " is not JSON:" + error.what());
  } catch (const InputError& error) {
    throw InputError(path.string() + ": " + error.what());
  }
}

}  // namespace etude
