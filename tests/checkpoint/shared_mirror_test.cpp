// Runs that meet on one mirror. It is a local folder here, which rclone treats as it does any storage.
#include <future>

#include "etude/checkpoint/detail/mirror/upload_stage.hpp"
#include "support/histories.hpp"
#include "support/waiting.hpp"

namespace testing {
namespace {

etude::CheckpointOptions mirrored(const fs::path& dir, const fs::path& mirror) {
  return {.dir = dir, .keep_best = 1, .mirror = {.remote = mirror, .rclone = ETUDE_RCLONE, .retry_seconds = 0.1}};
}

TEST_CASE("a mirror with any file of no run is refused, and files that come later are left alone") {
  const TempDir dir;
  const fs::path events = dir.write("mirror/tensorboard/other/events.out.tfevents.1.host", "theirs");
  Trip trip{.saving = mirrored(dir / "exp", dir / "mirror")};
  CHECK_THAT(trip.error(), ContainsSubstring("holds other files"));
  fs::rename(events, dir / "kept");
  trip.run();
  fs::rename(dir / "kept", events);
  const std::array theirs{events, dir.write("mirror/notes.json", "theirs"),
                          dir.write("mirror/model.pt.avg7", "theirs")};
  trip.epochs = 3;
  trip.run();
  for (const fs::path& file : theirs) {
    CHECK(read_file(file) == "theirs");
  }
  CHECK(checkpoint_names(dir / "mirror") == checkpoint_names(dir / "exp"));
}

TEST_CASE("an empty folder's resume point is fetched from the mirror") {
  const TempDir dir;
  const etude::World world(torch::kCPU);
  Trip first{.saving = mirrored(dir / "a", dir / "mirror"), .epochs = 1};
  CHECK(!etude::find_resume_point(first.saving, world));
  first.run();
  const Trip second{.saving = mirrored(dir / "b", dir / "mirror"), .epochs = 2, .id = 2};
  const etude::CheckpointState state = etude::find_resume_point(second.saving, world).value();
  CHECK(state.path == dir / "b/checkpoints/000001-update-1");
  CHECK_THAT(state.notices.at(0).message, ContainsSubstring("fetched the run from"));
  second.run();
  CHECK(path_in(dir / "mirror/checkpoints/000002-update-2") == std::vector<std::int64_t>{1, 2});

  first.saving.resume_from = "000002-update-2";  // which the first folder, being behind, does not have
  CHECK(etude::find_resume_point(first.saving, world).value().path == dir / "a/checkpoints/000002-update-2");
}

TEST_CASE("a user's files in a checkpoint outlive its pruning, in the folder and on the mirror") {
  const TempDir dir;
  Trip trip{.saving = mirrored(dir / "exp", dir / "mirror"), .epochs = 2};
  trip.run();
  dir.write("exp/checkpoints/000002-update-2/decode/test.txt", "here");
  dir.write("exp/checkpoints/000002-update-2/model.safetensors", "converted");
  const fs::path there = dir.write("mirror/checkpoints/000002-update-2/model.8bit.safetensors", "there");
  dir.write("exp/am.mvn", "statistics");
  trip.epochs = 4;
  CHECK_THAT(trip.run(), !ContainsSubstring("warning"));
  const fs::path left = dir / "exp/checkpoints/000002-update-2.other-files";
  CHECK(read_file(left / "decode/test.txt") == "here");
  CHECK(read_file(left / "model.safetensors") == "converted");
  CHECK(read_file(there) == "there");
  CHECK(read_file(dir / "mirror/am.mvn") == "statistics");
  CHECK(std::distance(fs::directory_iterator(left), {}) == 2);
  CHECK(std::distance(fs::directory_iterator(there.parent_path()), {}) == 1);
}

TEST_CASE("the weights on a mirror stay current where rclone can compare only sizes") {
  const TempDir dir;
  Trip trip{.saving = mirrored(dir / "exp", dir / "mirror"), .epochs = 1};
  trip.saving.mirror.rclone = dir.write("rclone", "#!/bin/sh\nexec '" ETUDE_RCLONE "' --size-only \"$@\"\n");
  fs::permissions(dir / "rclone", fs::perms::owner_all);
  trip.run();
  const std::string first = read_file(dir / "mirror/model.pt");
  trip.epochs = 3;
  trip.run();
  CHECK(read_file(dir / "exp/model.pt").size() == first.size());
  CHECK((read_file(dir / "mirror/model.pt") == read_file(dir / "exp/model.pt")));
}

TEST_CASE("an export is uploaded again though the file that it replaces has the same size and time") {
  const TempDir dir;
  Trip trip{.saving = mirrored(dir / "exp", dir / "mirror"), .epochs = 2};
  trip.after = {[&](etude::Run& run) {
    if (run.updates() != 2) {
      return;
    }
    await_condition([&] { return fs::exists(dir / "mirror/model.pt.best"); });
    await_condition([&] { return !fs::exists(dir / "exp/checkpoints/.upload"); });
    std::string bytes = read_file(dir / "exp/model.pt.best");
    bytes.front() = '?';
    const fs::path next = dir.write("next", bytes);
    fs::last_write_time(next, fs::last_write_time(dir / "exp/model.pt.best"));
    fs::rename(next, dir / "exp/model.pt.best");
  }};
  trip.run();
  CHECK(read_file(dir / "mirror/model.pt.best").front() == '?');
}

TEST_CASE("a live run stops mirroring when another takes over, and later fetches nothing of that one's") {
  const TempDir dir;
  Trip first{.saving = mirrored(dir / "a", dir / "mirror"), .epochs = 3};
  first.after = {[&](etude::Run& run) {
    if (run.updates() == 2) {
      await_condition([&] { return fs::exists(dir / "mirror/model.pt.best"); });
      await_condition([&] { return !fs::exists(dir / "a/checkpoints/.upload"); });
      std::async(std::launch::async, [&] {
        Trip{.saving = mirrored(dir / "b", dir / "mirror"), .epochs = 6, .id = 2}.run();
      }).get();
    }
  }};
  CHECK_THAT(first.run(), ContainsSubstring("warning: the run is no longer mirrored"));
  CHECK(path_in(dir / "b/checkpoints/000006-update-6") == std::vector<std::int64_t>{1, 2, 2, 2, 2, 2});
  CHECK(checkpoint_names(dir / "mirror") == checkpoint_names(dir / "b"));

  const std::set<std::string> own = checkpoint_names(dir / "a");
  first.epochs = 7;
  CHECK_THAT(first.error(), ContainsSubstring("holds another run"));
  CHECK(checkpoint_names(dir / "a") == own);
}

TEST_CASE("of two runs that start together on an empty mirror, one is refused") {
  const TempDir dir;
  Trip slower{.saving = mirrored(dir / "a", dir / "mirror"), .epochs = 2, .seed = 1};
  slower.after = {[&](etude::Run& run) {
    if (run.updates() == 1) {
      std::async(std::launch::async, [&] {
        Trip{.saving = mirrored(dir / "b", dir / "mirror"), .epochs = 1, .id = 2, .seed = 2}.run();
      }).get();
    }
  }};
  CHECK_THAT(slower.error(), ContainsSubstring("another run has begun to mirror"));
  CHECK(checkpoint_names(dir / "mirror") == std::set<std::string>{"000001-update-1"});
  CHECK(path_in(dir / "mirror/checkpoints/000001-update-1") == std::vector<std::int64_t>{2});
}

TEST_CASE("what a resume from an early checkpoint sets aside stays on the mirror, and is not fetched") {
  const TempDir dir;
  Trip trip{.saving = mirrored(dir / "a", dir / "mirror"), .epochs = 4};
  trip.run();
  trip.saving.resume_from = "000001-update-1";
  trip.epochs = 2;
  trip.id = 2;
  trip.run();
  CHECK(checkpoint_names(dir / "a").contains("000004-update-4.set-aside"));
  CHECK(path_in(dir / "mirror/checkpoints/000004-update-4").size() == 4);
  CHECK(read_file(dir / "mirror/model.pt.1") == read_file(dir / "a/model.pt.1"));
  Trip{.saving = mirrored(dir / "b", dir / "mirror"), .epochs = 3, .id = 3}.run();
  CHECK(path_in(dir / "b/checkpoints/000006-update-3") == std::vector<std::int64_t>{1, 2, 3});
  CHECK(checkpoint_names(dir / "mirror") ==
        std::set<std::string>{"000001-update-1", "000004-update-4", "000006-update-3"});
}

TEST_CASE("a mirror on which a branch's upload was cut off can be resumed from a new folder") {
  const TempDir dir;
  Trip trip{.saving = mirrored(dir / "a", dir / "mirror"), .epochs = 4};
  trip.run();
  const fs::path rclone = dir.write("rclone", R"(#!/bin/sh
case "$*" in */set-aside*) : >"$0.failed"; exit 1;; esac
exec ')" ETUDE_RCLONE R"(' "$@"
)");
  fs::permissions(rclone, fs::perms::owner_exec, fs::perm_options::add);
  trip.saving.mirror.rclone = rclone;
  trip.saving.mirror.wait_seconds = 0;
  trip.saving.resume_from = "000001-update-1";
  trip.epochs = 3;
  trip.after = {[&](etude::Run& run) {
    if (run.updates() == 3) {
      await_condition([&] { return fs::exists(dir / "rclone.failed"); });
    }
  }};
  trip.run();
  CHECK_THAT((Trip{.saving = mirrored(dir / "b", dir / "mirror"), .epochs = 5, .id = 2}.run()),
             ContainsSubstring("resuming from"));
  CHECK(checkpoint_names(dir / "mirror") == checkpoint_names(dir / "b"));
}

TEST_CASE("a mirror that has only another run's weights left is refused") {
  const TempDir dir;
  Trip{.saving = mirrored(dir / "a", dir / "mirror")}.run();
  etude::detail::remove_path(dir / "mirror/checkpoints/000001-update-1");
  CHECK_THAT((Trip{.saving = mirrored(dir / "b", dir / "mirror"), .id = 2}.error()),
             ContainsSubstring("another run's weights"));
  CHECK(read_file(dir / "mirror/model.pt") == read_file(dir / "a/model.pt"));
  Trip{.saving = mirrored(dir / "a", dir / "mirror"), .epochs = 2}.run();
  CHECK(checkpoint_names(dir / "mirror") == checkpoint_names(dir / "a"));
}

TEST_CASE("a checkpoint that resume_from names is found though catching up with the mirror has set it aside") {
  const TempDir dir;
  Trip behind{.saving = mirrored(dir / "a", dir / "mirror"), .epochs = 2};
  behind.run();
  Trip{.saving = mirrored(dir / "b", dir / "mirror"), .epochs = 4, .id = 2}.run();
  behind.saving.resume_from =
      GENERATE(false, true) ? dir / "a/checkpoints/000002-update-2" : fs::path("000002-update-2");
  behind.epochs = 3;
  CHECK_THAT(behind.run(), ContainsSubstring("after 2 updates"));
}

TEST_CASE("an upload whose newest checkpoint is pruned as it begins takes that checkpoint's successor") {
  const TempDir dir;
  Trip trip{.saving = {.dir = dir / "exp", .keep_best = 1}, .epochs = 2};
  trip.run();
  const std::vector<std::string> stale = etude::detail::Store(dir / "exp").names();
  trip.epochs = 3;
  trip.run();
  const auto [staged, complete] = etude::detail::UploadStage(dir / "exp").add_checkpoints(stale);
  CHECK(stale == std::vector<std::string>{"000001-update-1", "000002-update-2"});
  CHECK(staged == std::vector<std::string>{"000001-update-1", "000003-update-3"});
  CHECK(complete);
}

TEST_CASE("a run whose local checkpoints are all damaged resumes from the mirror, and the reverse") {
  const TempDir dir;
  Trip trip{.saving = mirrored(dir / "exp", dir / "mirror"), .epochs = 3};
  trip.run();
  const std::string file = GENERATE("model.0.safetensors", "state.json");
  for (const std::string& name : checkpoint_names(dir / "exp")) {
    fs::resize_file(dir / "exp/checkpoints" / name / file, 9);
  }
  trip.epochs = 4;
  CHECK_THAT(trip.run(), ContainsSubstring("after 3 updates") && ContainsSubstring("is damaged"));
  CHECK(saved_updates(dir / "exp") == std::vector<std::int64_t>{1, 4});

  fs::resize_file(dir / "mirror/checkpoints/000004-update-4" / file, 9);
  CHECK_THAT((Trip{.saving = mirrored(dir / "new", dir / "mirror"), .epochs = 2}.run()),
             ContainsSubstring("after 1 updates") && !ContainsSubstring("no longer mirrored"));
}

TEST_CASE("a folder and a mirror without lineages go on, and are pruned as before") {
  const TempDir dir;
  const auto train = [&](const std::string& run, const std::string& mirror) {
    SavingRig rig{.saving = mirrored(dir / run, mirror),
                  .optimizer = etude::Sgd{{.momentum = 0.9, .groups = {{.match = {"*.bias"}, .lr = 0.05}}}}};
    rig.saving.keep_best = 2;
    rig.fit(make_net({.batch_norm = true}),
            {.max_epoch = 4, .accum_grad = 2, .running_average = {.ema_decay = 0.5, .buffers = false}},
            noisy_loader(18), noisy_loader(4));
    return rig.log.text();
  };
  const bool has_folder = GENERATE(false, true);
  for (const std::string place : {"mirror", has_folder ? "exp" : "elsewhere"}) {
    fs::copy(ETUDE_SOURCE_DIR "/tests/checkpoint/fixtures/format-1", dir / place, fs::copy_options::recursive);
    dir.write(place + "/checkpoints/mirror-of-1a2b", "");
  }
  CHECK_THAT(train("exp", dir / "mirror"), ContainsSubstring("after 7 updates") && !ContainsSubstring("warning"));
  train("unbroken", "");
  CHECK(saved_updates(dir / "exp") == saved_updates(dir / "unbroken"));
  CHECK(checkpoint_names(dir / "mirror") == checkpoint_names(dir / "exp"));
}

/// A checkpoint, by what it holds.
struct Stored {
  std::vector<std::int64_t> path;
  std::optional<double> score;

