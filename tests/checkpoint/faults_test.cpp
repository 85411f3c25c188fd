// Kills, failed writes, damaged files and rival runs.
#include <sys/resource.h>

#include <future>
#include <thread>

#include "support/child.hpp"
#include "support/saving.hpp"

namespace testing {
namespace {

etude::Summary train_saving_often(SavingRig& rig, std::int64_t max_epoch) {
  rig.saving.save_interval = rig.saving.save_interval > 0 ? rig.saving.save_interval : 2;
  rig.saving.keep_best = 2;
  rig.saving.average_best = 2;
  rig.saving.retry_seconds = 0;
  return rig.fit(make_net({.batch_norm = true, .dropout = 0.3}),
                 {.max_epoch = max_epoch, .accum_grad = 2, .log_interval = 3}, noisy_loader(27, 3, 2), noisy_loader(5));
}

etude::Summary train_saving_often(const fs::path& dir, std::int64_t max_epoch) {
  SavingRig rig{.saving = {.dir = dir}};
  return train_saving_often(rig, max_epoch);
}

/// It kills itself at the `count`th probe of `stage`, or of any stage, `delay` microseconds later. The timer's thread
/// may get no CPU, so the kill comes 100 probes later at the latest, and the run cannot finish first.
const ChildProgram kVictim("victim", [](const nlohmann::json& job) {
  if (job.contains("file_limit")) {
    std::signal(SIGXFSZ, SIG_IGN);
    const rlimit limit{job["file_limit"], job["file_limit"]};
    ::setrlimit(RLIMIT_FSIZE, &limit);
  }
  if (job.contains("unprivileged") && ::geteuid() == 0 && ::setuid(65534) != 0) {  // root may write anywhere
    throw std::runtime_error("cannot give up root");
  }
  SavingRig rig{.saving = {.dir = job["dir"]}};
  rig.probe = [&job, seen = 0](std::string_view stage) mutable {
    if (!job.contains("count") || job.value("stage", stage) != stage) {
      return;
    }
    const int past = ++seen - job["count"].get<int>();
    if (past == (job.contains("delay") ? 100 : 0)) {
      std::raise(SIGKILL);
    } else if (past == 0) {
      std::thread([delay = job["delay"].get<int>()] {
        std::this_thread::sleep_for(std::chrono::microseconds(delay));
        std::raise(SIGKILL);
      }).detach();
    }
  };
  return train_saving_often(rig, job["epochs"]).updates;
});

const std::vector<std::string> kStages{"write", "sync", "commit", "committed", "prune", "export"};

TEST_CASE("a kill at each stage of a save loses nothing") {
  const TempDir dir;
  train_saving_often(dir / "unbroken", 3);
  for (const std::string& stage : kStages) {
    CAPTURE(stage);
    const int count = stage == "write" ? 70 : 7 - (stage == "sync" ? 0 : 4);
    CHECK(kVictim.run({{"dir", dir / stage}, {"epochs", 3}, {"stage", stage}, {"count", count}})["status"] ==
          128 + SIGKILL);
    CHECK(!saved_updates(dir / stage).empty());
    train_saving_often(dir / stage, 3);
    check_same_run(dir / stage, dir / "unbroken");
    CHECK(saved_updates(dir / stage) == saved_updates(dir / "unbroken"));
    CHECK(std::ranges::distance(fs::directory_iterator(dir / stage / "checkpoints")) ==
          std::ranges::distance(fs::directory_iterator(dir / "unbroken/checkpoints")));
  }
}

// ETUDE_KILLS=100 gives the long form.
TEST_CASE("a run that is killed at random moments, with saves in flight, ends as an unbroken one") {
  const char* given = std::getenv("ETUDE_KILLS");
  const int kills = given != nullptr ? std::stoi(given) : 8;
  const int epochs = 4 * kills;
  const TempDir dir;
  etude::Rng rng(1);
  for (int kill = 0; kill < kills; ++kill) {
    const nlohmann::json job{
        {"dir", dir / "broken"}, {"epochs", epochs}, {"count", rng.integer(1, 150)}, {"delay", rng.integer(0, 3000)}};
    REQUIRE(kVictim.run(job)["status"] == 128 + SIGKILL);
    if (fs::exists(dir / "broken/model.pt")) {
      CHECK(weights_in(dir / "broken/model.pt").size() == 9);
    }
  }
  CHECK(saved_updates(dir / "broken").back() > kills);
  train_saving_often(dir / "broken", epochs);
  train_saving_often(dir / "unbroken", epochs);
  check_same_run(dir / "broken", dir / "unbroken");
  CHECK(gap(weights_in(dir / "broken/model.pt.avg2"), weights_in(dir / "unbroken/model.pt.avg2")) == 0);
}

TEST_CASE("a write that fails once is retried, and one that keeps failing is reported and prunes nothing") {
  const std::string stage = GENERATE(from_range(kStages));
  CAPTURE(stage);
  const TempDir dir;
  const auto failing = [&](int times) {
    return [&stage, times](std::string_view now) mutable {
      if (now == stage && times-- > 0) {
        etude::detail::fail_to("write", "the disk", ENOSPC);
      }
    };
  };
  SavingRig once{.saving = {.dir = dir.path()}, .probe = failing(1)};
  CHECK(train_saving_often(once, 2).updates == 10);
  CHECK_THAT(once.warnings(), ContainsSubstring("No space left on device") && ContainsSubstring("trying again"));

  const std::vector<std::int64_t> before = saved_updates(dir.path());
  SavingRig always{.saving = {.dir = dir.path(), .write_retries = stage == "prune" ? 0 : 3}, .probe = failing(1000)};
  CHECK_THAT(error_of([&] { train_saving_often(always, 4); }),
             ContainsSubstring("could not ") && ContainsSubstring("No space left on device"));
  if (stage != "prune" && stage != "export") {
    CHECK(std::ranges::includes(saved_updates(dir.path()), before));
  }
  train_saving_often(dir.path(), 4);
  train_saving_often(dir / "unbroken", 4);
  CHECK(gap(weights_in(dir / "model.pt"), weights_in(dir / "unbroken/model.pt")) == 0);
}

TEST_CASE("a disk with no room and a read-only folder lose nothing") {
  const TempDir dir;
  train_saving_often(dir / "unbroken", 2);
  train_saving_often(dir / "exp", 1);
  const nlohmann::json full = kVictim.run({{"dir", dir / "exp"}, {"epochs", 2}, {"file_limit", 2500}});
  CHECK_THAT(full["error"], ContainsSubstring("File too large") && ContainsSubstring("untouched"));
  CHECK(saved_updates(dir / "exp") == std::vector<std::int64_t>{4, 5});

  fs::permissions(dir.path(), fs::perms::others_read | fs::perms::others_exec, fs::perm_options::add);
  fs::permissions(dir / "exp/checkpoints/.lock", fs::perms::owner_write, fs::perm_options::remove);
  fs::permissions(dir / "exp/checkpoints", fs::perms::owner_write, fs::perm_options::remove);
  CHECK_THAT(kVictim.run({{"dir", dir / "exp"}, {"epochs", 2}, {"unprivileged", true}})["error"],
             ContainsSubstring("Permission denied") && ContainsSubstring("exp/checkpoints"));
  fs::permissions(dir / "exp/checkpoints", fs::perms::owner_write, fs::perm_options::add);
  fs::permissions(dir / "exp/checkpoints/.lock", fs::perms::owner_write, fs::perm_options::add);
  train_saving_often(dir / "exp", 2);
  check_same_run(dir / "exp", dir / "unbroken");
}

TEST_CASE("a damaged checkpoint is passed over with a warning, and a run never silently starts over") {
  const std::string file = GENERATE("model.0.safetensors", "optimizer.0.safetensors", "state.json", "manifest.json");
  const std::string harm = GENERATE("truncate", "corrupt", "remove");
  CAPTURE(file, harm);
  const auto damage = [&](const fs::path& folder) {
    std::string bytes = read_file(folder / file);
    if (harm == "truncate") {
      bytes.resize(bytes.size() / 2);
    } else {
      bytes[bytes.size() - 2] ^= 1;
    }
    std::ofstream(folder / file, std::ios::binary) << bytes;
    if (harm == "remove") {
      fs::remove(folder / file);
    }
  };
  const TempDir dir;
  train_saving_often(dir / "unbroken", 3);
  train_saving_often(dir / "exp", 2);
  const fs::path newest = etude::inspect_checkpoints(dir / "exp").back().path;
  damage(newest);
  CHECK_THAT(etude::inspect_checkpoints(dir / "exp").back().problem, ContainsSubstring(file));
  SavingRig rig{.saving = {.dir = dir / "exp"}};
  train_saving_often(rig, 3);
  CHECK_THAT(rig.warnings(), ContainsSubstring(newest.filename()) && ContainsSubstring(file));
  CHECK(fs::exists(newest.string() + ".damaged"));
  CHECK(gap(weights_in(dir / "exp/model.pt"), weights_in(dir / "unbroken/model.pt")) == 0);

  for (const etude::CheckpointInfo& info : etude::inspect_checkpoints(dir / "exp")) {
    damage(info.path);
  }
  for (int attempt = 0; attempt < 2; ++attempt) {
    CHECK_THAT(refusal_of([&] { train_saving_often(dir / "exp", 3); }), ContainsSubstring("is whole"));
  }
}

TEST_CASE("a second run in the same folder is refused") {
  const TempDir dir;
  std::string refusal;
  SavingRig first{.saving = {.dir = dir / "exp"}};
  first.after = {[&](etude::Run&) { refusal = refusal_of([&] { train_saving_often(dir / "exp", 1); }); }};
  train_saving_often(first, 1);
  CHECK_THAT(refusal, ContainsSubstring("another run is using") && ContainsSubstring(std::to_string(::getpid())));
  train_saving_often(dir / "unbroken", 1);
  check_same_run(dir / "exp", dir / "unbroken");
}

TEST_CASE("training goes on while a save is written, and the save holds the weights of its own update") {
  const TempDir dir;
  std::promise<void> trained_on;
  SavingRig rig{.saving = {.dir = dir.path(), .keep_latest = 2},
                .optimizer = etude::Sgd{{.lr = 1}},
                .scheduler = etude::ConstantLr{}};
  rig.probe = [go = trained_on.get_future().share()](std::string_view) { go.wait(); };
  rig.after = {[&](etude::Run& run) {
    if (run.updates() == 2) {
      run.request_save();
    } else if (run.updates() == 5) {
      trained_on.set_value();
    }
  }};
  rig.fit(std::make_shared<Dial>(), {.max_epoch = 1}, std::vector<Reading>(6));
  const auto dial = std::make_shared<Dial>();
  etude::load_pretrained(dial, {.path = dir / "checkpoints/000001-update-2"});
  CHECK(dial->value() == -2);
}

TEST_CASE("a run whose loss scale sinks to its floor leaves the last good checkpoint untouched") {
  const TempDir dir;
  std::vector<Reading> data(40, {.grad = kInf});
  data[0] = data[1] = {};
  SavingRig rig{.saving = {.dir = dir.path(), .save_interval = 1}, .amp = {torch::kHalf, {.init_scale = 1024}}};
  const auto dial = std::make_shared<Dial>();
  CHECK_THAT(error_of([&] { rig.fit(dial, {}, data); }), ContainsSubstring("11 updates in a row overflowed"));
  CHECK(saved_updates(dir.path()) == std::vector<std::int64_t>{1, 2});
  CHECK(gap(weights_in(dir / "model.pt"), snapshot(dial)) == 0);
}

void note_signal(int /*number*/) {}

TEST_CASE("signals preempt a run only on request, and the host's handlers come back") {
  const TempDir dir;
  const auto earlier = std::signal(SIGUSR1, note_signal);
  const auto train = [&](bool handle) {
    return SavingRig{.saving = {.dir = dir.path(), .resume = false, .handle_signals = handle},
                     .after = {[](etude::Run& run) {
                       if (run.updates() == 3) {
                         std::raise(SIGUSR1);
                       }
                     }}}
        .fit(std::make_shared<Dial>(), {.max_epoch = 1}, std::vector<Reading>(5));
  };
  CHECK(train(true).status == etude::Status::preempted);
  CHECK(saved_updates(dir.path()) == std::vector<std::int64_t>{3});
  CHECK(train(false).status == etude::Status::finished);
  CHECK(std::signal(SIGUSR1, earlier) == note_signal);
  CHECK_THAT(error_of([] { Rig{.after = preempt_at(1)}.fit(std::make_shared<Dial>(), {}, std::vector<Reading>(1)); }),
             ContainsSubstring("give the trainer a CheckpointPolicy"));
}

}  // namespace
}  // namespace testing
