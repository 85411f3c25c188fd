// Common Voice's tables, and the metadata.csv of Hugging Face's audio folders.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "etude/data/detail/forms/kaldi.hpp"
#include "etude/data/detail/forms/published_rows.hpp"
#include "etude/formats/detail/table_reader.hpp"

namespace etude::detail {

struct TableForm {
  char separator;
  bool is_common_voice;
};

/// The form of the table that has this first line; none if the line is no such table's header.
inline std::optional<TableForm> table_form(const std::string& first) {
  std::string header = lower_case(first);
  const std::vector<std::string> tabbed = as_column_names(split(header, '\t'));
  if (std::ranges::count(tabbed, "path") > 0 && std::ranges::count(tabbed, "sentence") > 0) {
    return TableForm{.separator = '\t', .is_common_voice = true};
  }
  const auto names_files = [](const std::string& name) {
    return is_file_name_column(name) && name.find_first_of("\t,;") == std::string::npos;
  };
  const bool has_tabs = tabbed.size() > 1 && std::ranges::any_of(tabbed, names_files);
  std::erase(header, '"');
  for (const char separator : {',', ';'}) {
    if (std::ranges::any_of(as_column_names(split(header, separator)), names_files)) {
      return TableForm{.separator = separator, .is_common_voice = false};
    }
  }
  return has_tabs ? std::optional(TableForm{.separator = '\t', .is_common_voice = false}) : std::nullopt;
}

/// Common Voice's clip_durations.tsv. It lists a language's millions of clips, so only the names' hashes are kept.
class ClipDurations {
 public:
  ClipDurations(const std::filesystem::path& folder, const IndexSink* index) {
    if (index != nullptr) {
      index->watch(folder / kName);
      index->watch(folder / (kName + std::string(".gz")));
    }
    if (const std::filesystem::path path = plain_or_gzipped(folder / kName); !path.empty()) {
      read(path);
    }
  }

  /// In frames of 10 ms; 0 for a clip that is not listed.
  std::int64_t length_of(const std::string& clip) const {
    const std::size_t hash = std::hash<std::string>()(clip);
    const auto found = std::ranges::lower_bound(lengths_, hash, {}, &Length::first);
    return found != lengths_.end() && found->first == hash ? found->second : 0;
  }

 private:
  using Length = std::pair<std::size_t, std::int64_t>;
  static constexpr const char* kName = "clip_durations.tsv";

  void read(const std::filesystem::path& path) {
    LineReader reader(path);
    TableReader table(reader, '\t');
    const auto file = std::make_shared<const std::string>(reader.name());
    if (std::ranges::count(table.names(), "clip") == 0 || std::ranges::count(table.names(), "duration[ms]") == 0) {
      table.fail(
          "the first row must name the columns 'clip' and 'duration[ms]', with a tab between them: correct it, "
          "or remove the file");
    }
    for (nlohmann::json cells = table.next(); !cells.is_null(); cells = table.next()) {
      JsonRow row(std::move(cells), file, table.line());
      if (const std::int64_t milliseconds = row.count("duration[ms]"); milliseconds > 0) {
        lengths_.emplace_back(std::hash<std::string>()(row.text("clip")), std::max<std::int64_t>(1, milliseconds / 10));
      }
    }
    std::ranges::sort(lengths_);
  }

  std::vector<Length> lengths_;
};

inline Utterance take_clip(JsonRow& row, const std::filesystem::path& folder, const ClipDurations& durations) {
  std::filesystem::path clip = row.text(column_named(row.rest(), "path").c_str());
  if (!clip.has_extension()) {
    clip += ".mp3";  // the first releases left it out
  }
  return {.key = clip, .source = folder / "clips" / clip, .source_len = durations.length_of(clip), .has_key = false};
}

/// Gives whether the table has any row.
inline bool read_table(LineReader& reader, TableForm form, ManifestBuilder& manifest) {
  const std::filesystem::path folder = folder_of_table(reader.name());
  const auto file = std::make_shared<const std::string>(reader.name());
  TableReader table(reader, form.separator);
  std::optional<ClipDurations> durations;
  if (form.is_common_voice) {
    durations.emplace(folder, manifest.index());
  }
  bool filled = false;
  for (nlohmann::json cells = table.next(); !cells.is_null(); cells = table.next()) {
    JsonRow row(std::move(cells), file, table.line());
    add_published(row, durations ? take_clip(row, folder, *durations) : take_file_name(row, folder), manifest);
    filled = true;
  }
  return filled;
}

}  // namespace etude::detail
