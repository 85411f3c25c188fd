// What the rest of the library needs of Parquet files, without Arrow's headers. etude/data/parquet.hpp provides it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "etude/data/manifest.hpp"
#include "etude/formats/detail/input_file.hpp"

namespace etude::detail {

struct ParquetRow {
  /// In its file, from 0.
  std::int64_t number = 0;
  /// The columns of texts, numbers and truth values.
  nlohmann::json cells = nlohmann::json::object();
  /// The recording's bytes, which last only for the visit, and the recording's name. Either may be empty.
  std::string_view audio{};
  std::string audio_path{};
  /// Where the file has those bytes as they are; none if they are compressed.
  std::optional<std::uint64_t> offset{};
};

/// One file. Any thread may call it.
class ParquetTable {
 public:
  virtual ~ParquetTable() = default;
  virtual bool has_audio() const = 0;
  virtual int row_groups() const = 0;
  /// Throws Damaged if the row group cannot be read to its end.
  virtual void read(int row_group, const std::function<void(ParquetRow)>& visit) const = 0;
};

/// Any thread may call it.
class ParquetReader {
 public:
  virtual ~ParquetReader() = default;
  /// Throws Damaged for a file that is no whole Parquet file, and InputError if several columns may be the audio.
  virtual std::shared_ptr<const ParquetTable> open(const std::filesystem::path& path) const = 0;
  /// The bytes of the recording in a row, from 0.
  virtual std::shared_ptr<const std::string> recording(const std::filesystem::path& path, std::int64_t row) const = 0;
};

[[noreturn]] inline void refuse_without_parquet(const std::string& path) {
  throw InputError(path + " is a Parquet file, which needs Arrow's library: include etude/data/parquet.hpp and set " +
                   "the option parquet, or build etude-asr where libparquet is installed");
}

/// The bytes of an utterance's source, be they a file, a member of a shard, in memory, or compressed in a Parquet file.
inline InputFile open_source(const Utterance& utterance) {
  if (utterance.recording) {
    return {utterance.source, utterance.recording};
  }
  if (!utterance.is_packed) {
    return {utterance.audio_path(), utterance.offset, utterance.bytes};
  }
  if (!utterance.parquet) {
    refuse_without_parquet(utterance.source);
  }
  return {utterance.source,
          utterance.parquet->recording(utterance.source, static_cast<std::int64_t>(utterance.offset))};
}

}  // namespace etude::detail
