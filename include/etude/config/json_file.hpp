// Reads a JSON file of settings.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <vector>

#include "etude/config/section.hpp"
#include "etude/formats/text_file.hpp"

namespace etude {

/// Refuses a key that is there twice, a file over 1 MiB, and one that is more than 64 levels deep.
inline Config load_json(const std::filesystem::path& path) {
  detail::LineReader lines(path);
  std::string text;
  for (std::string line; lines.next(line);) {
    text += line + "\n";
    if (text.size() > (1U << 20U)) {
      lines.fail("the file is larger than 1 MiB: check that it is the right one");
    }
  }
  using Event = nlohmann::json::parse_event_t;
  std::vector<std::set<std::string>> keys;
  const auto inspect = [&](int depth, Event event, const nlohmann::json& parsed) {
    if (depth > 64) {
      throw InputError(path.string() + " is more than 64 levels deep: check that it is the right file");
    }
    if (event == Event::object_start) {
      keys.emplace_back();
    } else if (event == Event::object_end) {
      keys.pop_back();
    } else if (event == Event::key && !keys.back().insert(parsed.get<std::string>()).second) {
      throw InputError(path.string() + ": the key " + parsed.dump() + " is there twice: remove one");
    }
    return true;
  };
  try {
    return {nlohmann::json::parse(text, inspect, /*allow_exceptions=*/true, /*ignore_comments=*/true),
            {{"", path.string()}}};
  } catch (const nlohmann::json::exception& error) {
    const std::string message = error.what();
    throw InputError(path.string() + " is not JSON:" + message.substr(message.find(']') + 1));
  }
}

}  // namespace etude
