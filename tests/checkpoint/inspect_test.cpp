// Reading a checkpoint's state, and telling beforehand where a run will resume.
#include "etude/testing/ranks.hpp"
#include "support/saving.hpp"

namespace testing {
namespace {

/// Leaves a checkpoint for each update, and gives their folders.
std::vector<fs::path> save_each_update(etude::CheckpointOptions saving, std::int64_t updates) {
  saving.save_interval = 1;
  saving.keep_latest = 9;
  SavingRig{.saving = saving}.fit(make_net(), {.max_update = updates}, noisy_loader(30));
  std::vector<fs::path> folders;
  for (const etude::CheckpointInfo& info : etude::list_checkpoints(saving.dir)) {
    folders.push_back(info.path);
  }
  return folders;
}

fs::path resume_point_of(const etude::CheckpointOptions& saving) {
  return etude::find_resume_point(saving, etude::World(torch::kCPU)).value_or(etude::CheckpointState{}).path;
}

TEST_CASE("a checkpoint's state is read without its tensors") {
  const TempDir dir;
  const fs::path checkpoint = save_each_update({.dir = dir.path()}, 1).back();
  fs::resize_file(checkpoint / "model.0.safetensors", 1);
  const etude::CheckpointState state = etude::read_checkpoint_state(checkpoint).value();
  CHECK(state.path == checkpoint);
  CHECK(state.states.at("Counter") == nlohmann::json{{"epochs_begun", 1}, {"lowest", kInf}});
  CHECK(!etude::read_checkpoint_state(dir.path()));
  CHECK(!etude::read_checkpoint_state(dir / "model.pt"));
  CHECK(!etude::read_checkpoint_state(dir / "absent"));
  fs::resize_file(checkpoint / "state.json", 1);
  CHECK_THAT(refusal_of([&] { etude::read_checkpoint_state(checkpoint); }), ContainsSubstring("state.json"));
}

TEST_CASE("the resume point is the checkpoint that fit goes on from, and finding it writes nothing") {
  const TempDir dir;
  const std::vector<fs::path> saved = save_each_update({.dir = dir / "run"}, 3);
  REQUIRE(saved.size() == 3);
  CHECK(resume_point_of({.dir = dir / "run"}) == saved[2]);
  CHECK(resume_point_of({.dir = dir / "run", .resume = false}).empty());
  CHECK(resume_point_of({.dir = dir / "run", .resume_from = saved[0].filename()}) == saved[0]);
  CHECK(resume_point_of({.dir = dir / "new"}).empty());
  CHECK(resume_point_of({.dir = dir / "new", .resume_from = saved[1]}) == saved[1]);
  CHECK(resume_point_of({.dir = dir / "new", .resume_from = dir / "run"}) == saved[2]);
  CHECK(!fs::exists(dir / "new"));

  const etude::CheckpointOptions branch{.dir = dir / "branch", .resume_from = saved[0]};
  const fs::path saved_since = save_each_update(branch, 2).back();
  CHECK(resume_point_of(branch) == saved_since);

  fs::resize_file(saved[2] / "state.json", 1);
  CHECK(resume_point_of({.dir = dir / "run"}) == saved[1]);
  CHECK(fs::exists(saved[2]));
}

TEST_CASE("finding the resume point refuses what fit refuses") {
  const TempDir dir;
  fs::remove(save_each_update({.dir = dir / "damaged"}, 1).back() / "manifest.json");
  for (const etude::CheckpointOptions& saving : std::vector<etude::CheckpointOptions>{
           {.dir = dir / "damaged"}, {.dir = dir / "new", .resume_from = dir / "damaged/model.pt"}}) {
    const std::string refusal = refusal_of([&] { resume_point_of(saving); });
    CHECK_THAT(refusal, ContainsSubstring("no checkpoint"));
    CHECK(refusal == refusal_of([&] { save_each_update(saving, 2); }));
  }
}

TEST_CASE("all ranks get rank 0's resume point, or its refusal") {
  const TempDir dir;
  const fs::path saved = save_each_update({.dir = dir / "run"}, 1).back();
  const auto find = [&](const etude::World& world) {
    const etude::CheckpointState state =
        etude::find_resume_point({.dir = dir / (world.rank() == 0 ? "run" : "unseen")}, world).value();
    return nlohmann::json{
        {"path", state.path.string()},
        {"lowest", state.states.at("Counter").at("lowest")},
        {"refusal", error_of([&] { etude::find_resume_point({.dir = dir / "new", .resume_from = "absent"}, world); })}};
  };
  for (const nlohmann::json& found : etude::testing::run_on_ranks(2, find)) {
    CHECK(found.at("path") == saved.string());
    CHECK(found.at("lowest") == kInf);
    CHECK_THAT(found.at("refusal").get<std::string>(), ContainsSubstring("absent is no checkpoint"));
  }
}

}  // namespace
}  // namespace testing
