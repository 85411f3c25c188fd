// `etude-asr inspect`
#include "etude/checkpoint/inspect.hpp"

#include <algorithm>
#include <iostream>

#include "asr/commands.hpp"
#include "etude/report/json.hpp"
#include "etude/report/lines.hpp"

namespace asr {
namespace {

std::string line_of(const etude::CheckpointInfo& info) {
  using etude::detail::concat;
  using etude::detail::figure;
  std::string line = info.path.filename().string();
  if (!info.problem.empty()) {
    return line + "  DAMAGED  " + info.problem;
  }
  line += concat("  ok  ", info.epochs, " epochs  ", figure(static_cast<double>(info.bytes) / 1e6), " MB ");
  for (const auto& [name, score] : info.scores) {
    line += concat(" ", name, " ", figure(score));
  }
  return line + (info.best_by.empty() ? "" : "  best by " + etude::detail::list_of(info.best_by));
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
    std::cout << (json ? "" : line_of(info) + "\n");
  }
  std::cout << (json ? etude::detail::json_text(list) : "");
  return std::ranges::all_of(all, [](const auto& info) { return info.problem.empty(); }) ? 0 : kFailed;
}

}  // namespace asr
