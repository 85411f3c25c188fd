// The definitions for etude/report/json_reporter.hpp.
#pragma once

#include <algorithm>

#include "etude/formats/detail/input_file.hpp"
#include "etude/report/detail/json.hpp"
#include "etude/report/json_reporter.hpp"

namespace etude {

ETUDE_INLINE void JsonReporter::on_fit_begin(const Run& run) {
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
  running_ = true;
}

ETUDE_INLINE void JsonReporter::on_report(const Report& report) const {
  append(detail::json_text(detail::json_of(report)));
}

ETUDE_INLINE void JsonReporter::on_notice(const Notice& notice) const {
  if (notice.kind != NoticeKind::info) {
    append(detail::json_text(detail::json_of(notice)));
  }
}

ETUDE_INLINE void JsonReporter::on_fit_end(const Run& run) const {
  if (run.world().rank() == 0) {
    save_text(dir_ / "summary.json", detail::json_text(detail::json_of(run.summary()), 2));
  }
}

ETUDE_INLINE void JsonReporter::on_fit_failure(const std::exception_ptr& failure) {
  // A folder that has been removed is not made again.
  if (!std::exchange(running_, false) || !std::filesystem::exists(log())) {
    return;
  }
  detail::remove_path(dir_ / "summary.json");  // a callback or the last upload may fail after on_fit_end
  std::string message;
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    message = message_of(error);
  } catch (...) {
    message = "an exception that is no std::exception";
  }
  append(detail::json_text({{"kind", "failed"}, {"message", message}}));
}

ETUDE_INLINE State JsonReporter::save_state() const {
  std::error_code missing;
  const std::uintmax_t length = std::filesystem::file_size(log(), missing);
  if (!missing) {
    detail::File(log(), O_WRONLY).sync();
  }
  return {.values = {{"bytes", missing ? 0 : length}}};
}

/// Moves the rows past `length` to metrics.jsonl.undone: the run is about to do that work again.
ETUDE_INLINE void JsonReporter::rewind(std::uint64_t length) const {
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
    detail::File(log(), O_WRONLY).truncate(length);
  }
}

ETUDE_INLINE void JsonReporter::append(const std::string& text) const {
  detail::make_folder(dir_);
  detail::File(log(), O_WRONLY | O_CREAT | O_APPEND).write(text);
}

}  // namespace etude
