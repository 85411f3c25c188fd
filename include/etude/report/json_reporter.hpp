// Writes metrics.jsonl and summary.json.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>

#include "etude/core/run.hpp"
#include "etude/formats/files.hpp"
#include "etude/formats/input_file.hpp"
#include "etude/report/json.hpp"

namespace etude {

/// The options of JsonReporter.
struct JsonOptions {
  /// The folder, which is created if need be.
  std::filesystem::path dir = "exp";
};

/// Appends each report and warning to `metrics.jsonl` as it comes, and writes `summary.json` when `fit` returns.
class JsonReporter {
 public:
  static constexpr const char* state_name = "JsonReporter";

  explicit JsonReporter(JsonOptions options) : dir_(std::move(options.dir)) {}

  /// A fresh run keeps an earlier one's files as `<name>.<n>`. A resumed one goes on from the checkpoint's last row.
  void on_fit_begin(const Run& run) {
    if (run.world().rank() != 0) {
      return;
    }
    detail::make_folder(dir_);
    if (const auto length = std::exchange(saved_length_, std::nullopt); length && run.resumed()) {
      rewind(*length);
      detail::remove_path(dir_ / "summary.json");
    } else {
      detail::set_aside(log());
      detail::set_aside(dir_ / "summary.json");
    }
    append("");
  }

  void on_report(const Report& report) const { append(detail::json_text(detail::json_of(report))); }

  void on_notice(const Notice& notice) const {
    if (notice.kind != NoticeKind::info) {
      append(detail::json_text(detail::json_of(notice)));
    }
  }

  void on_fit_end(const Run& run) const {
    if (run.world().rank() == 0) {
      save_text(dir_ / "summary.json", detail::json_text(detail::json_of(run.summary()), 2));
    }
  }

  /// The log's length, once its rows are on the disk.
  State save_state() const {
    std::error_code missing;
    const std::uintmax_t length = std::filesystem::file_size(log(), missing);
    if (!missing) {
      detail::File(log(), O_WRONLY).sync();
    }
    return {.values = {{"bytes", missing ? 0 : length}}};
  }

  void load_state(const State& state) { saved_length_ = state.values.at("bytes"); }

 private:
  std::filesystem::path log() const { return dir_ / "metrics.jsonl"; }

  /// Moves the rows past `length` to metrics.jsonl.undone: the run is about to do that work again.
  void rewind(std::uint64_t length) const {
    if (!std::filesystem::exists(log())) {
      return;
    }
    const detail::InputFile file(log());
    length = std::min(length, file.size());
    while (length > 0 && file.read(length - 1, 1, "a row") != "\n") {
      --length;
    }
    if (length < file.size()) {
      const std::string rows = file.read(length, file.size() - length, "a row");
      detail::File(log().string() + ".undone", O_WRONLY | O_CREAT | O_APPEND)
          .write(rows + (rows.ends_with('\n') ? "" : "\n"));
      std::filesystem::resize_file(log(), length);
    }
  }

  void append(const std::string& text) const {
    detail::make_folder(dir_);
    detail::File(log(), O_WRONLY | O_CREAT | O_APPEND).write(text);
  }

  std::filesystem::path dir_;
  std::optional<std::uint64_t> saved_length_;
};

}  // namespace etude
