// Writes event files for TensorBoard.
#pragma once

#include <filesystem>
#include <set>

#include "etude/core/run.hpp"
#include "etude/formats/files.hpp"

namespace etude {

/// The options of TensorBoardReporter.
struct TensorBoardOptions {
  /// The run's folder. The files go into its `tensorboard/train` and `tensorboard/valid`.
  std::filesystem::path dir = "exp";
  /// False turns the reporter off at run time.
  bool enabled = true;
};

/// Writes each report's figures against the number of updates. An epoch's means have tags that start with "epoch/",
/// and a named validation set's with its name.
class TensorBoardReporter {
 public:
  /// The name of the reporter's state in a checkpoint.
  static constexpr const char* state_name = "TensorBoardReporter";

  /// Touches no file until a run begins. The hooks throw Error if they cannot write.
  explicit TensorBoardReporter(const TensorBoardOptions& options);

  /// A fresh run keeps an earlier run's folder under a numbered name. A resumed run cuts off the events that came after
  /// its checkpoint, since the run is about to write those events again.
  void on_fit_begin(const Run& run);
  /// Appends an event for each figure.
  void on_report(const Report& report) const;

  /// Each file's length, once the file is on the disk.
  State save_state() const;

  /// Restores the state that `save_state` gave.
  void load_state(const State& state) { saved_ = state.values; }

 private:
  static constexpr std::string_view kPrefix = "events.out.tfevents.";
  static constexpr std::string_view kSuffix = ".etude";

  std::set<std::string> files() const;
  void append(const char* part, const std::string& records) const;

  std::filesystem::path root_;
  bool enabled_;
  std::string file_;
  nlohmann::json saved_;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/report/detail/tensorboard_reporter_impl.hpp"
#endif
