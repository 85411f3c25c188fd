// Writes the files of one checkpoint. docs/checkpoint-format.md describes them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "etude/checkpoint/detail/checked_options.hpp"
#include "etude/core/detail/checksum.hpp"
#include "etude/formats/detail/exact_json.hpp"
#include "etude/formats/detail/safetensors.hpp"
#include "etude/formats/files.hpp"
#include "etude/policy/checkpointer.hpp"

namespace etude::detail {

/// The version of the checkpoints that this etude writes. Every earlier version is read.
inline constexpr int kCheckpointFormat = 1;
inline constexpr const char* kManifestFile = "manifest.json";
inline constexpr const char* kStateFile = "state.json";

inline std::string file_of(const std::string& part, int rank) { return concat(part, ".", rank, ".safetensors"); }

/// Writes and syncs a file, and gives its entry for the manifest. `fill(write)` supplies the bytes.
template <class Fill>
nlohmann::json write_listed(const std::filesystem::path& path, const StageProbe& probe, const Fill& fill) {
  const File file(path, O_WRONLY | O_CREAT | O_TRUNC);
  Checksum checksum;
  std::uint64_t size = 0;
  fill([&](std::string_view bytes) {
    probe("write");
    file.write(bytes);
    checksum.add(bytes);
    size += bytes.size();
  });
  probe("sync");
  file.sync();
  return {{"bytes", size}, {"xxh64", checksum.text()}};
}

/// Gives the bytes of a file of these tensors and slices to `write`.
inline void write_pieces(const std::function<void(std::string_view)>& write,
                         const std::map<std::string, TensorShard>& pieces) {
  NamedTensors tensors;
  nlohmann::json slices = nlohmann::json::object();
  for (const auto& [name, piece] : pieces) {
    tensors.emplace_back(name, piece.tensor);
    if (piece.slice) {
      slices[name] = {{"shape", piece.slice->shape}, {"begin", piece.slice->begin}};
    }
  }
  write_safetensors(write, tensors, {{"slices", slices.dump()}});
}

/// Writes one rank's tensors, a file for each part, and gives the files' entries by name.
inline nlohmann::json write_parts(const std::filesystem::path& folder, const RunState& state, int rank,
                                  const StageProbe& probe) {
  nlohmann::json files = nlohmann::json::object();
  for (const auto& part : state.parts) {
    if (!part.second.empty()) {
      const std::string name = file_of(part.first, rank);
      files[name] = write_listed(folder / name, probe, [&](const auto& write) { write_pieces(write, part.second); });
    }
  }
  return files;
}

/// Completes a folder whose tensors are in `files`, and gives the entries of all its files.
inline nlohmann::json write_manifest(const std::filesystem::path& folder, const nlohmann::json& values,
                                     nlohmann::json files, const StageProbe& probe) {
  files[kStateFile] =
      write_listed(folder / kStateFile, probe, [&](const auto& write) { write(dump_exact(values, 1) + "\n"); });
  const nlohmann::json manifest{{"format_version", kCheckpointFormat}, {"written_by", kVersion}, {"files", files}};
  files[kManifestFile] =
      write_listed(folder / kManifestFile, probe, [&](const auto& write) { write(manifest.dump(1) + "\n"); });
  sync_folder(folder);
  return files;
}

}  // namespace etude::detail
