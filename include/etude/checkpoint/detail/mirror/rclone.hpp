// Calls rclone.
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <fstream>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "etude/checkpoint/options.hpp"
#include "etude/core/subprocess.hpp"

namespace etude::detail {

class Rclone {
 public:
  explicit Rclone(const MirrorOptions& options) : program_(options.rclone), remote_(options.remote) {}

  /// A path in the run's folder on the storage.
  std::string remote(const std::string& path) const {
    return remote_ + (remote_.ends_with('/') || remote_.ends_with(':') ? "" : "/") + path;
  }

  /// Ends the call under way, and fails any later one.
  void cancel() { cancelled_ = true; }

  /// Gives rclone's output. A failure is an Error with rclone's last words; a folder that is not there counts as empty.
  std::string operator()(std::vector<std::string> verb, const std::vector<std::string>& paths) const {
    return if_found(std::move(verb), paths).value_or("");
  }

  /// As the call above, but gives nothing for a folder that is not there.
  std::optional<std::string> if_found(std::vector<std::string> verb, const std::vector<std::string>& paths) const {
    // The mirror does the trying again, and says so. Left to itself rclone would first create the bucket, which many
    // keys may not do.
    verb.insert(verb.begin(), {program_, "--retries=1", "--low-level-retries=2", "--contimeout=15s", "--timeout=2m",
                               "--s3-no-check-bucket"});
    verb.emplace_back("--");
    verb.insert(verb.end(), paths.begin(), paths.end());
    const Capture output;
    const Capture errors;
    // A user's variables must not change what is printed or done.
    Subprocess process(verb, {.environment = {"RCLONE_PROGRESS=false", "RCLONE_DRY_RUN=false",
                                              "RCLONE_INTERACTIVE=false", "RCLONE_IGNORE_EXISTING=false"},
                              .output = output.descriptor,
                              .errors = errors.descriptor,
                              .detached = true});  // a Ctrl-C asks the trainer to save, and must not end the upload
    process.close_input();
    while (!process.status()) {
      if (cancelled_) {
        process.signal(SIGKILL);
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    constexpr int no_folder = 3;
    if (process.status() != 0 && (process.status() != no_folder || paths.size() > 1)) {
      std::vector<std::string> lines = split(errors.text(), '\n');
      std::erase(lines, "");
      throw Error(concat("rclone ended with status ", *process.status(), lines.empty() ? "" : ": " + lines.back()));
    }
    return process.status() == 0 ? std::optional(output.text()) : std::nullopt;
  }

 private:
  struct Capture {
    int descriptor = ::memfd_create("rclone", MFD_CLOEXEC);

    Capture() = default;
    Capture(const Capture&) = delete;
    Capture& operator=(const Capture&) = delete;
    ~Capture() { ::close(descriptor); }

    std::string text() const { return concat(std::ifstream(concat("/proc/self/fd/", descriptor)).rdbuf()); }
  };

  std::string program_;
  std::string remote_;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace etude::detail
