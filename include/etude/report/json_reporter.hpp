// Writes metrics.jsonl and summary.json.
#pragma once

#include <filesystem>
#include <string>
#include <utility>

#include "etude/core/run.hpp"
#include "etude/formats/files.hpp"
#include "etude/report/json.hpp"

namespace etude {

/// The options of JsonReporter.
struct JsonReporterOptions {
  /// The folder, which is created if need be.
  std::filesystem::path dir = "exp";
};

/// Appends each report and notice to `metrics.jsonl` as it comes, and writes `summary.json` when `fit` returns.
class JsonReporter {
 public:
  explicit JsonReporter(JsonReporterOptions options) : dir_(std::move(options.dir)) {}

  /// Starts the log afresh. An earlier run's log is kept as `metrics.jsonl.<n>`.
  void on_fit_begin(const Run& /*run*/) const {
    detail::make_folder(dir_);
    set_aside(log());
    set_aside(dir_ / "summary.json");
    append("");
  }

  void on_report(const Report& report) const { append(detail::json_text(detail::json_of(report))); }
  void on_notice(const Notice& notice) const { append(detail::json_text(detail::json_of(notice))); }

  void on_fit_end(const Run& run) const {
    detail::write_text(dir_ / "summary.json", detail::json_text(detail::json_of(run.summary()), 2));
  }

 private:
  std::filesystem::path log() const { return dir_ / "metrics.jsonl"; }

  static void set_aside(const std::filesystem::path& path) {
    std::error_code code;
    for (int number = 1; std::filesystem::exists(path, code); ++number) {
      if (const std::string name = detail::concat(path.string(), ".", number); !std::filesystem::exists(name, code)) {
        std::filesystem::rename(path, name, code);
        if (code) {
          detail::fail_to("rename", path, code.value());
        }
      }
    }
  }

  void append(const std::string& text) const {
    detail::make_folder(dir_);
    detail::File(log(), O_WRONLY | O_CREAT | O_APPEND).write(text);
  }

  std::filesystem::path dir_;
};

}  // namespace etude
