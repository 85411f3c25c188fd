// The definitions for etude/data/sound_list.hpp.
#pragma once

#include <algorithm>
#include <iterator>
#include <set>

#include "etude/core/version.hpp"
#include "etude/data/detail/forms/kaldi_sounds.hpp"
#include "etude/data/detail/forms/manifest_file.hpp"
#include "etude/data/detail/forms/shard_listing.hpp"
#include "etude/data/read_manifest.hpp"
#include "etude/data/sound_list.hpp"

namespace etude {

namespace detail {

/// Tells the form of a list, and hands the list to that form's reader.
class SoundListReader {
 public:
  explicit SoundListReader(SoundKind kind) : kind_(kind) {}

  std::vector<Sound> read(const std::filesystem::path& path) {
    if (std::error_code code; std::filesystem::is_directory(path, code)) {
      add_folder(path);
    } else if (is_audio(path)) {
      add_recording(path);
    } else {
      add_list(path);
    }
    for (Sound& sound : sounds_) {
      sound.audio.channel = sound.audio.channel.value_or(0);
      sound.audio.has_target = false;
      sound.audio.target.clear();
    }
    return std::move(sounds_);
  }

 private:
  static bool is_audio(const std::string& name) {
    const TarMember file{.name = name};
    return is_audio_member(&file) || is_media_member(&file);
  }

  /// One of Lhotse's recordings or cuts becomes a cut of one channel, without supervisions.
  static JsonRow as_plain_cut(JsonRow row) {
    nlohmann::json& fields = row.rest();
    if (row.has("sources")) {
      const nlohmann::json::json_pointer first("/sources/0/channels");
      fields = {{"id", fields.value("id", nlohmann::json())},
                {"duration", fields.value("duration", nlohmann::json())},
                {"channel", fields.contains(first) ? fields.at(first) : nlohmann::json()},
                {"recording", fields}};
    } else if (!row.has("supervisions")) {
      return row;
    }
    fields["supervisions"] = nlohmann::json::array();
    if (nlohmann::json& channel = fields["channel"]; channel.is_array() && channel.size() > 1) {
      channel.erase(std::next(channel.begin()), channel.end());
    }
    return row;
  }

  void add_recording(const std::string& path) { sounds_.push_back({.audio = {.key = path, .source = path}}); }

  void add_all(Manifest manifest) {
    for (Utterance& utterance : manifest.utterances) {
      sounds_.push_back({.audio = std::move(utterance)});
    }
  }

  /// The files are taken in the order of their names, so that every machine has the same list.
  void add_folder(const std::filesystem::path& folder) {
    if (!folders_.insert(std::filesystem::canonical(folder)).second) {
      return;  // a link has led back
    }
    for (const std::string& name : {name_of(kind_) + "_list", std::string("wav.scp")}) {
      if (const std::filesystem::path list = plain_or_gzipped(folder / name); !list.empty()) {
        add_list(list);
        return;
      }
    }
    if (!plain_or_gzipped(folder / (kind_ == SoundKind::rir ? "noise_list" : "rir_list")).empty()) {
      return;
    }
    using Listing = std::filesystem::directory_iterator;
    for (const std::filesystem::path& path : std::set<std::filesystem::path>(Listing(folder), Listing())) {
      if (path.filename().string().starts_with('.')) {
        continue;  // such as the "._a.wav" that macOS puts into archives
      }
      if (std::error_code code; std::filesystem::is_directory(path, code)) {
        add_folder(path);
      } else if (is_audio(path)) {
        add_recording(path);
      }
    }
  }

  void add_list(const std::filesystem::path& path) {
    if (has_tar_name(path) || is_kaldi_file(path, "feats.scp")) {
      throw NeedsIndex(path.string());
    }
    LineReader reader(path);
    std::string first;
    if (!reader.next_filled(first)) {
      throw InputError(path.string() + " is empty: write a recording on each line");
    }
    reader.put_back(first);
    const ManifestOptions options{.require_target = false, .seconds_of = nullptr};
    ManifestBuilder manifest(options);
    if (first.starts_with('{') || first.starts_with('[')) {
      read_rows(reader, /*is_list=*/first.starts_with('['), manifest);
    } else if (KaldiSoundReader::claims(first)) {
      std::ranges::move(KaldiSoundReader(reader, kind_).read(), std::back_inserter(sounds_));
    } else if (is_kaldi_file(lower_case(path), ".scp")) {
      KaldiReader(path, manifest).read();
    } else if (is_audio(first)) {
      read_paths(reader, manifest);
    } else {
      add_all(read_manifest(path, options));
    }
    add_all(manifest.finish());
  }

  static void read_rows(LineReader& reader, bool is_list, ManifestBuilder& manifest) {
    LhotseReader cuts(manifest);
    JsonRows rows(reader, [&](JsonRow row) { add_row(as_plain_cut(std::move(row)), manifest, cuts); });
    if (is_list) {
      rows.read_list();
    } else {
      rows.read_lines();
    }
  }

  static void read_paths(LineReader& reader, ManifestBuilder& manifest) {
    const auto file = std::make_shared<const std::string>(reader.name());
    for (std::string line; reader.next_filled(line);) {
      manifest.add({.key = concat(reader.number()), .source = line, .file = file, .line = reader.number()});
    }
  }

  SoundKind kind_;
  std::vector<Sound> sounds_;
  std::set<std::filesystem::path> folders_;
};

}  // namespace detail

ETUDE_INLINE std::vector<Sound> read_sound_list(const std::filesystem::path& path, SoundKind kind) {
  const std::string name = detail::concat("the ", detail::name_of(kind), "_list ", path.string());
  std::vector<Sound> sounds;
  try {
    sounds = detail::SoundListReader(kind).read(path);
  } catch (const detail::NeedsIndex&) {
    throw InputError(name + " has shards, archives or stored features: list audio files, or name their folder");
  } catch (const std::filesystem::filesystem_error& error) {
    throw InputError(detail::concat("cannot read ", name, ": ", error.path1().string(), ": ", error.code().message()));
  }
  if (sounds.empty()) {
    throw InputError(name + " has no recordings of that kind: name a list of them, or a folder of audio files");
  }
  return sounds;
}

}  // namespace etude
