// What the callbacks that tie an output folder to its recipe have in common.
#pragma once

#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "etude/config/secrets.hpp"
#include "etude/core/run.hpp"
#include "etude/formats/files.hpp"

namespace asr {

using Keys = std::vector<std::string>;
/// The content of each file, by its name.
using Files = std::map<std::string, std::string>;

/// Gives a file that is about to get another `text` a number, unless the trainer has set a copy aside with weights.
inline void keep_copy(const std::filesystem::path& path, const std::string& text) {
  const auto content = [](const std::filesystem::path& file) {
    return std::string(std::istreambuf_iterator<char>(std::ifstream(file, std::ios::binary).rdbuf()), {});
  };
  if (!std::filesystem::exists(path) || content(path) == text) {
    return;
  }
  std::filesystem::path copy;
  for (int number = 1; copy.empty() || (std::filesystem::exists(copy) && content(copy) != content(path)); ++number) {
    copy = path.string() + "." + std::to_string(number);
  }
  std::filesystem::rename(path, copy);
}

/// Writes the files that describe the model, and tells the notices. Call it on rank 0 when the run begins.
inline void begin_folder(etude::Run& run, const std::filesystem::path& dir, const Files& files,
                         const std::vector<etude::Notice>& notices) {
  for (const auto& [name, text] : files) {
    if (!run.resumed()) {
      keep_copy(dir / name, text);
    }
    etude::save_text(dir / name, text);
  }
  for (const etude::Notice& notice : notices) {
    run.tell(notice);
  }
}

/// The config's values under these JSON pointers, by dotted key.
inline etude::Facts values_of(const nlohmann::json& config, const Keys& prefixes) {
  const nlohmann::json flat = config.flatten();
  etude::Facts facts;
  for (const auto& item : flat.items()) {
    if (!item.value().is_null() &&
        std::ranges::any_of(prefixes, [&](const std::string& prefix) { return item.key().starts_with(prefix); })) {
      std::string key = item.key().substr(1);
      std::ranges::replace(key, '/', '.');
      facts[key] = item.value().dump();
    }
  }
  return facts;
}

/// How two results of `values_of` differ, in words; empty if they do not. Secrets and idle keys do not count.
inline std::string changes(const nlohmann::json& before, const nlohmann::json& now, const Keys& idle_keys = {}) {
  const auto value_of = [](const std::string& text) { return nlohmann::json::parse(text, nullptr, false); };
  nlohmann::json all = before;
  all.update(now);
  all = etude::without_secrets(std::move(all));
  std::ostringstream text;
  for (const auto& item : all.items()) {
    if (std::ranges::any_of(idle_keys, [&](auto& key) { return (item.key() + ".").starts_with(key + "."); })) {
      continue;
    }
    const std::string was = before.value(item.key(), "absent");
    // One writer has 1 where another has 1.0.
    if (const std::string is = now.value(item.key(), "absent"); was != is && !(value_of(was) == value_of(is))) {
      text << (text.view().empty() ? "" : ", ") << item.key() << " was " << was << " and is " << is;
    }
  }
  return text.str();
}

}  // namespace asr
