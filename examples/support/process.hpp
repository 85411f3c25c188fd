// Runs another program, without a shell.
#pragma once

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <optional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "etude/core/error.hpp"
#include "support/stopwatch.hpp"

namespace support {

/// A child whose standard input and output are pipes. If it is still running when this is destroyed, it is killed.
class Process {
 public:
  /// `environment` holds "NAME=value" entries that take precedence over this process's own.
  explicit Process(std::vector<std::string> command, std::vector<std::string> environment = {},
                   bool capture_errors = true)
      : name_(command.at(0)) {
    std::array<int, 2> input{};
    std::array<int, 2> output{};
    if (::pipe2(input.data(), O_CLOEXEC) != 0 || ::pipe2(output.data(), O_CLOEXEC) != 0) {
      throw std::system_error(errno, std::generic_category(), "pipe");
    }
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, input[0], STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, output[1], STDOUT_FILENO);
    if (capture_errors) {
      posix_spawn_file_actions_adddup2(&actions, output[1], STDERR_FILENO);
    }
    if (!environment.empty()) {
      environment.insert(environment.begin(), "env");
      command.insert(command.begin(), environment.begin(), environment.end());
    }
    std::vector<char*> arguments(command.size() + 1);
    std::ranges::transform(command, arguments.begin(), [](std::string& word) { return word.data(); });
    const int failed = ::posix_spawnp(&pid_, arguments[0], &actions, nullptr, arguments.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    ::close(input[0]);
    ::close(output[1]);
    input_ = input[1];
    output_ = output[0];
    if (failed != 0) {
      close_pipes();
      throw etude::InputError("cannot run " + name_ + ": " + std::generic_category().message(failed));
    }
  }
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  ~Process() {
    signal(SIGKILL);
    reap();
    close_pipes();
  }

  void signal(int number) const {
    if (!status_) {
      ::kill(pid_, number);
    }
  }

  void write_line(const std::string& line) const {
    if (::write(input_, (line + "\n").data(), line.size() + 1) < 0) {
      throw std::system_error(errno, std::generic_category(), "write to " + name_);
    }
  }

  /// The next line of output, or nothing at its end.
  std::optional<std::string> read_line(double seconds = 120) {
    const support::Stopwatch watch;
    while (text_.find('\n', consumed_) == std::string::npos) {
      if (!read_some(seconds - watch.seconds())) {
        return std::nullopt;
      }
    }
    const std::size_t start = std::exchange(consumed_, text_.find('\n', consumed_) + 1);
    return text_.substr(start, consumed_ - start - 1);
  }

  /// Waits for the end, and gives the exit status, or 128 plus the signal that ended it.
  int wait(double seconds = 120) {
    const support::Stopwatch watch;
    while (read_some(seconds - watch.seconds())) {
    }
    return reap();
  }

  /// All that it has printed so far.
  const std::string& output() const { return text_; }

 private:
  bool read_some(double seconds) {
    pollfd ready{.fd = output_, .events = POLLIN, .revents = 0};
    if (seconds <= 0 || ::poll(&ready, 1, static_cast<int>(seconds * 1000)) == 0) {
      throw etude::Error(name_ + " ran past its time limit. It printed:\n" + text_);
    }
    std::array<char, 4096> block{};
    const ssize_t count = ::read(output_, block.data(), block.size());
    text_.append(block.data(), count > 0 ? count : 0);
    return count > 0;
  }

  int reap() {
    if (!status_) {
      int status = 0;
      ::waitpid(pid_, &status, 0);
      status_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    }
    return *status_;
  }

  void close_pipes() const {
    ::close(input_);
    ::close(output_);
  }

  std::string name_;
  pid_t pid_ = 0;
  int input_ = -1;
  int output_ = -1;
  std::string text_;
  std::size_t consumed_ = 0;
  std::optional<int> status_;
};

}  // namespace support
