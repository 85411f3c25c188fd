// The ids by which a manifest tells which of its files other checkpoints share.
#pragma once

#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <string>

#include "etude/checkpoint/detail/write_files.hpp"

namespace etude::detail {

/// The key in a manifest's entry. A file gets its id when it is written, and keeps that id through links and copies.
inline constexpr const char* kFileId = "id";

/// By the files' names.
using FileIds = std::map<std::string, std::string>;

/// Takes a manifest's text. A damaged manifest has no ids.
inline FileIds file_ids_of(const std::string& manifest) {
  FileIds ids;
  try {
    const nlohmann::json files = nlohmann::json::parse(manifest).at("files");
    for (const auto& item : files.items()) {
      if (item.value().contains(kFileId)) {
        ids[item.key()] = item.value().at(kFileId).get<std::string>();
      }
    }
  } catch (const nlohmann::json::exception&) {
    return {};
  }
  return ids;
}

inline FileIds file_ids_in(const std::filesystem::path& checkpoint) {
  return file_ids_of(concat(std::ifstream(checkpoint / kManifestFile).rdbuf()));
}

}  // namespace etude::detail
