// Writes metrics.jsonl and summary.json.
#pragma once

#include <cstdint>
#include <exception>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>

#include "etude/core/run.hpp"
#include "etude/formats/files.hpp"

namespace etude {

/// The options of JsonReporter.
struct JsonOptions {
  /// The folder, which is created if need be.
  std::filesystem::path dir = "exp";
};

/// Appends each report and warning to `metrics.jsonl` as it comes, and writes `summary.json` when `fit` returns.
class JsonReporter {
 public:
  /// The name of the reporter's state in a checkpoint.
  static constexpr const char* state_name = "JsonReporter";

  /// Touches no file until a run begins. The hooks throw Error if they cannot write.
  explicit JsonReporter(JsonOptions options) : dir_(std::move(options.dir)) {}

  /// A fresh run keeps an earlier run's files as `<name>.<n>`. A resumed run goes on from the checkpoint's last row.
  void on_fit_begin(const Run& run);
  /// Appends a row.
  void on_report(const Report& report) const;
  /// Appends a row, unless the notice is only information.
  void on_notice(const Notice& notice) const;
  /// Writes `summary.json`.
  void on_fit_end(const Run& run) const;
  /// Appends a row of the kind "failed", and leaves no `summary.json`, if the run had begun.
  void on_fit_failure(const std::exception_ptr& failure);
  /// Notes that the run has ended well.
  void on_summary(const Summary& /*summary*/) { running_ = false; }

  /// The log's length, once its rows are on the disk.
  State save_state() const;

  /// Restores the state that `save_state` gave.
  void load_state(const State& state) { saved_length_ = state.values.at("bytes"); }

 private:
  std::filesystem::path log() const { return dir_ / "metrics.jsonl"; }

  void rewind(std::uint64_t length) const;
  void append(const std::string& text) const;

  std::filesystem::path dir_;
  std::optional<std::uint64_t> saved_length_;
  bool running_ = false;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/report/detail/json_reporter_impl.hpp"
#endif
