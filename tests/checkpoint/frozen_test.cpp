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

etude::Summary fit_with_table(SavingRig rig, const std::shared_ptr<Net>& net = net_with_table()) {
  rig.saving.keep_latest = 3;
  rig.saving.keep_best = 1;
  return rig.fit(net, {.max_epoch = 5, .log_interval = 1}, noisy_loader(12), noisy_loader(3));
}

/// For each checkpoint, whether its file of frozen weights is the newest checkpoint's own.
std::vector<bool> shares_frozen_file(const fs::path& dir, const std::string& name = "model.frozen.0.safetensors") {
  const std::vector<etude::CheckpointInfo> all = etude::inspect_checkpoints(dir);
  std::vector<bool> shares;
  for (const etude::CheckpointInfo& info : all) {
    CHECK(info.problem.empty());
    shares.push_back(fs::equivalent(info.path / name, all.back().path / name));
  }
  return {shares.end() - 3, shares.end()};
}

TEST_CASE("frozen weights are written once, also across a restart, and a copied checkpoint is whole") {
  const TempDir dir;
  fit_with_table({.saving = {.dir = dir / "straight"}});
  fit_with_table({.saving = {.dir = dir / "broken"}, .after = preempt_at(6)});
  const fs::path first = etude::list_checkpoints(dir / "broken").back().path;
  CHECK(fs::file_size(first / "model.0.safetensors") < 4096);
  fs::create_hard_link(first / "model.frozen.0.safetensors", dir / "first");
  fs::copy(first, dir / "copy");

  fit_with_table({.saving = {.dir = dir / "broken"}});
  CHECK(!fs::exists(first));
  CHECK(shares_frozen_file(dir / "broken") == std::vector{true, true, true});
  CHECK(fs::hard_link_count(dir / "first") == etude::list_checkpoints(dir / "broken").size() + 1);
  check_same_run(dir / "broken", dir / "straight");

  const auto other = net_with_table();
  other->named_parameters()["table"].zero_();
  fit_with_table({.saving = {.dir = dir / "branch", .resume_from = dir / "copy"}}, other);
  CHECK(gap(weights_in(dir / "branch/model.pt"), weights_in(dir / "straight/model.pt")) == 0);
}

TEST_CASE("frozen weights are written again once they or their file have changed, or after a failed write") {
  const TempDir dir;
  const auto net = net_with_table();
  // At that time the writer is idle.
  const auto at_last_save = [](const std::function<void()>& action) {
    return Counter{.on_save = [action, saves = 0]() mutable {
      if (++saves == 5) {
        action();
      }
    }};
  };
  SECTION("a write that leaves no version") {
    float* values = net->named_parameters()["table"].data_ptr<float>();
    fit_with_table({.saving = {.dir = dir.path()}, .counter = at_last_save([values] { values[7] = 5; })}, net);
    CHECK(shares_frozen_file(dir.path()) == std::vector{false, false, true});
  }
  SECTION("a damaged file") {
    const auto damage = [&] {
      std::fstream(etude::list_checkpoints(dir.path()).back().path / "model.frozen.0.safetensors").seekp(4096) << "bad";
    };
    fit_with_table({.saving = {.dir = dir.path()}, .counter = at_last_save(damage)}, net);
    CHECK(!etude::inspect_checkpoints(dir.path()).front().problem.empty());
    CHECK(etude::inspect_checkpoints(dir.path()).back().problem.empty());
  }
  SECTION("a full disk") {
    const auto fail_once = [failed = std::make_shared<std::atomic<bool>>(false)](std::string_view stage) {
      if (stage == "sync" && !failed->exchange(true)) {
        throw etude::Error("no space");
      }
    };
    fit_with_table({.saving = {.dir = dir.path()}, .probe = fail_once}, net);
    CHECK(shares_frozen_file(dir.path()) == std::vector{true, true, true});
  }
  CHECK(etude::WeightsFile(dir / "model.pt").read("table").equal(net->named_parameters()["table"]));
}

const RankProgram kFrozenShards("frozen shards", [](const Rank& rank) {
  return fit_with_table(rank.rig("fsdp", json::object(), "run")).updates;
});

TEST_CASE("each rank writes its shard of the frozen weights once", "[ranks]") {
  const TempDir dir;
  kFrozenShards.run(2, json::object(), dir.path());
  for (const char* name : {"model.frozen.0.safetensors", "model.frozen.1.safetensors"}) {
    CHECK(shares_frozen_file(dir / "run", name) == std::vector{true, true, true});
  }
  CHECK(etude::WeightsFile(dir / "run/model.pt").read("table").equal(net_with_table()->named_parameters()["table"]));
}

}  // namespace
}  // namespace testing
