// Checks the settings of CheckpointPolicy, and declares the setting that only tests have.
#pragma once

#include <functional>
#include <string_view>

#include "etude/checkpoint/options.hpp"

namespace etude::detail {

/// Called at each stage of a save, so that tests can make that stage fail.
using StageProbe = std::function<void(std::string_view)>;

inline CheckpointOptions check(const CheckpointOptions& o) {
  require_option(!o.dir.empty(), "dir", "empty", "a folder");
  require_option(o.save_interval >= 0, "save_interval", o.save_interval, "0 or more");
  require_option(o.save_minutes >= 0, "save_minutes", o.save_minutes, "0 or more");
  require_option(o.keep_best >= 0, "keep_best", o.keep_best, "0 or more");
  require_option(!o.criteria.empty(), "criteria", "empty", "a list of at least one metric");
  require_option(o.average_best >= 0 && o.average_best <= o.keep_best, "average_best", o.average_best,
                 concat("from 0 to keep_best (", o.keep_best, "), since only what is kept can be averaged"));
  require_option(o.average_interval == 0 || (o.average_interval > 0 && o.average_best > 0), "average_interval",
                 o.average_interval, "0, or positive with average_best set");
  require_option(o.keep_latest >= 1, "keep_latest", o.keep_latest, "at least 1");
  require_option(o.resume || o.resume_from.empty(), "resume", "off", "on when resume_from names a checkpoint");
  require_option(o.write_retries >= 0 && o.write_retries <= 20, "write_retries", o.write_retries, "from 0 to 20");
  require_option(o.retry_seconds >= 0 && o.retry_seconds <= 3600, "retry_seconds", o.retry_seconds, "from 0 to 3600");
  require_option(o.mirror.retry_seconds > 0, "mirror.retry_seconds", o.mirror.retry_seconds, "positive");
  require_option(o.mirror.wait_seconds >= 0, "mirror.wait_seconds", o.mirror.wait_seconds, "0 or more");
  // Settings within the name would put its keys into logs and saved configs.
  if (o.mirror.remote.substr(0, o.mirror.remote.find(':', 1)).find('=') != std::string::npos &&
      o.mirror.remote.find(':', 1) != std::string::npos) {
    throw InputError(
        "mirror.remote has settings in it: put them in rclone's config file, or in RCLONE_CONFIG_ variables");
  }
  return o;
}

}  // namespace etude::detail
