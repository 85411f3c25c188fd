// What a run's folder says of the run.
#pragma once

#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "asr/report/chart.hpp"
#include "etude/checkpoint/inspect.hpp"
#include "etude/config/secrets.hpp"
#include "etude/config/yaml.hpp"

namespace asr {

struct LoggedNotice {
  /// The last update that was reported before the notice.
  double after = 0;
  std::string kind{};
  std::string message{};
  std::vector<std::string> keys{};
};

struct RunLog {
  /// The run may be going on, so its last line may be half written.
  explicit RunLog(const std::filesystem::path& dir)
      : name(dir.string()),
        summary(nlohmann::json::parse(std::ifstream(dir / "summary.json"), nullptr, /*allow_exceptions=*/false)) {
    const std::filesystem::path path = dir / "metrics.jsonl";
    if (!std::filesystem::exists(path)) {
      throw etude::InputError(dir.string() + " has no metrics.jsonl: name the output_dir of a training run");
    }
    std::ifstream in(path);
    std::int64_t number = 0;
    for (std::string line; std::getline(in, line) && !in.eof();) {
      ++number;
      try {
        if (line.find_first_not_of(" \t\r") != std::string::npos) {
          add(nlohmann::json::parse(line));
        }
      } catch (const nlohmann::json::exception&) {
        throw etude::InputError(path.string() + ":" + std::to_string(number) +
                                ": this is not a row that etude writes: remove the line");
      }
    }
    checkpoints = etude::list_checkpoints(dir);
    weights = etude::recommended_weights(dir);
    if (std::filesystem::exists(dir / "config.yaml")) {
      try {
        config = etude::without_secrets(etude::load_yaml(dir / "config.yaml").values);
      } catch (const etude::InputError& error) {  // the file may be another program's
        config_problem = error.what();
      }
    }
  }

  std::string status() const {
    if (!notices.empty() && notices.back().kind == "failed") {
      return "failed";
    }
    if (!summary.contains("status") || !summary.at("status").is_string()) {
      return "running or killed";
    }
    // An earlier version's run has "finished" even if its loss was no number, which JSON writes as null.
    const nlohmann::json::json_pointer loss("/valid/loss");
    const bool diverged = summary.contains(loss) && summary.at(loss).is_null();
    return diverged ? "diverged" : summary.at("status").get<std::string>();
  }

  /// Training's reports are by interval, or by epoch where the run has logged less often than that.
  std::vector<ChartPoint> training(const std::string& field) const {
    const std::vector<ChartPoint> by_interval = points_in(intervals, field);
    const std::vector<ChartPoint> by_epoch = points_in(epochs, field);
    return by_interval.size() >= by_epoch.size() ? by_interval : by_epoch;
  }

  using Fields = std::map<std::string, std::vector<ChartPoint>>;

  static std::vector<ChartPoint> points_in(const Fields& fields, const std::string& field) {
    return fields.contains(field) ? fields.at(field) : std::vector<ChartPoint>{};
  }

  std::string name;
  /// Not an object while the run has not ended.
  nlohmann::json summary;
  double updates = 0;
  Fields intervals;
  Fields epochs;
  /// By the set's name, which may be empty.
  std::map<std::string, Fields> validations;
  std::vector<LoggedNotice> notices;
  std::vector<etude::CheckpointInfo> checkpoints;
  /// The weights to use; empty if there are none.
  std::filesystem::path weights;
  nlohmann::json config = nlohmann::json::object();
  /// Why config.yaml could not be read.
  std::string config_problem;

 private:
  void add(const nlohmann::json& row) {
    const std::string kind = row.at("kind");
    if (row.contains("message")) {
      notices.push_back({updates, kind, row.at("message"), row.value("keys", std::vector<std::string>{})});
      return;
    }
    updates = row.at("updates");
    Fields* fields = kind == "train" ? &intervals : &epochs;
    if (kind == "valid") {
      fields = &validations[row.value("set", "")];
    }
    for (const auto& item : row.items()) {
      if (item.value().is_number()) {
        (*fields)[item.key()].push_back({updates, item.value().get<double>()});
      }
    }
  }
};

}  // namespace asr
