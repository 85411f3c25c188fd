// The definitions for etude/report/tensorboard_reporter.hpp.
#pragma once

#include <ctime>

#include "etude/formats/detail/events.hpp"
#include "etude/report/detail/json.hpp"
#include "etude/report/tensorboard_reporter.hpp"

namespace etude {

ETUDE_INLINE TensorBoardReporter::TensorBoardReporter(const TensorBoardOptions& options)
    : root_(options.dir / "tensorboard"), enabled_(options.enabled) {}

ETUDE_INLINE void TensorBoardReporter::on_fit_begin(const Run& run) {
  const nlohmann::json saved = std::exchange(saved_, {});
  if (!enabled_ || run.world().rank() != 0) {
    return;
  }
  if (!run.resumed()) {
    detail::set_aside(root_);
  }
  std::int64_t time = std::time(nullptr);
  for (const std::string& name : files()) {
    time = std::max<std::int64_t>(time, std::stoll(name.substr(name.find(kPrefix) + kPrefix.size())) + 1);
    if (saved.is_object() && saved.value(name, std::uintmax_t{0}) < std::filesystem::file_size(root_ / name)) {
      // TensorBoard reads any file with "tfevents" in its name.
      const std::filesystem::path copy = (root_ / name).replace_filename("undone");
      detail::set_aside(copy);
      detail::copy_path(root_ / name, copy);
      detail::File(root_ / name, O_WRONLY).truncate(saved.value(name, std::uintmax_t{0}));
    }
  }
  file_ = detail::concat(kPrefix, time, kSuffix);  // TensorBoard reads a folder's files in the order of their names
  for (const char* part : {"train", "valid"}) {
    append(part, detail::opening_records(run.updates() + 1));
  }
}

ETUDE_INLINE void TensorBoardReporter::on_report(const Report& report) const {
  if (file_.empty() || report.epoch == 0) {
    return;
  }
  std::vector<std::pair<std::string, double>> scalars;
  const std::string prefix =
      (report.span == Span::epoch ? "epoch/" : "") + (report.name.empty() ? "" : report.name + "/");
  const nlohmann::ordered_json row = detail::json_of(report);
  for (const auto& item : row.items()) {
    if (item.value().is_number() && item.key() != "updates") {
      scalars.emplace_back(prefix + item.key(), item.value());
    }
  }
  append(report.span == Span::valid ? "valid" : "train", detail::scalars_record(report.updates, scalars));
}

ETUDE_INLINE State TensorBoardReporter::save_state() const {
  State state;
  for (const std::string& name : file_.empty() ? std::set<std::string>{} : files()) {
    if (name.ends_with(file_)) {
      detail::File(root_ / name, O_WRONLY).sync();
    }
    state.values[name] = std::filesystem::file_size(root_ / name);
  }
  return state;
}

/// The event files that etude has written, as "train/<name>" and "valid/<name>".
ETUDE_INLINE std::set<std::string> TensorBoardReporter::files() const {
  std::set<std::string> names;
  for (const std::string part : {"train", "valid"}) {
    std::error_code missing;
    for (const auto& item : std::filesystem::directory_iterator(root_ / part, missing)) {
      if (const std::string name = item.path().filename(); name.starts_with(kPrefix) && name.ends_with(kSuffix)) {
        names.insert(detail::concat(part, "/", name));
      }
    }
  }
  return names;
}

ETUDE_INLINE void TensorBoardReporter::append(const char* part, const std::string& records) const {
  detail::make_folder(root_ / part);
  detail::File(root_ / part / file_, O_WRONLY | O_CREAT | O_APPEND).write(records);
}

}  // namespace etude
