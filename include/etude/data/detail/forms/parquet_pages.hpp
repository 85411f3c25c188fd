// Hands Arrow the bytes of a Parquet file. They are read and not mapped, so a failure of the storage is an Error.
#pragma once

#include <arrow/buffer.h>
#include <arrow/io/memory.h>
#include <arrow/memory_pool.h>
#include <arrow/util/config.h>
#include <parquet/column_reader.h>
#include <parquet/file_reader.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "etude/formats/detail/input_file.hpp"

namespace etude::detail {

/// A file ends with its metadata, the metadata's length in four bytes, and "PAR1".
inline std::shared_ptr<parquet::FileMetaData> read_parquet_footer(const InputFile& file) {
  constexpr std::uint64_t ending = 8;
  const std::string end = file.read(file.size() - std::min(file.size(), ending), ending, "its end");
  file.expect(end.ends_with("PAR1"), "its end");
  std::uint64_t length = 0;
  for (int byte = 3; byte >= 0; --byte) {
    length = (length << 8U) | static_cast<unsigned char>(end[byte]);
  }
  length += ending;
  std::string footer = file.read(file.size() - std::min(file.size(), length), length, "its end");
  const auto bytes = std::make_shared<arrow::io::BufferReader>(arrow::Buffer::FromString(std::move(footer)));
  return parquet::ParquetFileReader::Open(bytes, parquet::ReaderProperties(arrow::system_memory_pool()))->metadata();
}

/// The pages of one column in one row group, of which one at a time is in memory. The file must outlive the stream.
class PageStream final : public arrow::io::InputStream {
 public:
  PageStream(const InputFile& file, const parquet::ColumnChunkMetaData& chunk) : file_(file) {
    const std::int64_t dictionary = chunk.has_dictionary_page() ? chunk.dictionary_page_offset() : 0;
    place_ = dictionary > 0 ? std::min(dictionary, chunk.data_page_offset()) : chunk.data_page_offset();
    file.expect_range(place_, chunk.total_compressed_size(), "a column");
    end_ = place_ + chunk.total_compressed_size();
  }

  /// A value that is stored as it is points into the last page, which gives the value's place in the file.
  std::optional<std::uint64_t> offset_of(std::string_view value) const {
    const std::uint64_t within = reinterpret_cast<std::uintptr_t>(value.data()) - page_->address();
    return std::cmp_less(within, page_->size()) ? std::optional(page_start_ + within) : std::nullopt;
  }

  /// Arrow passes a page by reading it. After this call, the page whose header was read last stays unread.
  void skip_page() { skips_page_ = true; }

  /// Arrow peeks at each page's header.
  arrow::Result<std::string_view> Peek(std::int64_t bytes) override {
    skips_page_ = false;
    header_ = file_.read(place_, std::min(bytes, end_ - place_), "a column");
    return std::string_view(header_);
  }

  arrow::Result<std::shared_ptr<arrow::Buffer>> Read(std::int64_t bytes) override {
    const std::int64_t count = std::clamp<std::int64_t>(bytes, 0, end_ - place_);
    page_ = arrow::Buffer::FromString(skips_page_ ? std::string() : file_.read(place_, count, "a column"));
    page_start_ = std::exchange(place_, place_ + count);
    return page_;
  }

  arrow::Result<std::int64_t> Read(std::int64_t bytes, void* target) override {
    const std::int64_t count = std::clamp<std::int64_t>(bytes, 0, end_ - place_);
    file_.read_into(target, std::exchange(place_, place_ + count), count);
    return count;
  }

  arrow::Result<std::int64_t> Tell() const override { return place_; }
  arrow::Status Close() override { return arrow::Status::OK(); }
  bool closed() const override { return false; }

 private:
  const InputFile& file_;
  std::int64_t place_ = 0;
  std::int64_t end_ = 0;
  std::string header_;
  std::shared_ptr<arrow::Buffer> page_ = arrow::Buffer::FromString("");
  std::uint64_t page_start_ = 0;
  bool skips_page_ = false;
};

/// The values of one column in one row group.
struct ParquetColumn {
  /// `skips` is asked about each page of values, and a page that it is true for is neither read nor unpacked.
  ParquetColumn(const InputFile& file, const parquet::FileMetaData& metadata, int row_group, int column,
                const std::function<bool(const parquet::DataPageStats&)>& skips = {}) {
    const std::unique_ptr<parquet::RowGroupMetaData> group = metadata.RowGroup(row_group);
    const std::unique_ptr<parquet::ColumnChunkMetaData> chunk = group->ColumnChunk(column);
    const parquet::ColumnDescriptor* descriptor = metadata.schema()->Column(column);
    parquet::ReaderProperties properties(arrow::system_memory_pool());
    properties.set_page_checksum_verification(true);
    // Arrow before version 3 marked some compressed pages as plain.
    const bool always_compressed =
        metadata.writer_version().VersionLt(parquet::ApplicationVersion::PARQUET_CPP_10353_FIXED_VERSION());
    stream = std::make_shared<PageStream>(file, *chunk);
    std::unique_ptr<parquet::PageReader> pages =
        parquet::PageReader::Open(stream, chunk->num_values(), chunk->compression(), properties,
#if ARROW_VERSION_MAJOR >= 25
                                  *descriptor,
#endif
                                  always_compressed);
    if (skips) {
      pages->set_data_page_filter([skips, bytes = stream](const parquet::DataPageStats& page) {
        const bool is_skipped = skips(page);
        if (is_skipped) {
          bytes->skip_page();
        }
        return is_skipped;
      });
    }
    values = parquet::ColumnReader::Make(descriptor, std::move(pages), arrow::system_memory_pool());
  }

  std::shared_ptr<PageStream> stream;
  std::shared_ptr<parquet::ColumnReader> values;
};

}  // namespace etude::detail
