// Tells the form of one manifest, and reads it.
#pragma once

#include <algorithm>
#include <array>
#include <cctype>
#include <filesystem>
#include <string>
#include <vector>

#include "etude/data/detail/forms/json_forms.hpp"
#include "etude/data/detail/forms/kaldi.hpp"

namespace etude::detail {

inline bool is_scp(const std::filesystem::path& path) {
  return is_kaldi_file(path, "wav.scp") || is_kaldi_file(path, "feats.scp");
}

inline std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

/// Whether the name is that of a tar file, which may be compressed.
inline bool has_tar_name(const std::filesystem::path& path) {
  const std::string name = lower_case(path.filename());
  static constexpr std::array endings{".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".tar.lz4"};
  return std::ranges::any_of(endings, [&](const char* ending) { return name.ends_with(ending); });
}

[[noreturn]] inline void refuse_list_line(const LineReader& reader, const std::string& line) {
  reader.fail(concat("'", line.substr(0, 200),
                     "' is neither a JSON object nor the path of a manifest: correct it. For ",
                     "Kaldi's files, name their folder or their wav.scp"));
}

/// The manifests that a list names, one on each line.
inline std::vector<std::filesystem::path> read_list(LineReader& reader) {
  std::vector<std::filesystem::path> paths;
  for (std::string line; reader.next_filled(line);) {
    if (has_tar_name(line)) {
      throw NeedsIndex(concat(reader.name(), ":", reader.number(), ": this is a shard"));
    }
    const Utterance place{.source = line, .file = std::make_shared<const std::string>(reader.name())};
    if (std::error_code code; !std::filesystem::exists(paths.emplace_back(place.audio_path()), code)) {
      refuse_list_line(reader, line);
    }
  }
  return paths;
}

/// Gives the paths in it if it is a list of manifests, and otherwise adds its utterances.
inline std::vector<std::filesystem::path> read_one(std::filesystem::path path, ManifestBuilder& manifest,
                                                   LhotseReader& cuts, bool may_add) {
  if (std::error_code code; std::filesystem::is_directory(path, code)) {
    const std::filesystem::path scp = plain_or_gzipped(path / "wav.scp");
    if (scp.empty()) {
      throw InputError(path.string() + " is a folder without a wav.scp: name a manifest in it");
    }
    path = scp;
  }
  if (manifest.index() == nullptr && (has_tar_name(path) || is_kaldi_file(path, "feats.scp"))) {
    throw NeedsIndex(path.string() + (has_tar_name(path) ? " is a shard" : " lists features"));
  }
  LineReader reader(path, manifest.on_progress());
  std::string first;
  const bool filled = reader.next_filled(first);
  reader.put_back(first);
  const bool json = first.starts_with('{') || first.starts_with('[');
  if (filled && !json && !is_scp(path)) {
    return read_list(reader);
  }
  if (!may_add) {
    throw InputError(path.string() +
                     " is one manifest, and data_split_num needs a list of them: split it, and list the parts");
  }
  bool empty = true;
  if (is_scp(path)) {
    empty = !KaldiReader(path, manifest).read();
  } else {
    JsonRows rows(reader, [&](JsonRow row) {
      add_row(std::move(row), manifest, cuts);
      empty = false;
    });
    if (first.starts_with('[')) {
      rows.read_list();
    } else if (manifest.index() != nullptr) {
      rows.read_lines(manifest.index()->options->num_workers);
    } else {
      rows.read_lines();
    }
  }
  if (empty) {
    throw InputError(path.string() + " has no utterances: write one on each line");
  }
  return {};
}

}  // namespace etude::detail
