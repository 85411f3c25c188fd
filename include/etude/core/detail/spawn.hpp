// Starts a program, without a shell.
#pragma once

#include <fcntl.h>
#include <spawn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "etude/core/error.hpp"

namespace etude::detail {

/// The list as `exec` takes it.
inline std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> list(strings.size() + 1);
  std::ranges::transform(strings, list.begin(), [](std::string& text) { return text.data(); });
  return list;
}

/// This process's environment, with these "NAME=value" entries set in turn.
inline std::vector<std::string> environment_with(const std::vector<std::string>& variables) {
  std::vector<std::string> all;
  for (char* const* entry = environ; *entry != nullptr; ++entry) {
    all.emplace_back(*entry);
  }
  for (const std::string& variable : variables) {
    const std::string prefix = variable.substr(0, variable.find('=')) + "=";
    std::erase_if(all, [&](const std::string& entry) { return entry.starts_with(prefix); });
    all.push_back(variable);
  }
  return all;
}

/// Gives the child's id, and the end of a pipe that feeds the child's input.
inline std::pair<pid_t, int> spawn(std::vector<std::string> command, std::vector<std::string> environment, int output,
                                   int errors, bool own_group) {
  pid_t pid = 0;
  std::array<int, 2> input{-1, -1};
  int failure = ::pipe2(input.data(), O_CLOEXEC) == 0 ? 0 : errno;
  posix_spawn_file_actions_t actions;
  posix_spawnattr_t attributes;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawnattr_init(&attributes);
  ::posix_spawnattr_setflags(&attributes, own_group ? POSIX_SPAWN_SETPGROUP : 0);
  ::posix_spawn_file_actions_adddup2(&actions, input[0], STDIN_FILENO);
  ::posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  ::posix_spawn_file_actions_adddup2(&actions, errors, STDERR_FILENO);
  if (failure == 0) {
    failure = ::posix_spawnp(&pid, command.at(0).c_str(), &actions, &attributes, pointers_to(command).data(),
                             pointers_to(environment).data());
  }
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&actions);
  ::close(input[0]);
  if (failure != 0) {
    ::close(input[1]);
    throw InputError(concat("cannot run ", command[0], ": ", std::generic_category().message(failure),
                            "; install it, or name its path"));
  }
  return {pid, input[1]};
}

}  // namespace etude::detail
