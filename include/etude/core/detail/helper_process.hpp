// Runs a helper program, without a shell.
#pragma once

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <optional>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#include "etude/core/error.hpp"

namespace etude::detail {

/// As `exec` takes them.
inline std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> list(strings.size() + 1);
  std::ranges::transform(strings, list.begin(), [](std::string& text) { return text.data(); });
  return list;
}

/// These "NAME=value" entries, and this process's own for the other names.
inline std::vector<std::string> over_environment(std::vector<std::string> variables) {
  const auto given = static_cast<std::ptrdiff_t>(variables.size());
  for (char* const* entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const auto same_name = [&](const std::string& own) { return text.starts_with(own.substr(0, own.find('=') + 1)); };
    if (std::none_of(variables.begin(), variables.begin() + given, same_name)) {
      variables.emplace_back(text);
    }
  }
  return variables;
}

/// From what `waitpid` gives: the exit status, or 128 plus the signal that ended the process.
inline int exit_status(int raw) { return WIFEXITED(raw) ? WEXITSTATUS(raw) : 128 + WTERMSIG(raw); }

/// It has a process group of its own, so a Ctrl-C that asks the trainer to save does not end it. Its input stays open
/// until `close_input`, or until this process ends.
class HelperProcess {
 public:
  /// `output` and `errors` are descriptors for it to write to. `variables` are "NAME=value", on top of this process's.
  HelperProcess(std::vector<std::string> command, std::vector<std::string> variables, int output, int errors) {
    variables = over_environment(std::move(variables));
    std::array<int, 2> input{-1, -1};
    int failure = ::pipe2(input.data(), O_CLOEXEC) == 0 ? 0 : errno;
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    ::posix_spawn_file_actions_init(&actions);
    ::posix_spawnattr_init(&attributes);
    ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    ::posix_spawn_file_actions_adddup2(&actions, input[0], STDIN_FILENO);
    ::posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    ::posix_spawn_file_actions_adddup2(&actions, errors, STDERR_FILENO);
    if (failure == 0) {
      failure = ::posix_spawnp(&pid_, command.at(0).c_str(), &actions, &attributes, pointers_to(command).data(),
                               pointers_to(variables).data());
    }
    ::posix_spawnattr_destroy(&attributes);
    ::posix_spawn_file_actions_destroy(&actions);
    ::close(input[0]);
    input_ = input[1];
    if (failure != 0) {
      close_input();
      throw InputError(concat("cannot run ", command[0], ": ", std::generic_category().message(failure),
                              "; install it, or name its path"));
    }
  }

  HelperProcess(const HelperProcess&) = delete;
  HelperProcess& operator=(const HelperProcess&) = delete;

  /// One that is still running goes on by itself.
  ~HelperProcess() {
    close_input();
    if (!status()) {
      std::thread([pid = pid_] { ::waitpid(pid, nullptr, 0); }).detach();
    }
  }

  void close_input() {
    if (input_ >= 0) {
      ::close(std::exchange(input_, -1));
    }
  }

  /// Its exit status, or 128 plus the signal that ended it; nothing while it runs.
  std::optional<int> status() {
    int raw = 0;
    if (const pid_t ended = status_ ? 0 : ::waitpid(pid_, &raw, WNOHANG); ended > 0) {
      status_ = exit_status(raw);
    } else if (ended < 0) {
      status_ = 255;  // the host ignores SIGCHLD, so success cannot be told
    }
    return status_;
  }

  void kill() {
    if (!status()) {
      ::kill(pid_, SIGKILL);
    }
  }

 private:
  pid_t pid_ = 0;
  int input_ = -1;
  std::optional<int> status_;
};

}  // namespace etude::detail
