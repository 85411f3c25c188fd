// Lets `json.get` load the option structs whose field names are not keys of a config.
#pragma once

#include "etude/config/detail/keys/readers.hpp"
#include "etude/config/detail/keys/values.hpp"

namespace etude::detail {

ETUDE_INLINE void read_options(Section& section, AmpOptions& options) {
  read_dtype(section, "dtype", options.dtype);
  read_whole(section.section("scaler"), options.scaler);
}

ETUDE_INLINE void read_options(Section& section, Criterion& options) {
  section.read("metric", options.metric);
  read_better(section, options.better);
}

ETUDE_INLINE void read_options(Section& section, CheckpointOptions& options) {
  section.read("dir", options.dir);
  section.read("save_interval", options.save_interval);
  section.read("save_minutes", options.save_minutes);
  section.read("keep_best", options.keep_best);
  if (section.has("criteria")) {
    options.criteria.clear();
    for (const Section& criterion : section.sections("criteria")) {
      read_whole(criterion, options.criteria.emplace_back());
    }
  }
  section.read("average_best", options.average_best);
  section.read("average_interval", options.average_interval);
  section.read("keep_latest", options.keep_latest);
  section.read("export_excludes", options.export_excludes);
  section.read("resume", options.resume);
  section.read("resume_from", options.resume_from);
  section.read("allow_changed_data", options.allow_changed_data);
  section.read("handle_signals", options.handle_signals);
  section.read("write_retries", options.write_retries);
  section.read("retry_seconds", options.retry_seconds);
  read_whole(section.section("mirror"), options.mirror);
}

ETUDE_INLINE void read_options(Section& section, JsonOptions& options) { section.read("dir", options.dir); }

ETUDE_INLINE void read_options(Section& section, TensorBoardOptions& options) {
  section.read("dir", options.dir);
  section.read("enabled", options.enabled);
}

}  // namespace etude::detail
