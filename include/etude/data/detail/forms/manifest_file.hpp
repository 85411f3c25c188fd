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
#include "etude/data/detail/forms/published_folder.hpp"
#include "etude/data/detail/forms/tables.hpp"

namespace etude::detail {

inline bool is_scp(const std::filesystem::path& path) {
  return is_kaldi_file(path, "wav.scp") || is_kaldi_file(path, "feats.scp");
}

/// Whether the name is that of a tar file, which may be compressed.
inline bool has_tar_name(const std::filesystem::path& path) {
  const std::string name = lower_case(path.filename());
  static constexpr std::array endings{".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".tar.lz4"};
  return std::ranges::any_of(endings, [&](const char* ending) { return name.ends_with(ending); });
}

[[noreturn]] inline void refuse_list_line(const LineReader& reader, const std::string& line) {
  if (const std::string name = lower_case(reader.name()); name.ends_with(".csv") || name.ends_with(".tsv")) {
    reader.fail(concat("'", line.substr(0, 200), "' is no header that etude knows: a table's first row names the ",
                       "columns 'file_name' and 'text', as Hugging Face's does, or 'path' and ",
                       "'sentence' with tabs and without quotes, as Common Voice's does"));
  }
  reader.fail(concat("'", line.substr(0, 200),
                     "' is neither a JSON object nor the path of a manifest: correct it. For ",
                     "Kaldi's files, name their folder or their wav.scp"));
}

/// The manifests that a list names, one on each line.
inline std::vector<std::filesystem::path> read_list(LineReader& reader) {
  std::vector<std::filesystem::path> paths;
  for (std::string line; reader.next_filled(line);) {
    if (has_tar_name(line) || has_parquet_name(line)) {
      throw NeedsIndex(concat(reader.name(), ":", reader.number(), ": this is a shard"));
    }
    const Utterance place{.source = line, .file = std::make_shared<const std::string>(reader.name())};
    if (std::error_code code; !std::filesystem::exists(paths.emplace_back(place.audio_path()), code)) {
      refuse_list_line(reader, line);
    }
  }
  return paths;
}

inline std::vector<std::filesystem::path> manifests_in(const std::filesystem::path& folder) {
  const std::filesystem::path scp = plain_or_gzipped(folder / "wav.scp");
  std::vector<std::filesystem::path> paths = scp.empty() ? published_tables_in(folder) : std::vector{scp};
  if (paths.empty()) {
    throw InputError(folder.string() + " is a folder without a wav.scp or metadata: name a manifest in it, such as " +
                     "Common Voice's train.tsv");
  }
  return paths;
}

/// Gives whether the file has any row.
inline bool read_json_rows(LineReader& reader, bool is_list, ManifestBuilder& manifest, LhotseReader& cuts) {
  bool filled = false;
  JsonRows rows(reader, [&](JsonRow row) {
    add_row(std::move(row), manifest, cuts);
    filled = true;
  });
  if (is_list) {
    rows.read_list();
  } else if (manifest.index() != nullptr) {
    rows.read_lines(manifest.index()->options->num_workers);
  } else {
    rows.read_lines();
  }
  return filled;
}

/// Gives the paths in it if it is a list of manifests, and otherwise adds its utterances.
inline std::vector<std::filesystem::path> read_one(const std::filesystem::path& path, ManifestBuilder& manifest,
                                                   LhotseReader& cuts, bool may_add) {
  if (std::error_code code; std::filesystem::is_directory(path, code)) {
    for (const std::filesystem::path& file : manifests_in(path)) {
      if (!read_one(file, manifest, cuts, may_add).empty()) {
        throw InputError(file.string() + " is a list of manifests, and no table: name it, in place of its folder");
      }
    }
    return {};
  }
  const bool is_shard = has_tar_name(path) || has_parquet_name(path);
  if (manifest.index() == nullptr && (is_shard || is_kaldi_file(path, "feats.scp"))) {
    throw NeedsIndex(path.string() + (is_shard ? " is a shard" : " lists features"));
  }
  LineReader reader(path, manifest.on_progress());
  std::string first;
  const bool filled = reader.next_filled(first);
  reader.put_back(first);
  const bool json = first.starts_with('{') || first.starts_with('[');
  const std::optional<TableForm> table = json ? std::nullopt : table_form(first);
  if (filled && !json && !is_scp(path) && !table) {
    return read_list(reader);
  }
  if (!may_add) {
    throw InputError(path.string() +
                     " is one manifest, and data_split_num needs a list of them: split it, and list the parts");
  }
  bool empty = true;
  if (is_scp(path)) {
    empty = !KaldiReader(path, manifest).read();
  } else if (table) {
    empty = !read_table(reader, *table, manifest);
  } else {
    empty = !read_json_rows(reader, first.starts_with('['), manifest, cuts);
  }
  if (empty) {
    throw InputError(path.string() + " has no utterances: write one on each line");
  }
  return {};
}

}  // namespace etude::detail
