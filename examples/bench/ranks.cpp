// The workloads on several CPU ranks, each with one thread.
#include "bench/contest.hpp"
#include "bench/speech.hpp"
#include "etude/testing/temp_dir.hpp"

namespace bench {

nlohmann::ordered_json ranks(const Settings& settings) {
  const etude::testing::TempDir dir;
  demo_work().write(dir.path());
  std::vector contenders{own(settings, "etude", {"speech", "ddp", dir.path()}, 2)};
  if (!settings.python.empty()) {
    contenders.push_back(peer(settings, "PyTorch DDP", {"speech", "ddp", dir.path()}, 2));
  }
  return contest(contenders, settings.rounds);
}

nlohmann::ordered_json stages(const Settings& settings) {
  const etude::testing::TempDir dir;
  SpeechWork{.encoder = {{"dropout_rate", 0}}, .batches = {10, {std::vector<std::int64_t>(4, 400), 400}}}.write(
      dir.path());
  std::vector<Contender> contenders;
  for (const std::string variant : {"ddp", "stage 1", "stage 2", "stage 3"}) {
    contenders.push_back(own(settings, "etude " + variant, {"speech", variant, dir.path()}, 2));
  }
  if (!settings.python.empty()) {
    contenders.push_back(peer(settings, "PyTorch FSDP", {"speech", "fsdp", dir.path()}, 2));
  }
  return contest(contenders, settings.rounds);
}

nlohmann::ordered_json memory(const Settings& settings) {
  nlohmann::ordered_json results;
  for (const std::string variant : {"ddp", "stage 1", "stage 2", "stage 3"}) {
    const etude::testing::TempDir dir;
    results[variant] = own(settings, variant, {"memory", variant, dir.path()}, 4).round();
  }
  return results;
}

}  // namespace bench
