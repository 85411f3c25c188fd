// The definition for etude/data/parquet.hpp.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "etude/data/detail/forms/parquet_file.hpp"
#include "etude/data/parquet.hpp"

namespace etude {

namespace detail {

/// A compressed page has to be unpacked whole, and batches by length take a run's rows far apart. So the first of a
/// run's rows to be read brings the others into the cache.
class CachingParquetReader final : public ParquetReader {
 public:
  explicit CachingParquetReader(std::size_t most_bytes) : most_bytes_(most_bytes) {}

  std::shared_ptr<const ParquetTable> open(const std::filesystem::path& path) const override {
    return std::make_shared<const ParquetFile>(path);
  }

  std::shared_ptr<const std::string> recording(const std::filesystem::path& path, std::int64_t row) const override {
    std::error_code code;
    const std::string file = concat(path.string(), " ", std::filesystem::file_size(path, code), " ",
                                    std::filesystem::last_write_time(path, code).time_since_epoch().count(), " ");
    std::shared_ptr<const std::string> wanted = find(file + std::to_string(row));
    if (!wanted) {
      ParquetFile(path).read_run(row, kRunLength, [&](std::int64_t number, std::string_view bytes) {
        const auto one = std::make_shared<const std::string>(bytes);
        wanted = number == row ? one : wanted;
        keep(file + std::to_string(number), one);
      });
    }
    return wanted;
  }

 private:
  /// As long as the runs of PassOrder.
  static constexpr std::int64_t kRunLength = 64;

  std::shared_ptr<const std::string> find(const std::string& key) const {
    const std::scoped_lock lock(mutex_);
    const auto found = recordings_.find(key);
    return found != recordings_.end() ? found->second : nullptr;
  }

  void keep(const std::string& key, const std::shared_ptr<const std::string>& recording) const {
    const std::scoped_lock lock(mutex_);
    if (recordings_.emplace(key, recording).second) {
      keys_.push_back(key);
      bytes_ += recording->size() + (2 * key.size());
    }
    for (; bytes_ > most_bytes_; keys_.pop_front()) {
      bytes_ -= recordings_.extract(keys_.front()).mapped()->size() + (2 * keys_.front().size());
    }
  }

  std::size_t most_bytes_;
  mutable std::mutex mutex_;
  mutable std::unordered_map<std::string, std::shared_ptr<const std::string>> recordings_;
  /// The oldest is first.
  mutable std::deque<std::string> keys_;
  mutable std::size_t bytes_ = 0;
};

}  // namespace detail

inline std::shared_ptr<const detail::ParquetReader> parquet_reader(std::size_t cache_mb) {
  return std::make_shared<const detail::CachingParquetReader>(cache_mb << 20U);
}

}  // namespace etude