  auto operator<=>(const Stored&) const = default;

  bool leads_to(const Stored& other) const {
    return path.size() <= other.path.size() && std::equal(path.begin(), path.end(), other.path.begin());
  }

  bool matched_by(const Stored& other) const {
    return !score ||
           (other.score && std::floor(*other.score / 100) == std::floor(*score / 100) && other.score <= score);
  }
};

std::set<Stored> stored_in(const fs::path& dir) {
  std::set<Stored> all;
  for (const std::string& name : checkpoint_names(dir)) {
    const fs::path folder = dir / "checkpoints" / name;
    const auto scores = nlohmann::json::parse(read_file(folder / "state.json"))["checkpoints"]["kept"].back()["scores"];
    all.insert({path_in(folder), scores.contains("loss") ? std::optional(scores["loss"].get<double>()) : std::nullopt});
  }
  return all;
}

/// One random step of a history: a run in one of two folders, or the removal of one, or a copy to the other.
void play(etude::Rng& rng, const TempDir& dir, std::int64_t id, fs::path& folder) {
  const auto one_in = [&](std::int64_t count) { return rng.integer(1, count) == 1; };
  folder = dir / (one_in(2) ? "a" : "b");
  const fs::path other = dir / (folder.filename() == "a" ? "b" : "a");
  Trip trip{.saving = mirrored(folder, one_in(4) ? "" : dir / (one_in(4) ? "spare" : "mirror")),
            .epochs = 200,
            .id = id,
            .valid_set = one_in(4) ? 2 : 1,
            .mixed = true};
  trip.saving.allow_changed_data = true;
  const fs::path source = one_in(2) ? folder : other;
  const std::set<std::string> names = checkpoint_names(source);
  if (!names.empty() && one_in(3)) {
    trip.saving.resume_from = source / "checkpoints" / *std::next(names.begin(), rng.integer(0, std::ssize(names) - 1));
  } else {
    trip.saving.resume = !one_in(8);
  }
  trip.after = {[left = rng.integer(1, 3)](etude::Run& run) mutable {
    if (--left == 0) {
      run.request_preemption();
    }
  }};
  if (one_in(3)) {  // which ends the writer, and any upload, wherever they are
    trip.probe = [left = rng.integer(1, 60)](std::string_view) mutable {
      if (--left == 0) {
        throw std::logic_error("killed");
      }
    };
  }
  const std::string error = error_of<std::exception>([&] { trip.run(); });
  CHECK_THAT(error, ContainsSubstring("(no error)") || ContainsSubstring("killed") || ContainsSubstring("holds a"));
}

// ETUDE_HISTORIES=30 gives the long form.
TEST_CASE("whatever two runs do on shared folders and mirrors, each deletes only what its own rule prunes") {
  const char* given = std::getenv("ETUDE_HISTORIES");
  etude::Rng rng(GENERATE_COPY(range(1, given != nullptr ? std::stoi(given) + 1 : 3)));
  const TempDir dir;
  const std::array<std::string, 4> places{"a", "b", "mirror", "spare"};
  for (std::int64_t id = 1; id <= 10; ++id) {
    if (const fs::path folder = dir / places.at(rng.integer(0, 1)); rng.integer(0, 4) == 0) {
      etude::detail::remove_path(folder);
      if (const fs::path other = dir / (folder.filename() == "a" ? "b" : "a"); fs::exists(other) && id % 2 == 0) {
        fs::copy(other, folder, fs::copy_options::recursive);
      }
    }
    std::map<std::string, std::set<Stored>> before;
    for (const std::string& place : places) {
      before[place] = stored_in(dir / place);
    }
    fs::path folder;
    play(rng, dir, id, folder);
    const std::set<Stored> own = stored_in(folder);
    for (const std::string& place : places) {
      const std::set<Stored> after = stored_in(dir / place);
      for (const Stored& gone : before[place]) {
        CAPTURE(id, place, gone.path, gone.score.value_or(-1));
        // The rule: it is an ancestor of the run's latest, and the run has one that is as good on the same validation.
        CHECK((after.contains(gone) || (std::ranges::any_of(own, [&](auto& kept) { return gone.leads_to(kept); }) &&
                                        std::ranges::any_of(own, [&](auto& kept) { return gone.matched_by(kept); }))));
      }
    }
  }
}

}  // namespace
}  // namespace testing
