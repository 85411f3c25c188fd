// Frozen weights, which a run's checkpoints share.
#include "support/ranks.hpp"

namespace testing {
namespace {

/// A Net with 2 MiB of frozen weights, which its loss reads.
std::shared_ptr<Net> net_with_table() {
  const auto net = make_net({.dropout = 0.1});
  const Tensor table = net->register_parameter("table", torch::arange(1 << 19, torch::kFloat).sin(), false);
  net->tamper = [table](const Batch&, etude::StepOutput& output) { output.loss = output.loss * table.abs().mean(); };
  return net;
}

etude::Summary fit_with_table(SavingRig rig, const std::shared_ptr<Net>& net = net_with_table(),
                              std::int64_t keep_latest = 9) {
  rig.saving.keep_latest = keep_latest;
  rig.saving.keep_best = 0;
  return rig.fit(net, {.max_epoch = 5, .log_interval = 1}, noisy_loader(12), noisy_loader(3));
}

constexpr const char* kFrozenFile = "model.frozen.0.safetensors";

/// A character for each checkpoint: the same letter for the same file of frozen weights, "-" for none, and "!" if the
/// checkpoint is damaged.
std::string frozen_files(const fs::path& dir, const std::string& name = kFrozenFile) {
  std::vector<fs::path> seen;
  std::string letters;
  for (const etude::CheckpointInfo& info : etude::inspect_checkpoints(dir)) {
    if (!info.problem.empty() || !fs::exists(info.path / name)) {
      letters += info.problem.empty() ? '-' : '!';
      continue;
    }
    seen.push_back(info.path / name);
    const auto first =
        std::ranges::find_if(seen, [&](const fs::path& file) { return fs::equivalent(file, seen.back()); });
    letters += static_cast<char>('a' + (first - seen.begin()));
  }
  return letters;
}

/// As a failing disk would, it leaves the file's size and time as they were.
void damage_frozen_file(const fs::path& checkpoint) {
  const fs::file_time_type time = fs::last_write_time(checkpoint / kFrozenFile);
  std::fstream(checkpoint / kFrozenFile).seekp(1 << 21) << "bad";
  fs::last_write_time(checkpoint / kFrozenFile, time);
}

TEST_CASE("two files of frozen weights serve in turn, so a run outlives damage to either") {
  const TempDir dir;
  fit_with_table({.saving = {.dir = dir / "straight"}});
  CHECK(frozen_files(dir / "straight") == "ababa");
  const std::int64_t keep_latest = GENERATE(1, 2);
  fit_with_table({.saving = {.dir = dir / "broken"}, .after = preempt_at(10)}, net_with_table(), keep_latest);
  const fs::path newest = etude::list_checkpoints(dir / "broken").back().path;
  CHECK(fs::file_size(newest / "model.0.safetensors") < 4096);
  fs::create_hard_link(newest / kFrozenFile, dir / "linked");
  fs::copy(newest, dir / "copy");
  if (keep_latest == 2) {
    damage_frozen_file(newest);
  }
  fit_with_table({.saving = {.dir = dir / "broken"}}, net_with_table(), keep_latest);
  CHECK(frozen_files(dir / "broken") == (keep_latest == 2 ? "ab" : "a"));
  CHECK(fs::hard_link_count(dir / "linked") == 2);  // with the damaged checkpoint, or with the only one

  const auto other = net_with_table();
  other->named_parameters()["table"].zero_();
  fit_with_table({.saving = {.dir = dir / "branch", .resume_from = dir / "copy"}}, other);
  for (const char* run : {"broken", "branch"}) {
    CHECK(gap(weights_in(dir / run / "model.pt"), weights_in(dir / "straight/model.pt")) == 0);
  }
}

TEST_CASE("copies of one file of frozen weights do not count as a run's two files") {
  const TempDir dir;
  fit_with_table({.saving = {.dir = dir / "run"}, .after = preempt_at(10)});
  fs::copy(dir / "run", dir / "copy", fs::copy_options::recursive);  // without the links, as from a mirror
  etude::detail::remove_path(dir / "copy/checkpoints/000002-update-8");
  fit_with_table({.saving = {.dir = dir / "copy"}});
  CHECK(frozen_files(dir / "copy") == "abcbc");
}

TEST_CASE("frozen weights are written again once they or their file have changed, or after a failed write") {
  const TempDir dir;
  const auto net = net_with_table();
  const Tensor table = net->named_parameters()["table"];
  // At that time the writer is idle.
  const auto before_save = [](int save, const std::function<void()>& action) {
    return Counter{.on_save = [save, action, saves = 0]() mutable {
      if (++saves == save) {
        action();
      }
    }};
  };
  SavingRig rig{.saving = {.dir = dir.path()}};
  std::string expected;
  SECTION("a write that leaves no version") {
    rig.counter = before_save(3, [&] { table.data_ptr<float>()[7] = 5; });
    expected = "ab-cd";
  }
  SECTION("a weight that is no longer frozen") {
    rig.counter = before_save(3, [&] { table.set_requires_grad(true); });
    expected = "ab---";
  }
  SECTION("a damaged file") {
    rig.counter = before_save(3, [&] { damage_frozen_file(etude::list_checkpoints(dir.path()).front().path); });
    expected = "!abab";
  }
  SECTION("a link that fails") {
    rig.probe = [&](std::string_view stage) {
      if (stage == "link") {
        fs::remove(etude::list_checkpoints(dir.path()).front().path / kFrozenFile);
      }
    };
    expected = "!a---";
  }
  SECTION("a full disk") {
    rig.probe = [failed = std::make_shared<std::atomic<bool>>(false)](std::string_view stage) {
      if (stage == "sync" && !failed->exchange(true)) {
        throw etude::Error("no space");
      }
    };
    expected = "-abab";
  }
  fit_with_table(std::move(rig), net);
  CHECK(frozen_files(dir.path()) == expected);
  CHECK(etude::WeightsFile(dir / "model.pt").read("table").equal(table));
}

const RankProgram kFrozenShards("frozen shards", [](const Rank& rank) {
  return fit_with_table(rank.rig("fsdp", json::object(), "run")).updates;
});

TEST_CASE("each rank has two files for its shard of the frozen weights", "[ranks]") {
  const TempDir dir;
  kFrozenShards.run(2, json::object(), dir.path());
  for (const char* name : {"model.frozen.0.safetensors", "model.frozen.1.safetensors"}) {
    CHECK(frozen_files(dir / "run", name) == "ababa");
  }
  CHECK(etude::WeightsFile(dir / "run/model.pt").read("table").equal(net_with_table()->named_parameters()["table"]));
}

}  // namespace
}  // namespace testing
