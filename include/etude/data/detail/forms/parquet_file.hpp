// Reads the rows of one Parquet file with Arrow's library.
#pragma once

#include <arrow/io/memory.h>
#include <arrow/memory_pool.h>
#include <arrow/util/key_value_metadata.h>
#include <parquet/column_reader.h>
#include <parquet/file_reader.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "etude/core/detail/utf8.hpp"
#include "etude/data/detail/parquet_source.hpp"
#include "etude/formats/detail/mapped_file.hpp"

namespace etude::detail {

/// Arrow reads a mapping without copying, so a value that is stored as it is shows its place in the file by its
/// address. A mapping lasts for one row group, so that its pages do not pile up.
class MappedParquet {
 public:
  MappedParquet(const InputFile& file, std::shared_ptr<parquet::FileMetaData> metadata) : size_(file.size()) {
    file.expect(size_ > 0, "it");
    mapping_ = map_file(file, 0, PROT_READ, "copy it to another file system");
    parquet::ReaderProperties properties(arrow::system_memory_pool());
    properties.set_page_checksum_verification(true);
    const auto bytes = std::make_shared<arrow::Buffer>(std::string_view(mapping_.get(), size_));
    reader_ = parquet::ParquetFileReader::Open(std::make_shared<arrow::io::BufferReader>(bytes), properties,
                                               std::move(metadata));
  }

  parquet::ParquetFileReader* operator->() const { return reader_.get(); }

  std::optional<std::uint64_t> offset_of(std::string_view value) const {
    const auto offset =
        reinterpret_cast<std::uintptr_t>(value.data()) - reinterpret_cast<std::uintptr_t>(mapping_.get());
    return offset < size_ ? std::optional(offset) : std::nullopt;
  }

 private:
  std::uint64_t size_;
  std::shared_ptr<char> mapping_;
  std::unique_ptr<parquet::ParquetFileReader> reader_;
};

class ParquetFile final : public ParquetTable {
 public:
  explicit ParquetFile(std::filesystem::path path) : path_(std::move(path)) {
    with_mapping([this](const MappedParquet& file) {
      metadata_ = file->metadata();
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
    with_mapping([&](const MappedParquet& file) {
      const std::shared_ptr<parquet::RowGroupReader> group = file->RowGroup(row_group);
      std::map<std::string, std::shared_ptr<parquet::ColumnReader>> columns;
      for (const auto& [name, number] : plain_) {
        columns[name] = group->Column(number);
      }
      const std::shared_ptr<parquet::ColumnReader> audio = audio_ >= 0 ? group->Column(audio_) : nullptr;
      const std::shared_ptr<parquet::ColumnReader> path = audio_path_ >= 0 ? group->Column(audio_path_) : nullptr;
      for (std::int64_t number = first_rows_[row_group]; number < first_rows_[row_group + 1]; ++number) {
        ParquetRow row{.number = number,
                       .audio = audio ? next_bytes(*audio).value_or("") : "",
                       .audio_path = std::string(path ? next_bytes(*path).value_or("") : "")};
        row.offset = file.offset_of(row.audio);
        for (const auto& [name, column] : columns) {
          row.cells[name] = with_label(name, next_cell(*column));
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
    with_mapping([&](const MappedParquet& file) {
      std::int64_t next = first_rows_[row_group];
      bool has_begun = false;
      std::unique_ptr<parquet::PageReader> pages = file->RowGroup(row_group)->GetColumnPageReader(audio_);
      pages->set_data_page_filter([&](const parquet::DataPageStats& page) {  // earlier pages are not unpacked
        has_begun = has_begun || next + page.num_values > first;
        next += has_begun ? 0 : page.num_values;
        return !has_begun;
      });
      const std::shared_ptr<parquet::ColumnReader> audio = parquet::ColumnReader::Make(
          metadata_->schema()->Column(audio_), std::move(pages), arrow::system_memory_pool());
      audio->HasNext();  // which runs the filter
      for (; next < std::min(first + length, first_rows_[row_group + 1]); ++next) {
        if (const std::string_view bytes = next_bytes(*audio).value_or(""); next >= first) {
          visit(next, bytes);
        }
      }
    });
  }

 private:
  void with_mapping(const std::function<void(const MappedParquet&)>& use) const {
    const InputFile file(path_);
    try {
      use(MappedParquet(file, metadata_));
    } catch (const parquet::ParquetException& error) {
      file.fail(concat("it is damaged or cut short (", error.what(), "); copy the shard again"));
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
