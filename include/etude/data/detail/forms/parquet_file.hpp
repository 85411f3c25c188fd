// Reads the rows of one Parquet file with Arrow's library.
#pragma once

#include <arrow/util/key_value_metadata.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "etude/core/detail/utf8.hpp"
#include "etude/data/detail/forms/parquet_pages.hpp"
#include "etude/data/detail/parquet_source.hpp"
#include "etude/formats/text_file.hpp"

namespace etude::detail {

class ParquetFile final : public ParquetTable {
 public:
  explicit ParquetFile(std::filesystem::path path) : path_(std::move(path)) {
    with_file([this](const InputFile& file) {
      metadata_ = read_parquet_footer(file);
      for (int group = 0; group < row_groups(); ++group) {
        const std::int64_t rows = metadata_->RowGroup(group)->num_rows();
        if (rows < 0 || rows > metadata_->num_rows() - first_rows_.back()) {
          throw parquet::ParquetException("its row groups have more rows than the file");
        }
        first_rows_.push_back(first_rows_.back() + rows);
      }
      find_columns();
      find_class_labels();
    });
  }

  bool has_audio() const override { return audio_ >= 0; }
  int row_groups() const override { return metadata_->num_row_groups(); }

  void read(int row_group, const std::function<void(ParquetRow)>& visit) const override {
    with_file([&](const InputFile& file) {
      const auto open = [&](int number) {
        return number >= 0 ? std::make_unique<ParquetColumn>(file, *metadata_, row_group, number) : nullptr;
      };
      std::map<std::string, std::unique_ptr<ParquetColumn>> columns;
      for (const auto& [name, number] : plain_) {
        columns[name] = open(number);
      }
      const std::unique_ptr<ParquetColumn> audio = open(audio_);
      const std::unique_ptr<ParquetColumn> path = open(audio_path_);
      for (std::int64_t number = first_rows_[row_group]; number < first_rows_[row_group + 1]; ++number) {
        ParquetRow row{.number = number, .audio_path = std::string(path ? next_bytes(*path->values).value_or("") : "")};
        if (audio) {
          row.audio = next_bytes(*audio->values).value_or("");
          row.offset = audio->stream->offset_of(row.audio);
        }
        for (const auto& [name, column] : columns) {
          row.cells[name] = with_label(name, next_cell(*column->values));
        }
        visit(std::move(row));
      }
    });
  }

  /// Visits the recordings of the run that holds `row`. Runs of `length` rows count from their row group's start.
  void read_run(std::int64_t row, std::int64_t length,
                const std::function<void(std::int64_t, std::string_view)>& visit) const {
    if (audio_ < 0 || row < 0 || row >= first_rows_.back()) {
      throw InputError(concat(path_.string(), " has no recording in row ", row + 1, ": index it again"));
    }
    const int row_group = static_cast<int>(std::ranges::upper_bound(first_rows_, row) - first_rows_.begin()) - 1;
    const std::int64_t first = row - ((row - first_rows_[row_group]) % length);
    with_file([&](const InputFile& file) {
      std::int64_t next = first_rows_[row_group];
      bool has_begun = false;
      const ParquetColumn audio(file, *metadata_, row_group, audio_, [&](const parquet::DataPageStats& page) {
        has_begun = has_begun || next + page.num_values > first;
        next += has_begun ? 0 : page.num_values;
        return !has_begun;
      });
      audio.values->HasNext();  // which skips the earlier pages
      for (; next < std::min(first + length, first_rows_[row_group + 1]); ++next) {
        if (const std::string_view bytes = next_bytes(*audio.values).value_or(""); next >= first) {
          visit(next, bytes);
        }
      }
    });
  }

 private:
  void with_file(const std::function<void(const InputFile&)>& use) const {
    const InputFile file(path_);
    try {
      use(file);
    } catch (const parquet::ParquetException& error) {
      file.fail(concat("it is damaged or cut short (", trimmed(error.what()), "); copy the shard again"));
    }
  }

  void find_columns() {
    std::map<std::string, int> binary;
    std::map<std::string, int> paths;
    for (int number = 0; number < metadata_->num_columns(); ++number) {
      const parquet::ColumnDescriptor& column = *metadata_->schema()->Column(number);
      const std::vector<std::string> names = column.path()->ToDotVector();
      const bool is_text = column.logical_type()->is_string();
      const bool is_bytes = column.physical_type() == parquet::Type::BYTE_ARRAY && column.logical_type()->is_none();
      if (column.max_repetition_level() > 0 || names.size() > 2 || !is_utf8_text(names.front())) {
        continue;
      }
      if (is_bytes && (names.size() == 1 || names.back() == "bytes")) {
        binary[names.front()] = number;
      } else if (names.size() == 2 && is_text && names.back() == "path") {
        paths[names.front()] = number;
      } else if (names.size() == 1 && (is_text || is_number(column))) {
        plain_[names.front()] = number;
      }
    }
    if (binary.size() > 1 && !binary.contains("audio")) {
      throw InputError(concat(path_.string(), " has bytes in both '", binary.begin()->first, "' and '",
                              binary.rbegin()->first, "': rename the recordings' column to 'audio'"));
    }
    if (!binary.empty()) {
      const std::string name = binary.contains("audio") ? "audio" : binary.begin()->first;
      audio_ = binary.at(name);
      audio_path_ = paths.contains(name) ? paths.at(name) : -1;
    }
  }

