// Completes utterances for the index: their places in archives, and their lengths.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "etude/data/detail/forms/manifest_builder.hpp"
#include "etude/data/detail/index/encoded_part.hpp"
#include "etude/data/detail/parquet_source.hpp"
#include "etude/formats/detail/kaldi_archive.hpp"

namespace etude::detail {

/// What follows a name's last dot, in lower case.
inline std::string extension_of(std::string_view name) {
  const std::size_t dot = name.find_last_of("./");
  return lower_case(std::string(dot != std::string_view::npos && name[dot] == '.' ? name.substr(dot + 1) : ""));
}

/// Makes one part, on one thread.
class PartEncoder {
 public:
  PartEncoder(const CorpusOptions& options, bool is_shard) : options_(options), encoded_{.is_shard = is_shard} {}

  /// An utterance that cannot be read is noted, and left out.
  void add(Utterance utterance) {
    utterance.reader_version = options_.reader_version;
    if (!utterance.has_target && options_.require_target) {
      note_unreadable(utterance.key, utterance.where() + ": it has no transcript; add one, or take it out");
      return;
    }
    std::optional<ArchivePlace> place = utterance.bytes == 0 ? archive_place(utterance.source) : std::nullopt;
    if (std::error_code code; place && std::filesystem::exists(utterance.audio_path(), code)) {
      place.reset();  // a file whose name ends in a colon and digits
    }
    const bool has_own_rows = utterance.num_frames > 0;
    if (place) {
      utterance.source = place->path;
      select_rows(utterance, place->range);
    }
    try {
      if (place) {
        find_in_archive(utterance, place->offset, /*may_cut_off=*/!has_own_rows && options_.reader_version > 1);
      } else if (utterance.bytes == 0 && extension_of(utterance.source) == "npy") {
        utterance.kind = SourceKind::features;
      }
      if (utterance.source_len == 0) {
        utterance.source_len = length_of(utterance);
      }
      encoded_.add(utterance);
    } catch (const InputError& error) {
      encoded_.stamps.watch(utterance.source);
      encoded_.stamps.watch(std::filesystem::path(*utterance.file).parent_path() / utterance.source);
      note_unreadable(utterance.key, utterance.where() + ": " + error.what());
    }
  }

  void note_unreadable(std::string key, std::string why) {
    encoded_.unreadable.push_back({std::move(key), std::move(why)});
  }

  /// For what is left out although nothing is wrong with it.
  void reject(std::string key, std::string why) { encoded_.rejects.push_back({std::move(key), std::move(why)}); }

  EncodedPart finish() { return std::move(encoded_); }

 private:
  /// Kaldi's "first:last", with both included. Lhotse's rows then count from the range's first row.
  static void select_rows(Utterance& utterance, const std::string& range) {
    const std::vector<std::string> parts = split(range, ',');
    const std::vector<std::string> ends = split(parts.front(), ':');
    const std::optional<std::uint64_t> first = whole_number_in(ends.front());
    const std::optional<std::uint64_t> last = whole_number_in(ends.back());
    const bool all_rows = parts.front().empty() || parts.front() == ":";
    const bool all_columns = parts.size() == 1 || (parts.size() == 2 && parts.back() == ":");
    if (!all_columns || (!all_rows && (ends.size() > 2 || !first || !last || *last < *first || *last >= 1U << 28U))) {
      throw InputError(concat(utterance.where(), ": etude takes a range of rows, such as [0:99], but not [",
                              range.substr(0, 80),
                              "]: write the features out with `copy-feats scp:feats.scp ark,scp:new.ark,new.scp`"));
    }
    if (!all_rows) {
      utterance.first_frame += *first;
      utterance.num_frames = utterance.num_frames > 0 ? utterance.num_frames : *last - *first + 1;
    }
  }

  void find_in_archive(Utterance& utterance, std::uint64_t offset, bool may_cut_off) {
    if (!archive_ || utterance.source != archive_name_) {
      encoded_.stamps.watch(utterance.audio_path());
      archive_.emplace(utterance.audio_path());
      archive_name_ = utterance.source;
    }
    const ArchiveEntry entry = kaldi_entry(*archive_, offset);
    utterance.offset = entry.offset;
    utterance.bytes = entry.bytes;
    utterance.kind = entry.rows > 0 ? SourceKind::features : SourceKind::audio;
    constexpr std::uint64_t tolerance = 3;  // Kaldi's, for the frames that a range computed from times has too many
    const std::uint64_t end = std::uint64_t{utterance.first_frame} + utterance.num_frames;
    if (may_cut_off && utterance.first_frame < entry.rows && end > entry.rows && end <= entry.rows + tolerance) {
      utterance.num_frames = entry.rows - utterance.first_frame;
    }
    if (entry.rows > 0 && utterance.source_len == 0) {
      utterance.source_len = utterance.num_frames > 0 ? utterance.num_frames : static_cast<std::int64_t>(entry.rows);
    }
  }

  std::int64_t length_of(const Utterance& utterance) {
    if (utterance.bytes == 0) {
      encoded_.separate_stamps.watch(utterance.audio_path());
    }
    const InputFile file = open_source(utterance);
    if (utterance.kind != SourceKind::audio) {
      return static_cast<std::int64_t>(stored_matrix(file).rows);
    }
    double seconds = 0;
    try {
      const std::optional<WavData> wav = options_.reader_version == 1 ? try_wav_data(file) : std::nullopt;
      const std::optional<double> stated = wav ? wav->seconds_by_byte_rate() : std::nullopt;
      seconds = (stated ? *stated : audio_seconds(file)) - utterance.start;
    } catch (const Damaged&) {
      if (!options_.seconds_of) {
        throw;
      }
      seconds = options_.seconds_of(utterance);
    }
    return frames_in(std::clamp(seconds, 0.0, 1e11));
  }

  const CorpusOptions& options_;
  EncodedPart encoded_;
  std::string archive_name_;
  std::optional<InputFile> archive_;
};

}  // namespace etude::detail
