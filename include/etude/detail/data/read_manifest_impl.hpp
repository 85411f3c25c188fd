// The definitions for etude/data/read_manifest.hpp.
#pragma once

#include "etude/core/version.hpp"
#include "etude/data/read_manifest.hpp"
#include "etude/detail/data/json_forms.hpp"
#include "etude/detail/data/kaldi.hpp"

namespace etude {

namespace detail {

inline bool is_scp(const std::filesystem::path& path) {
  return path.string().ends_with("wav.scp") || path.string().ends_with("wav.scp.gz");
}

/// The manifests that a list names, one on each line.
inline std::vector<std::filesystem::path> read_list(LineReader& reader) {
  std::vector<std::filesystem::path> paths;
  for (std::string line; reader.next_filled(line);) {
    if (line.ends_with(".tar") || line.ends_with(".tar.gz")) {
      reader.fail(
          "this is a shard of WeNet's, which etude does not unpack: use the raw data.list that it was made from");
    }
    const Utterance place{.source = line, .file = std::make_shared<const std::string>(reader.name())};
    if (std::error_code code; !std::filesystem::exists(paths.emplace_back(place.audio_path()), code)) {
      reader.fail(concat("'", line.substr(0, 200),
                         "' is neither a JSON object nor the path of a manifest: correct it. For ",
                         "Kaldi's files, name their folder or their wav.scp"));
    }
  }
  return paths;
}

/// Gives the paths in it if it is a list of manifests, and otherwise adds its utterances.
inline std::vector<std::filesystem::path> read_one(std::filesystem::path path, ManifestBuilder& manifest,
                                                   LhotseReader& cuts, bool may_add) {
  if (std::error_code code; std::filesystem::is_directory(path, code)) {
    const std::filesystem::path scp = plain_or_gzipped(path / "wav.scp");
    path =
        !scp.empty() ? scp : throw InputError(path.string() + " is a folder without a wav.scp: name a manifest in it");
  }
  LineReader reader(path);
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
    const std::size_t before = manifest.size();
    KaldiReader(path, manifest).read();
    empty = manifest.size() == before;
  } else {
    JsonRows rows(reader, [&](JsonRow row) {
      add_row(std::move(row), manifest, cuts);
      empty = false;
    });
    if (first.starts_with('[')) {
      rows.read_list();
    } else {
      rows.read_lines();
    }
  }
  if (empty) {
    throw InputError(path.string() + " has no utterances: write one on each line");
  }
  return {};
}

}  // namespace detail

ETUDE_INLINE Manifest read_manifest(const std::filesystem::path& path, const ManifestOptions& options) {
  detail::require_option(options.slice >= 0 && options.slice < options.num_slices, "slice", options.slice,
                         "from 0 to num_slices - 1");
  detail::ManifestBuilder manifest(options);
  detail::LhotseReader cuts(manifest);
  const std::vector<std::filesystem::path> parts = detail::read_one(path, manifest, cuts, options.num_slices == 1);
  const std::int64_t count = std::ssize(parts);
  if (count > 0 && count < options.num_slices) {
    throw InputError(
        detail::concat(path.string(), " lists ", count, " manifests: lower data_split_num from ", options.num_slices));
  }
  for (std::int64_t i = options.slice * count / options.num_slices;
       i < (options.slice + 1) * count / options.num_slices; ++i) {
    if (!detail::read_one(parts[i], manifest, cuts, /*may_add=*/true).empty()) {
      throw InputError(
          detail::concat(path.string(), " lists ", parts[i].string(), ", which is a list too: join the two"));
    }
  }
  cuts.reject_passed_over();
  return manifest.finish();
}

}  // namespace etude
