// Hugging Face's data sets: Parquet files, and the folders that hold those or metadata tables.
#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <utility>

#include "etude/data/detail/forms/shard_listing.hpp"
#include "etude/data/detail/parquet_source.hpp"

namespace etude::detail {

/// Each row group is one part of the index, so row groups are shuffled as shards are.
class PublishedForm final : public CorpusForm {
 public:
  using CorpusForm::CorpusForm;

  Paths files_in(const std::filesystem::path& folder) override {
    found_.stamps.watch(folder / kAllPublishedTables);
    return published_tables_in(folder);
  }

  bool holds_no_speech(const std::filesystem::path& /*tar*/) override { return true; }

  bool claim_by_name(const std::filesystem::path& path) override {
    if (std::error_code code; is_parquet_wildcard(path) && !std::filesystem::exists(path, code)) {
      found_.stamps.watch(path.parent_path());
      const auto wanted = [&](const std::string& name) { return name_matches(path.filename().string(), name); };
      const Paths matches = paths_in(path.parent_path(), wanted);
      require_whole_splits(matches, wanted);
      for (const std::filesystem::path& match : matches) {
        found_.stamps.watch(match);
        found_.add_shard({this, match});
      }
      return !matches.empty();
    }
    if (has_parquet_name(path)) {
      found_.add_shard({this, path});
    }
    return has_parquet_name(path);
  }

  void read(const CorpusFile& file, IndexBuilder& builder) override {
    const CorpusOptions& options = builder.options();
    if (!options.parquet) {
      refuse_without_parquet(file.path);
    }
    try {
      if (std::error_code code; !std::filesystem::exists(file.path, code) && !code) {
        throw Damaged("it is missing; copy the shard again");
      }
      const std::shared_ptr<const ParquetTable> table = options.parquet->open(file.path);
      const auto splits = std::make_shared<SplitCheck>();
      for (int group = 0; group < table->row_groups(); ++group) {
        builder.submit(
            [table, splits, group, &file, &options] { return part_of(*table, group, file.path, options, *splits); });
        builder.report(static_cast<double>(group) / table->row_groups());
      }
    } catch (const Damaged& error) {
      builder.submit([part = EncodedPart{.unreadable = {{file.path, error.what()}}}] { return part; });
    }
  }

 private:
  static EncodedPart part_of(const ParquetTable& table, int group, const std::filesystem::path& path,
                             const CorpusOptions& options, SplitCheck& splits) {
    PartEncoder part(options, /*is_shard=*/table.has_audio());
    const auto file = std::make_shared<const std::string>(path.string());
    try {
      table.read(group, [&](ParquetRow row) { add(std::move(row), table.has_audio(), file, options, splits, part); });
    } catch (const Damaged& error) {
      part.note_unreadable(concat(*file, ", row group ", group), error.what());
    }
    return part.finish();
  }

  static void add(ParquetRow row, bool has_audio, const std::shared_ptr<const std::string>& file,
                  const CorpusOptions& options, SplitCheck& splits, PartEncoder& part) {
    const auto is_broken = [](const nlohmann::json& cell) {
      return cell.is_string() && !is_utf8_text(cell.get_ref<const std::string&>());
    };
    const std::string place = concat(std::filesystem::path(*file).filename().string(), ":", row.number + 1);
    if (std::ranges::any_of(row.cells, is_broken) || !is_utf8_text(row.audio_path)) {
      part.note_unreadable(place,
                           concat(*file, ":", row.number + 1, ": a cell is not UTF-8 text; write the file again"));
      return;
    }
    JsonRow cells(std::move(row.cells), file, row.number + 1);
    if (!has_audio && file_name_columns(cells.rest()).empty()) {
      cells.fail(
          "no column holds the bytes of recordings, or a 'file_name': write the file with the Audio feature of " +
          ("`datasets`. Its plain columns are " + quoted_names(cells.rest())));
    }
    Utterance utterance = has_audio ? recording_in(row, *file, place) : take_file_name(cells, folder_of_table(*file));
    if (!complete_from_cells(cells, utterance, options.require_target, options.text_columns)) {
      part.reject(utterance.key, kEmptyTranscriptCell);
    } else if (const std::string_view why = why_no_file(utterance.source); !why.empty()) {
      part.note_unreadable(utterance.key, concat(utterance.where(), ": it has no bytes, and the audio's path ", why));
    } else {
      splits.add(utterance);
      utterance.target_len = count_tokens(utterance.target);
      part.add(std::move(utterance));
    }
  }

  /// As in `datasets`, a row without bytes names a file. As in a shard, a name need not differ from the other rows'.
  static Utterance recording_in(const ParquetRow& row, const std::string& file, const std::string& place) {
    Utterance utterance{.key = row.audio_path.empty() ? place : row.audio_path,
                        .source = row.audio.empty() ? row.audio_path : file,
                        .has_key = false};
    if (!row.audio.empty()) {
      utterance.offset = row.offset.value_or(row.number);
      utterance.bytes = row.audio.size();
      utterance.is_packed = !row.offset;
    }
    if (utterance.is_packed) {
      utterance.recording = std::make_shared<const std::string>(row.audio);  // only to be measured
    }
    return utterance;
  }
};

}  // namespace etude::detail
