// Runs a function of the test program in a process of its own, which may be killed, limited or signalled.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "support/process.hpp"

namespace testing {

/// Define one at namespace scope. Its function gets one JSON value and gives another, and may not use Catch2's macros.
class ChildProgram {
 public:
  using Main = std::function<nlohmann::json(const nlohmann::json&)>;

  ChildProgram(std::string name, Main main) : name_(std::move(name)) { all()[name_] = std::move(main); }

  static std::map<std::string, Main>& all() {
    static std::map<std::string, Main> programs;
    return programs;
  }

  std::vector<std::string> command(const nlohmann::json& argument) const {
    return {std::filesystem::read_symlink("/proc/self/exe"), "--child", name_, argument.dump()};
  }

  /// `{"status": n}`, with what the function gave as "result", or the message that it threw as "error".
  static nlohmann::json outcome(support::Process& process, double seconds = 120) {
    const int status = process.wait(seconds);
    const std::size_t mark = process.output().rfind(kMark);
    nlohmann::json outcome = nlohmann::json::object();
    if (mark != std::string::npos) {
      const std::string rest = process.output().substr(mark + kMark.size());
      outcome = nlohmann::json::parse(rest.substr(0, rest.find('\n')));
    }
    outcome["status"] = status;
    outcome["output"] = process.output().substr(0, mark);
    return outcome;
  }

  nlohmann::json run(const nlohmann::json& argument) const {
    support::Process process(command(argument));
    return outcome(process);
  }

  static constexpr std::string_view kMark = "outcome: ";

 private:
  std::string name_;
};

}  // namespace testing
