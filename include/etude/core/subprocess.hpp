// A child process: a helper program, or a rank.
#pragma once

#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <functional>
#include <optional>
#include <thread>
#include <tuple>

#include "etude/core/detail/spawn.hpp"

namespace etude {

/// How a Subprocess runs a program.
struct SubprocessOptions {
  /// "NAME=value" entries, set in turn on top of this process's environment.
  std::vector<std::string> environment{};
  /// The descriptor that the child's standard output goes to.
  int output = STDOUT_FILENO;
  /// The descriptor that the child's standard error goes to.
  int errors = STDERR_FILENO;
  /// Let the child outlive the Subprocess, in a process group of its own, which a Ctrl-C does not reach.
  bool detached = false;
};

/// Owns a child process. The destructor kills a child that is still running, unless the child is `detached`.
class Subprocess {
 public:
  /// Runs a program, without a shell. The program's input is a pipe. Throws InputError if it cannot be run.
  Subprocess(const std::vector<std::string>& command, const SubprocessOptions& options) : detached_(options.detached) {
    std::tie(pid_, input_) = detail::spawn(command, detail::environment_with(options.environment), options.output,
                                           options.errors, detached_);
  }

  /// Runs `body` in a fork of this process, which then exits with status 127. The fork dies with the calling thread.
  explicit Subprocess(const std::function<void()>& body) {
    const pid_t parent = ::getpid();
    if (pid_ = ::fork(); pid_ < 0) {
      throw Error("cannot start a process: " + std::generic_category().message(errno));
    }
    if (pid_ == 0) {
      if (::prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && ::getppid() == parent) {
        [&]() noexcept { body(); }();  // an exception must not unwind into the parent's callers
      }
      ::_exit(127);
    }
  }

  Subprocess(const Subprocess&) = delete;
  Subprocess& operator=(const Subprocess&) = delete;

  ~Subprocess() {
    if (!detached_ && !status()) {
      signal(SIGKILL);
      wait();
    }
    close_input();
    if (!status()) {
      std::thread([pid = pid_] { ::waitpid(pid, nullptr, 0); }).detach();
    }
  }

  /// The descriptor that feeds the program's input.
  int input() const { return input_; }

  /// Lets the program read the end of its input.
  void close_input() {
    if (input_ >= 0) {
      ::close(std::exchange(input_, -1));
    }
  }

  /// Sends a signal, unless the child is known to have ended.
  void signal(int number) const {
    if (!status_) {
      ::kill(pid_, number);
    }
  }

  /// The exit status, or 128 plus the signal that ended the child; nothing while the child runs.
  std::optional<int> status() { return reap(WNOHANG); }

  /// Waits for the child's end, and gives the status.
  int wait() {
    while (!reap(0)) {
    }
    return *status_;
  }

  /// Once there is a status: how the child ended, as in "exited with status 3".
  const std::string& ending() const { return ending_; }

 private:
  std::optional<int> reap(int flags) {
    int raw = 0;
    if (const pid_t ended = status_ ? 0 : ::waitpid(pid_, &raw, flags); ended > 0) {
      status_ = WIFEXITED(raw) ? WEXITSTATUS(raw) : 128 + WTERMSIG(raw);
      ending_ = WIFEXITED(raw) ? detail::concat("exited with status ", WEXITSTATUS(raw))
                               : detail::concat("was ended by signal ", WTERMSIG(raw));
    } else if (ended < 0 && errno != EINTR) {
      status_ = 255;
      ending_ = "has ended, but SIGCHLD is ignored, so how is not known";
    }
    return status_;
  }

  bool detached_ = false;
  pid_t pid_ = 0;
  int input_ = -1;
  std::optional<int> status_;
  std::string ending_;
};

}  // namespace etude
