// Reading a large manifest and batching it.
#include <etude/etude.hpp>
#include <fstream>

#include "bench/contest.hpp"
#include "etude/testing/temp_dir.hpp"
#include "support/resident.hpp"

namespace bench {

nlohmann::json load_manifest(const std::string& /*variant*/, const std::filesystem::path& path) {
  const support::Stopwatch watch;
  const etude::Manifest manifest = etude::read_manifest(path);
  const double reading = watch.seconds();
  const etude::EpochPlan plan =
      etude::BatchSampler(manifest, {.batch_type = etude::BatchType::length, .batch_size = 25000}).plan();
  return {{"ms", 1000 * watch.seconds()},
          {"reading_s", reading},
          {"utterances", plan.utterances},
          {"peak_mb", support::memory_figure("VmHWM") / 1e6}};
}

nlohmann::ordered_json manifests(const Settings& settings) {
  const etude::testing::TempDir dir;
  std::vector<Contender> contenders;
  for (const int millions : {1, 10}) {
    const std::filesystem::path path = dir.path() / c10::str(millions, "M.jsonl");
    std::ofstream out(path);
    etude::Rng rng(1);
    for (int i = 0; i < millions * 1000000; ++i) {
      const int id = 100000000 + i;
      out << R"({"key": "SPEAKER)" << id << R"(", "source": "/corpora/speech/train/audio/)" << id / 1000 << "/SPEAKER"
          << id << R"(.wav", "source_len": )" << rng.integer(200, 1500)
          << R"(, "target": "A SENTENCE OF ABOUT THE LENGTH THAT READ SPEECH HAS IN MOST CORPORA", "target_len": 14})"
          << '\n';
    }
    contenders.push_back(own(settings, path.stem(), {"manifest", "jsonl", path}));
  }
  return contest(contenders, std::min(settings.rounds, 3));
}

}  // namespace bench
