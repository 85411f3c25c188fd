// A run deletes only what it wrote, and compares only scores of one validation.
#include "support/histories.hpp"
#include "support/ranks.hpp"

namespace testing {
namespace {

using NameSet = std::set<std::string>;

TEST_CASE("a run whose folder is removed and taken by another fails, and leaves that one's checkpoints") {
  const std::string stage = GENERATE("between updates", "write", "commit", "committed");
  CAPTURE(stage);
  const TempDir dir;
  const etude::CheckpointOptions saving{.dir = dir / "exp", .keep_best = 1, .retry_seconds = 0};
  std::atomic<bool> replaced = false;
  const auto replace = [&] {
    if (!replaced.exchange(true)) {
      // In one step, or the old run's log could make the folder again in between.
      ::renameat2(AT_FDCWD, (dir / "new").c_str(), AT_FDCWD, (dir / "exp").c_str(), RENAME_EXCHANGE);
      etude::detail::remove_tree(dir / "new");
    }
  };
  Trip{.saving = {.dir = dir / "new"}, .epochs = 3, .id = 2, .keep_latest = 3}.run();
  const std::string weights = read_file(dir / "new/model.pt");
  const Trip old{.saving = saving,
                 .epochs = 5,
                 .after = {[&](etude::Run&) {
                   if (stage == "between updates") {
                     replace();
                   }
                 }},
                 .probe = [&](std::string_view now) {
                   if (now == stage) {
                     replace();
                   }
                 }};
  CHECK_THAT(old.error(), ContainsSubstring("has been removed or replaced"));
  CHECK(checkpoint_names(dir / "exp") == NameSet{"000001-update-1", "000002-update-2", "000003-update-3"});
  CHECK(path_in(dir / "exp/checkpoints/000001-update-1") == std::vector<std::int64_t>{2});
  CHECK(read_file(dir / "exp/model.pt") == weights);
}

TEST_CASE("another run's checkpoint in the folder is not pruned, whether it comes during the run or before") {
  const TempDir dir;
  Trip{.saving = {.dir = dir / "other"}, .epochs = 2, .id = 2}.run();
  const auto intrude = [&](const std::string& name) {
    fs::copy(dir / "other/checkpoints/000002-update-2", dir / "exp/checkpoints" / name);
  };
  Trip trip{.saving = {.dir = dir / "exp", .keep_best = 0}, .epochs = 3, .after = {[&](etude::Run& run) {
                                                                           if (run.updates() == 2) {
                                                                             intrude("000001-update-77");
                                                                           }
                                                                         }}};
  trip.run();
  CHECK(checkpoint_names(dir / "exp") == NameSet{"000001-update-77", "000003-update-3"});
  trip.epochs = 4;
  CHECK_THAT(trip.run(), ContainsSubstring("000001-update-77.set-aside"));
  CHECK(checkpoint_names(dir / "exp") == NameSet{"000001-update-77.set-aside", "000004-update-4"});
}

TEST_CASE("a partial checkpoint that is removed during a save is written again, or else is an error", "[ranks]") {
  const int ranks = GENERATE(1, 2);
  const std::string stage = GENERATE("sync", "commit");
  CAPTURE(ranks, stage);
  const TempDir dir;
  const auto outcomes = etude::testing::try_on_ranks(ranks, [&](const etude::World& world) {
    SavingRig rig = Rank{world, json::object(), dir.path()}.rig("fsdp", json::object(), "exp");
    rig.fit(make_net(), {.max_epoch = 1}, noisy_loader(12));
    rig.probe = [&, done = false](std::string_view now) mutable {
      if (now != stage || world.rank() != (stage == "sync" ? ranks - 1 : 0) || std::exchange(done, true)) {
        return;
      }
      for (const auto& item : fs::directory_iterator(dir / "exp/checkpoints")) {
        if (item.path().extension() == ".partial") {
          etude::detail::remove_tree(item.path());
        }
      }
    };
    rig.fit(make_net(), {.max_epoch = 2}, noisy_loader(12));
  });
  const bool lost = ranks == 2 && stage == "commit";  // rank 1 has handed its shard in, and cannot write it again
  for (const etude::testing::RankOutcome& outcome : outcomes) {
    CHECK(outcome.error.empty() != lost);
    CHECK((outcome.error.find(".1.safetensors was removed") != std::string::npos) == lost);
  }
  CHECK(saved_updates(dir / "exp") ==
        (lost ? std::vector<std::int64_t>{4 / ranks} : std::vector<std::int64_t>{4 / ranks, 8 / ranks}));
}

TEST_CASE("with another validation set, checkpoints are ranked afresh, and the old best are set aside") {
  const TempDir dir;
  dir.write("tokens.json", "[]");
  dir.write("am.mvn", "");
  Trip trip{.saving = {.dir = dir.path(), .keep_best = 2, .average_best = 2, .allow_changed_data = true},
            .epochs = 3,
            .valid_set = GENERATE(1, 3),
            .patience = 3};
  trip.run();
  const std::string best = read_file(dir / "model.pt.best");
  trip.epochs = 6;
  trip.valid_set = 2;
  CHECK_THAT(trip.run(),
             ContainsSubstring("warning: the validation data has changed") && !ContainsSubstring("stopping"));
  CHECK(checkpoint_names(dir.path()) == NameSet{"000001-update-1.set-aside", "000002-update-2.set-aside",
                                                "000003-update-3.set-aside", "000004-update-4", "000005-update-5",
                                                "000006-update-6"});
  CHECK(etude::WeightsFile(dir / "model.pt.best").read("path").count_nonzero().item<int>() == 4);
  CHECK(read_file(dir / "model.pt.best.1") == best);
  CHECK((fs::exists(dir / "model.pt.avg2.1") && fs::exists(dir / "tokens.json.1") && fs::exists(dir / "tokens.json")));
  CHECK(fs::exists(dir / "am.mvn.1"));
}

TEST_CASE("another batch size leaves the ranking alone, and another validation set restarts a plateau's count") {
  const TempDir dir;
  const auto train = [&](std::int64_t epochs, const etude::Loader<Batch>& valid) {
    SavingRig rig{.saving = {.dir = dir.path(), .allow_changed_data = true},
                  .optimizer = etude::Sgd{{.lr = 1e-6}},
                  .scheduler = etude::PlateauLr{{.factor = 0.5, .patience = 0, .threshold = 0.99, .eps = 0}}};
    const double rate = rig.fit(make_net(), {.max_epoch = epochs}, noisy_loader(3), valid).train.rates.front();
    return std::pair(rate / 1e-6, rig.warnings().find("ranked afresh") != std::string::npos);
  };
  CHECK(train(2, noisy_loader(6)) == std::pair(1.0, false));
  CHECK(train(4, noisy_loader(6, 2)) == std::pair(0.25, false));
  CHECK(train(6, noisy_loader(7)) == std::pair(0.125, true));
}

TEST_CASE("keeping fewer checkpoints after a resume gives a warning, and leaves no stale average") {
  const TempDir dir;
  Trip{.saving = {.dir = dir.path(), .keep_best = 3, .average_best = 3}, .epochs = 4}.run();
  dir.write("model.pt.avg9", "the user's own");
  CHECK_THAT((Trip{.saving = {.dir = dir.path(), .keep_best = 1, .average_best = 1}, .epochs = 5}.run()),
             ContainsSubstring("warning: the run now keeps fewer checkpoints than before, so its next save prunes "
                               "000002-update-2, 000003-update-3:") &&
                 ContainsSubstring("warning: removed model.pt.avg3"));
  CHECK((fs::exists(dir / "model.pt.avg1") && !fs::exists(dir / "model.pt.avg3") && fs::exists(dir / "model.pt.avg9")));
}

TEST_CASE("averages that a user has made or renamed are never removed or overwritten") {
  const TempDir dir;
  Trip trip{.saving = {.dir = dir.path(), .keep_best = 4, .average_best = 4}, .epochs = 3};
  trip.run();
  fs::copy(dir / "model.pt.avg3", dir / "model.pt.avg1");
  dir.write("model.pt.avg2", "the user's own");
  dir.write("model.pt.avg4", "and another");
  trip.epochs = 4;
  CHECK_THAT(trip.run(), ContainsSubstring("warning: model.pt.avg4 was there already, and is now model.pt.avg4.1"));
  CHECK((fs::exists(dir / "model.pt.avg1") && !fs::exists(dir / "model.pt.avg3")));
  CHECK(read_file(dir / "model.pt.avg2") == "the user's own");
  CHECK(read_file(dir / "model.pt.avg4.1") == "and another");
  CHECK_THAT(trip.run(), !ContainsSubstring("warning"));
}

}  // namespace
}  // namespace testing
