// The definitions for etude/config/json_file.hpp.
#pragma once

#include <filesystem>
#include <string>

#include "etude/config/json_file.hpp"
#include "etude/formats/detail/strict_json.hpp"

namespace etude {

ETUDE_INLINE Config load_json(const std::filesystem::path& path) {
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
