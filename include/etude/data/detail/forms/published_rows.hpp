// The rows of published tables: Hugging Face's metadata and Parquet files, and Common Voice's.
#pragma once

#include <algorithm>
#include <array>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "etude/data/detail/forms/json_rows.hpp"

namespace etude::detail {

/// Of these fields, the first that a row or a shard's sample has is the transcript.
inline constexpr std::array kTranscriptFields{"text", "txt", "target", "transcript", "transcription", "sentence"};

inline constexpr const char* kEmptyTranscriptCell = "without a transcript";

inline std::string quoted_names(const nlohmann::json& fields) {
  std::string names;
  for (const auto& field : fields.items()) {
    names += concat(names.empty() ? "'" : ", '", field.key().substr(0, 80), "'");
  }
  return names.empty() ? "none" : names.substr(0, 600);
}

/// The column of this name, in any case of the letters if none has the exact name; empty if there is no such column.
inline std::string column_named(const nlohmann::json& cells, const std::string& name) {
  if (cells.contains(name)) {
    return name;
  }
  const std::string wanted = lower_case(name);
  for (const auto& cell : cells.items()) {
    if (cell.key().size() == wanted.size() && lower_case(cell.key()) == wanted) {
      return cell.key();
    }
  }
  return "";
}

/// The first of `chosen` that the row has; with none chosen, the first of the usual names. Empty if the row has none.
inline std::string transcript_column(const nlohmann::json& cells, const std::vector<std::string>& chosen) {
  const auto first_of = [&](const auto& names) {
    for (const auto& name : names) {
      if (std::string column = column_named(cells, name); !column.empty()) {
        return column;
      }
    }
    return std::string();
  };
  if (!chosen.empty()) {
    return first_of(chosen);
  }
  const std::string column = first_of(kTranscriptFields);
  return column.empty() ? column_named(cells, "normalized_text") : column;
}

/// Gives the utterance the row's transcript, its place, and its other cells that are not empty. Gives false if a
/// transcript is required, and the row's cell for it is empty.
inline bool complete_from_cells(JsonRow& row, Utterance& utterance, bool require_target,
                                const std::vector<std::string>& text_columns) {
  nlohmann::json& cells = row.rest();
  const std::string column = transcript_column(cells, text_columns);
  if (column.empty() && (require_target || !text_columns.empty())) {
    row.fail(concat("no column holds the transcript: set text_columns, or --text-column, to its name",
                    text_columns.empty() ? "" : ", which is not " + list_of(text_columns),
                    ". The columns beside the audio's are ", quoted_names(cells)));
  }
  utterance.has_target = !column.empty() && row.has(column.c_str());
  utterance.target = utterance.has_target ? row.text(column.c_str()) : "";
  for (const char* name : {"language", "lang", "locale"}) {
    const std::string other = column_named(cells, name);
    if (!other.empty() && row.has(other.c_str()) && !row.has("language") && !row.has("lang")) {
      cells["language"] = cells.at(other);
    }
  }
  for (auto cell = cells.begin(); cell != cells.end();) {
    cell = cell->is_null() ? cells.erase(cell) : std::next(cell);
  }
  utterance = row.complete(std::move(utterance));
  return utterance.has_target || !require_target;
}

inline bool is_file_name_column(const std::string& name) { return lower_case("_" + name).ends_with("_file_name"); }

/// The columns by which a row of an audio folder names files.
inline std::vector<std::string> file_name_columns(const nlohmann::json& cells) {
  std::vector<std::string> names;
  for (const auto& cell : cells.items()) {
    if (is_file_name_column(cell.key())) {
      names.push_back(cell.key());
    }
  }
  return names;
}

/// The recording that a row of an audio folder names. As in `datasets`, the path starts in the table's own folder,
/// never in the working folder, and may not leave the table's folder.
inline Utterance take_file_name(JsonRow& row, const std::filesystem::path& folder) {
  std::vector<std::string> columns = file_name_columns(row.rest());
  if (columns.size() > 1) {
    std::erase_if(columns, [](const std::string& name) {
      return lower_case(name) != "file_name" && lower_case(name) != "audio_file_name";
    });
  }
  if (columns.size() != 1) {
    row.fail("one column must name the recording: call it 'file_name'. The columns are " + quoted_names(row.rest()));
  }
  const std::string given = row.text(columns.front().c_str());
  std::string name = given;
  std::ranges::replace(name, '\\', '/');
  const std::filesystem::path path = std::filesystem::path(name).lexically_normal();
  if (path.empty() || path.is_absolute() || *path.begin() == ".." || name.find("://") != std::string::npos) {
    row.fail(concat("'", given.substr(0, 200), "' is not inside the table's folder: give the recording's path from ",
                    R"(there, or write a manifest with "source" and "target")"));
  }
  const bool has_key = row.has("key");
  return {.key = has_key ? row.text("key") : path.string(), .source = folder / path, .has_key = has_key};
}

/// Adds a row whose recording `utterance` names.
inline void add_published(JsonRow& row, Utterance utterance, ManifestBuilder& manifest) {
  const ManifestOptions& options = manifest.options();
  if (complete_from_cells(row, utterance, options.require_target, options.text_columns)) {
    manifest.splits().add(utterance);
    manifest.add(std::move(utterance));
  } else {
    manifest.reject({utterance.key, kEmptyTranscriptCell});
  }
}

inline std::filesystem::path folder_of_table(const std::filesystem::path& table) {
  return std::filesystem::absolute(table).parent_path();
}

}  // namespace etude::detail
