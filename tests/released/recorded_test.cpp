// What commit 5ecd975 has computed and stored. The fixtures are what recorded_runs.hpp gave with its headers, on
// LibTorch 2.14.1 and with ATEN_CPU_CAPABILITY=default.
#include "released/recorded_runs.hpp"
#include "support/ranks.hpp"

namespace testing {
namespace {

const fs::path kRecorded = fs::path(ETUDE_SOURCE_DIR) / "tests/released/fixtures";

const RankProgram kRecordedRuns("recorded runs", [](const Rank& rank) -> json {
  if (rank.job.contains("resume")) {
    return {{"resumed", recorded::train(rank.world, rank.dir, recorded::kSaved)}};
  }
  return recorded::all_runs(rank.world, rank.dir);
});

/// Rank 0's values, from kernels that are the same on every processor.
json rerun(int ranks, const fs::path& dir, const json& job) {
  std::vector<std::string> command = kRecordedRuns.command(dir, job);
  command.insert(command.begin(), {"env", "ATEN_CPU_CAPABILITY=default"});
  return Job(command, ranks).results().front();
}

/// Another version of LibTorch may round differently.
void check_as_recorded(const json& now, const json& then) {
  CHECK(distance(now, then) <= (std::string_view(TORCH_VERSION) == "2.14.1" ? 0 : 1e-3));
}

TEST_CASE("the runs that were recorded with commit 5ecd975 give the same losses and weights", "[ranks]") {
  const int ranks = GENERATE(1, 2);
  const json then = json::parse(read_file(kRecorded / (ranks == 1 ? "one-rank.json" : "two-ranks.json")));
  const TempDir dir;
  const json now = rerun(ranks, dir.path(), json::object());
  REQUIRE(now.size() == then.size());
  for (const auto& item : then.items()) {
    CAPTURE(ranks, item.key());
    check_as_recorded(now.at(item.key()), item.value());
  }
}

TEST_CASE("a sharded checkpoint of commit 5ecd975 resumes as it did there", "[ranks]") {
  const TempDir dir;
  fs::copy(kRecorded / "sharded", dir.path(), fs::copy_options::recursive);
  check_as_recorded(rerun(2, dir.path(), {{"resume", true}}).at("resumed"),
                    json::parse(read_file(kRecorded / "two-ranks.json")).at("resumed"));
}

}  // namespace
}  // namespace testing
