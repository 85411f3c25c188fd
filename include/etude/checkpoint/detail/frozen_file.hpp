// Frozen weights are written once. Later checkpoints get a hard link to that file, so each is still a whole folder.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <utility>

#include "etude/checkpoint/detail/reader.hpp"

namespace etude::detail {

/// One rank's file of frozen parameters. It is read as one more file of the part "model". The work is done on the
/// training thread, from the module's own tensors, so that the host's copy of the state needs no room for them.
class FrozenFile {
 public:
  FrozenFile(int rank, StageProbe probe) : name_(file_of("model.frozen", rank)), probe_(std::move(probe)) {}

  /// Lets the next save link to the file of a checkpoint that has just been verified.
  void adopt(const CheckpointReader& saved) {
    const std::filesystem::path path = std::filesystem::path(saved.place()) / name_;
    last_ = {path, saved.checksum_of(name_), stamp_of(path)};
  }

  /// Moves the frozen parameters out of `state` and into the folder `partial`, whose name will be `committed`. Gives
  /// the manifest's entries. After any failure they stay in the state, for the writer and its retries.
  nlohmann::json place(RunState& state, const NamedTensors& parameters, const std::filesystem::path& partial,
                       const std::filesystem::path& committed) {
    const Pieces pieces = frozen_in(state, parameters);
    nlohmann::json entries = nlohmann::json::object();
    if (pieces.empty() || !can_link_) {
      return entries;
    }
    const torch::NoGradGuard no_grad;
    const std::filesystem::path path = partial / name_;
    try {
      make_folder(partial);
      if (is_unchanged(pieces)) {
        std::error_code unlinkable;
        std::filesystem::create_hard_link(last_.path, path, unlinkable);
        can_link_ = !unlinkable;
        if (!can_link_) {
          return entries;
        }
        File(path, O_RDONLY).sync();  // the count of links
      } else {
        const auto fill = [&](const auto& write) { write_pieces(write, pieces); };
        last_ = {path, write_listed(path, probe_, fill).at("xxh64"), stamp_of(path)};
      }
    } catch (const Error&) {
      remove_tree(path);
      return entries;
    }
    last_.path = committed / name_;
    std::erase_if(state.parts.at("model"), [&](const auto& piece) { return pieces.contains(piece.first); });
    entries[name_] = {{"bytes", last_.stamp.first}, {"xxh64", last_.checksum}};
    return entries;
  }

 private:
  using Pieces = std::map<std::string, TensorShard>;
  /// A file's size and the time of its last change.
  using Stamp = std::pair<std::uintmax_t, std::filesystem::file_time_type>;

  struct Written {
    std::filesystem::path path{};
    std::string checksum{};
    Stamp stamp{};
  };

  /// Fewer bytes are not worth a file that checkpoints share.
  static constexpr std::size_t kLeastBytes = std::size_t{1} << 20U;

  static Stamp stamp_of(const std::filesystem::path& path) {
    std::error_code missing;
    return {std::filesystem::file_size(path, missing), std::filesystem::last_write_time(path, missing)};
  }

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

  /// The values are compared, since a callback may write to a frozen weight in ways that leave no other trace.
  bool is_unchanged(const Pieces& pieces) const {
    if (last_.checksum.empty() || !std::filesystem::is_regular_file(status_of(last_.path)) ||
        stamp_of(last_.path) != last_.stamp) {
      return false;
    }
    Checksum checksum;
    write_pieces([&](std::string_view bytes) { checksum.add(bytes); }, pieces);
    return checksum.text() == last_.checksum;
  }

  /// A symbolic link is not followed: a link to that link could lose its target.
  static std::filesystem::file_status status_of(const std::filesystem::path& path) {
    std::error_code missing;
    return std::filesystem::symlink_status(path, missing);
  }

  std::string name_;
  StageProbe probe_;
  Written last_;
  bool can_link_ = true;
};

}  // namespace etude::detail
