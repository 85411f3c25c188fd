// Talks with another program through pipes.
#pragma once

#include <poll.h>

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "etude/core/subprocess.hpp"
#include "support/stopwatch.hpp"

namespace support {

/// An etude::Subprocess whose output is read with a time limit.
class Process {
 public:
  /// `environment` holds "NAME=value" entries that take precedence over this process's own.
  explicit Process(const std::vector<std::string>& command, const std::vector<std::string>& environment = {},
                   bool capture_errors = true)
      : name_(command.at(0)),
        child_(command, {environment, pipe_.ends[1], capture_errors ? pipe_.ends[1] : STDERR_FILENO}) {
    ::close(std::exchange(pipe_.ends[1], -1));
  }

  void signal(int number) const { child_.signal(number); }

  void write_line(const std::string& line) const {
    if (::write(child_.input(), (line + "\n").data(), line.size() + 1) < 0) {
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
    return child_.wait();
  }

  /// All that the program has printed so far.
  const std::string& output() const { return text_; }

 private:
  struct Pipe {
    Pipe() {
      if (::pipe2(ends.data(), O_CLOEXEC) != 0) {
        throw std::system_error(errno, std::generic_category(), "pipe");
      }
    }
    Pipe(const Pipe&) = delete;
    Pipe& operator=(const Pipe&) = delete;
    ~Pipe() { std::ranges::for_each(ends, ::close); }

    std::array<int, 2> ends{};
  };

  bool read_some(double seconds) {
    pollfd ready{.fd = pipe_.ends[0], .events = POLLIN, .revents = 0};
    if (seconds <= 0 || ::poll(&ready, 1, static_cast<int>(seconds * 1000)) == 0) {
      throw etude::Error(name_ + " ran past its time limit. It printed:\n" + text_);
    }
    std::array<char, 4096> block{};
    const ssize_t count = ::read(pipe_.ends[0], block.data(), block.size());
    text_.append(block.data(), count > 0 ? count : 0);
    return count > 0;
  }

  std::string name_;
  Pipe pipe_;
  etude::Subprocess child_;
  std::string text_;
  std::size_t consumed_ = 0;
};

}  // namespace support
