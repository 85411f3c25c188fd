// Runs the scripts in tests/peers, with the Python that ETUDE_PYTHON names, or else python3.
#pragma once

#include "support/process.hpp"
#include "support/testing.hpp"

namespace testing {

inline std::string python() {
  const char* given = std::getenv("ETUDE_PYTHON");
  return given != nullptr ? given : "python3";
}

/// Skips the test if Python lacks one of `modules`, unless ETUDE_PYTHON was set: whoever names a Python means the
/// checks to run.
inline void require_python(const std::string& modules) {
  const std::string probe = "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1].split())))";
  bool found = false;
  error_of([&] { found = support::Process({python(), "-c", probe, modules}).wait() == 0; });
  if (!found && std::getenv("ETUDE_PYTHON") == nullptr) {
    SKIP("this peer check needs a Python with " << modules << ": name one in ETUDE_PYTHON");
  }
}

/// Runs a script, and gives the JSON on its last line.
inline nlohmann::json run_script(const std::string& program, const std::string& script,
                                 const std::vector<std::string>& arguments) {
  std::vector<std::string> command{program, ETUDE_SOURCE_DIR "/tests/peers/" + script};
  command.insert(command.end(), arguments.begin(), arguments.end());
  support::Process process(command, {"OMP_NUM_THREADS=1"});  // tests run side by side
  const int status = process.wait(240);
  const std::string& output = process.output();
  INFO(output);
  REQUIRE(status == 0);
  return nlohmann::json::parse(output.substr(output.rfind('\n', output.size() - 2) + 1));
}

inline nlohmann::json run_peer(const std::string& script, const std::string& modules,
                               const std::vector<std::string>& arguments) {
  require_python(modules);
  return run_script(python(), script, arguments);
}

}  // namespace testing
