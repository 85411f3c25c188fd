// Frozen weights are not written at every save. A checkpoint gets a hard link to an earlier checkpoint's file, so each
// is still a whole folder.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "etude/checkpoint/detail/file_ids.hpp"
#include "etude/checkpoint/detail/history.hpp"
#include "etude/checkpoint/detail/write_files.hpp"

namespace etude::detail {

/// One rank's file of frozen parameters. It is read as one more file of the part "model". The work is done on the
/// training thread, from the module's own tensors, so that the host's copy of the state needs no room for them.
class FrozenFile {
 public:
  struct Folders {
    /// The new checkpoint's.
    std::filesystem::path partial{};
    /// The folders that may have a file to link to, the newest first.
    std::vector<std::filesystem::path> earlier{};
    /// The checkpoint that the run goes back to if the new checkpoint is damaged. The two never share a file, so a run
    /// has two copies of its frozen weights, and uses them in turn.
    std::filesystem::path fallback{};
  };

  FrozenFile(int rank, StageProbe probe) : name_(file_of("model.frozen", rank)), probe_(std::move(probe)) {}

  /// Moves the frozen parameters out of `state` and into the new checkpoint, and gives the manifest's entries. They
  /// stay in the state, for the writer and its retries, after any failure, and if they have changed since the last
  /// save, as a teacher's running average does.
  nlohmann::json place(RunState& state, const NamedTensors& parameters, const Folders& folders) {
    const Pieces pieces = frozen_in(state, parameters);
    nlohmann::json entries = nlohmann::json::object();
    if (pieces.empty() || !can_link_) {
      return entries;
    }
    const torch::NoGradGuard no_grad;
    const std::filesystem::path path = folders.partial / name_;
    try {
      const std::filesystem::path source = source_in(folders);
      const Scan scan = scan_of(pieces, source);
      if (const std::string before = std::exchange(checksum_, scan.checksum); !before.empty() && before != checksum_) {
        return entries;
      }
      make_folder(folders.partial);
      if (!scan.is_in_source) {
        entries[name_] = write_listed(path, probe_, [&](const auto& write) { write_pieces(write, pieces); });
      } else if (link(source, path)) {
        entries[name_] = {{"bytes", scan.bytes}, {"xxh64", scan.checksum}};
      } else {
        return entries;
      }
      const std::string id = scan.is_in_source ? id_in(source.parent_path()) : "";
      entries[name_][kFileId] = id.empty() ? random_id() : id;
    } catch (const Error&) {
      remove_tree(path);
      return nlohmann::json::object();
    }
    std::erase_if(state.parts.at("model"), [&](const auto& piece) { return pieces.contains(piece.first); });
    return entries;
  }

 private:
  using Pieces = std::map<std::string, TensorShard>;

  /// The file that the present values would make.
  struct Scan {
    std::string checksum{};
    std::uint64_t bytes = 0;
    bool is_in_source = false;
  };

  /// Fewer bytes are not worth a file that checkpoints share.
  static constexpr std::size_t kLeastBytes = std::size_t{1} << 20U;

  static Pieces frozen_in(const RunState& state, const NamedTensors& parameters) {
    Pieces pieces;
    std::size_t bytes = 0;
    const auto model = state.parts.find("model");
    for (const auto& [name, parameter] : parameters) {
      if (!parameter.requires_grad() && model != state.parts.end() && model->second.contains(name)) {
        bytes += (pieces[name] = model->second.at(name)).tensor.nbytes();
      }
    }
    return bytes < kLeastBytes ? Pieces{} : pieces;
  }

  /// Empty if the checkpoint has no such file, or its manifest is damaged.
  std::string id_in(const std::filesystem::path& checkpoint) const { return file_ids_in(checkpoint)[name_]; }

  /// Fetching a run from its mirror undoes the links, but the mirror's files of one id still stem from one upload.
  bool share_file(const std::filesystem::path& a, const std::filesystem::path& b) const {
    std::error_code missing;
    if (a == b || std::filesystem::equivalent(a / name_, b / name_, missing)) {
      return true;
    }
    const std::string id = id_in(a);
    return !id.empty() && id == id_in(b);
  }

  /// The file to link to, or an empty path. A symbolic link leads to what a user has moved out of the run.
  std::filesystem::path source_in(const Folders& folders) const {
    const auto found = std::ranges::find_if(folders.earlier, [&](const std::filesystem::path& folder) {
      std::error_code missing;
      return !std::filesystem::is_symlink(folder, missing) &&
             std::filesystem::is_regular_file(std::filesystem::symlink_status(folder / name_, missing)) &&
             (folders.fallback.empty() || !share_file(folder, folders.fallback));
    });
    return found == folders.earlier.end() ? std::filesystem::path() : *found / name_;
  }

  /// Compares every byte, since neither a write to a frozen weight nor damage to a file need leave any other trace.
  static Scan scan_of(const Pieces& pieces, const std::filesystem::path& source) {
    constexpr std::size_t block = std::size_t{1} << 20U;
    std::optional<InputFile> file;
    if (!source.empty()) {
      file.emplace(source);
    }
    Checksum checksum;
    std::uint64_t size = 0;
    write_pieces(
        [&](std::string_view bytes) {
          checksum.add(bytes);
          for (std::size_t done = 0; file && done < bytes.size(); done += block) {
            if (const std::string_view own = bytes.substr(done, block);
                file->read_up_to(size + done, own.size()) != own) {
              file.reset();
            }
          }
          size += bytes.size();
        },
        pieces);
    return {.checksum = checksum.text(), .bytes = size, .is_in_source = file && file->size() == size};
  }

  /// On a file system without links, all later saves are left to the writer.
  bool link(const std::filesystem::path& source, const std::filesystem::path& path) {
    std::error_code unlinkable;
    probe_("link");
    std::filesystem::create_hard_link(source, path, unlinkable);
    can_link_ = !unlinkable;
    if (can_link_) {
      File(path, O_RDONLY).sync();  // the count of links
    }
    return can_link_;
  }

  std::string name_;
  StageProbe probe_;
  std::string checksum_;  // of the last save's values
  bool can_link_ = true;
};

}  // namespace etude::detail
