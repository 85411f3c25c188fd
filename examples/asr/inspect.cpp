// `etude-asr inspect`
#include "etude/checkpoint/inspect.hpp"

#include <algorithm>
#include <iomanip>
#include <iostream>
#include <sstream>

#include "asr/commands.hpp"
#include "etude/report/printable.hpp"

namespace asr {
namespace {

std::string line_of(const etude::CheckpointInfo& info) {
  if (!info.problem.empty()) {
    return info.path.filename().string() + "  DAMAGED  " + info.problem;
  }
  std::ostringstream line;
  line << info.path.filename().string() << "  ok  " << info.epochs << (info.epochs == 1 ? " epoch  " : " epochs  ")
       << std::fixed << std::setprecision(1) << static_cast<double>(info.bytes) / 1e6 << " MB " << std::defaultfloat
       << std::setprecision(4);
  for (const auto& [name, score] : info.scores) {
    line << ' ' << name << ' ' << score;
  }
  for (const std::string& metric : info.best_by) {
    line << "  best by " << metric;
  }
  return line.str();
}

}  // namespace

int inspect(const std::filesystem::path& dir, bool json) {
  const std::vector<etude::CheckpointInfo> all = etude::inspect_checkpoints(dir);
  if (all.empty()) {
    throw etude::InputError(dir.string() + " has no checkpoints: name the output_dir of a training run");
  }
  nlohmann::ordered_json list;
  for (const etude::CheckpointInfo& info : all) {
    list.push_back({{"path", info.path.string()},
                    {"whole", info.problem.empty()},
                    {"problem", info.problem},
                    {"epochs", info.epochs},
                    {"updates", info.updates},
                    {"bytes", info.bytes},
                    {"scores", info.scores},
                    {"best_by", info.best_by}});
    std::cout << (json ? "" : etude::printable(line_of(info)) + "\n");
  }
  std::cout << (json ? json_line(list) : "");
  return std::ranges::all_of(all, [](const auto& info) { return info.problem.empty(); }) ? 0 : kFailed;
}

}  // namespace asr