  static bool is_number(const parquet::ColumnDescriptor& column) {
    using parquet::Type;
    const Type::type type = column.physical_type();
    return (column.logical_type()->is_none() || column.logical_type()->is_int()) &&
           (type == Type::BOOLEAN || type == Type::INT32 || type == Type::INT64 || type == Type::FLOAT ||
            type == Type::DOUBLE);
  }

  /// `datasets` stores a class label, such as a language, as a number, and keeps the names among the file's notes.
  void find_class_labels() {
    const std::shared_ptr<const arrow::KeyValueMetadata>& notes = metadata_->key_value_metadata();
    const int place = notes ? notes->FindKey("huggingface") : -1;
    const nlohmann::json note = nlohmann::json::parse(place >= 0 ? notes->value(place) : "", nullptr, false);
    for (const auto& [name, number] : plain_) {
      const nlohmann::json::json_pointer names = nlohmann::json::json_pointer("/info/features") / name / "names";
      if (note.contains(names) && note.at(names).is_array() &&
          std::ranges::all_of(note.at(names), &nlohmann::json::is_string)) {
        labels_[name] = note.at(names);
      }
    }
  }

  nlohmann::json with_label(const std::string& column, nlohmann::json cell) const {
    const auto names = labels_.find(column);
    if (names == labels_.end() || !cell.is_number_integer()) {
      return cell;
    }
    const auto number = cell.get<std::uint64_t>();
    return number < names->second.size() ? names->second.at(number) : nlohmann::json();  // -1 stands for no label
  }

  template <class Type>
  static std::optional<typename Type::c_type> next_value(parquet::ColumnReader& column) {
    typename Type::c_type value{};
    std::int16_t level = 0;
    std::int64_t values = 0;
    if (static_cast<parquet::TypedColumnReader<Type>&>(column).ReadBatch(1, &level, nullptr, &value, &values) != 1) {
      throw parquet::ParquetException("a column ends before its row group does");
    }
    return values == 1 ? std::optional(value) : std::nullopt;
  }

  /// The bytes last until the column is read again.
  static std::optional<std::string_view> next_bytes(parquet::ColumnReader& column) {
    const std::optional<parquet::ByteArray> value = next_value<parquet::ByteArrayType>(column);
    if (!value) {
      return std::nullopt;
    }
    return std::string_view(reinterpret_cast<const char*>(value->ptr), value->len);
  }

  static nlohmann::json next_cell(parquet::ColumnReader& column) {
    const auto cell = [](const auto& value) { return value ? nlohmann::json(*value) : nlohmann::json(); };
    const auto real = [&](std::optional<double> value) {
      return cell(value && std::isfinite(*value) ? value : std::nullopt);
    };
    const bool is_unsigned = column.descr()->sort_order() == parquet::SortOrder::UNSIGNED;
    switch (column.type()) {
      case parquet::Type::BOOLEAN:
        return cell(next_value<parquet::BooleanType>(column));
      case parquet::Type::INT32: {
        const std::optional<std::int32_t> value = next_value<parquet::Int32Type>(column);
        return is_unsigned ? cell(std::optional<std::uint32_t>(value)) : cell(value);
      }
      case parquet::Type::INT64: {
        const std::optional<std::int64_t> value = next_value<parquet::Int64Type>(column);
        return is_unsigned ? cell(std::optional<std::uint64_t>(value)) : cell(value);
      }
      case parquet::Type::FLOAT:
        return real(next_value<parquet::FloatType>(column));
      case parquet::Type::DOUBLE:
        return real(next_value<parquet::DoubleType>(column));
      default:
        return cell(next_bytes(column));
    }
  }

  std::filesystem::path path_;
  std::shared_ptr<parquet::FileMetaData> metadata_;
  /// Each row group's first row, and then the number of rows.
  std::vector<std::int64_t> first_rows_{0};
  /// The numbers of the columns; -1 for a column that the file lacks.
  int audio_ = -1;
  int audio_path_ = -1;
  std::map<std::string, int> plain_;
  std::map<std::string, nlohmann::json> labels_;
};

}  // namespace etude::detail
