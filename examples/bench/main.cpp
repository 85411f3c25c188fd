// etude-bench: times etude against its peers.
#include <CLI/CLI.hpp>
#include <filesystem>
#include <iomanip>
#include <iostream>
#include <map>

#include "bench/contest.hpp"

namespace {

void print_table(const std::string& workload, const nlohmann::ordered_json& results) {
  const bool timed = results.front().contains("median_ms");
  std::cout << workload << (timed ? ": median ms (least to most), and the ratio to the first\n" : "\n");
  for (const auto& [name, figures] : results.items()) {
    std::cout << "  " << std::left << std::setw(28) << name;
    if (timed) {
      const double median = figures["median_ms"];
      std::cout << std::setprecision(4) << median << " (" << figures["min_ms"].get<double>() << " to "
                << figures["max_ms"].get<double>() << ")  " << std::setprecision(3)
                << median / results.front()["median_ms"].get<double>() << "x";
    }
    for (const auto& [key, value] : figures.items()) {
      if (!key.ends_with("_ms")) {
        std::cout << "  " << key << " " << std::setprecision(6) << value.get<double>();
      }
    }
    std::cout << '\n' << std::flush;
  }
}

int run(int argc, char** argv) {
  const std::map<std::string, nlohmann::ordered_json (*)(const bench::Settings&)> workloads{
      {"overhead", bench::overhead},
      {"saves", bench::saves},
      {"ranks", bench::ranks},
      {"stages", bench::stages},
      {"memory", bench::memory}};
  bench::Settings settings{.peers_script = ETUDE_PEERS_SCRIPT,
                           .program = std::filesystem::read_symlink("/proc/self/exe")};
  std::vector<std::string> chosen = etude::detail::names_of(workloads);
  bool json = false;
  CLI::App app("Times etude against its peers, in turn.", "etude-bench");
  app.add_option("WORKLOADS", chosen, "Which to run [all]")->check(CLI::IsMember(workloads));
  app.add_flag("--json", json, "Print one JSON object");
  app.add_option("--rounds", settings.rounds, "Timed rounds [9]")->check(CLI::PositiveNumber);
  app.add_option("--python", settings.python, "A Python with torch and funasr, to time those too");
  std::vector<std::string> serve;
  app.add_option("--serve", serve)->expected(3)->group("");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (!serve.empty()) {
    return bench::serve_rounds(serve);
  }
  nlohmann::ordered_json all;
  for (const std::string& name : chosen) {
    all[name] = workloads.at(name)(settings);
    if (!json) {
      print_table(name, all[name]);
    }
  }
  std::cout << (json ? all.dump(2) + "\n" : "");
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "etude-bench: " << etude::detail::message_of(error) << '\n';
    return dynamic_cast<const etude::InputError*>(&error) != nullptr ? 2 : 1;
  }
}
