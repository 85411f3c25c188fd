// `etude-asr train` with a `guard_data_set_list`.
#include "support/saving.hpp"
#include "support/tones.hpp"

namespace testing {
namespace {

TEST_CASE("etude-asr's guard watches its own set across a resume, and its transcripts are checked") {
  const TempDir dir;
  const std::string general = "++guard_data_set_list=" + write_tones(dir, "general", 3).string();
  // Training lowers the loss, which this guard takes for harm.
  const auto train = [&](const std::string& updates, const std::string& margin, int status = 0) {
    return output_of(tone_training(dir, {general, "++train_conf.guard.metric=loss", "++train_conf.guard.better=higher",
                                         "++train_conf.guard.margin=" + margin, "++train_conf.max_update=" + updates}),
                     status);
  };
  CHECK_THAT(train("3", "0"), ContainsSubstring("turned down the weights after update 3: guard/loss is"));
  CHECK(etude::recommended_weights(dir / "exp").filename() == "model.pt.initial");
  CHECK(!fs::exists(dir / "exp/model.pt.best"));
  const etude::Metrics scores = etude::list_checkpoints(dir / "exp").back().scores;
  CHECK(scores.at("loss") == scores.at("valid/loss"));
  CHECK(scores.at("loss") != scores.at("guard/loss"));

  // A checkpoint that was taken out of its folder has no starting weights to fall back on.
  fs::create_directories(dir / "taken/out");
  fs::copy(etude::list_checkpoints(dir / "exp").back().path, dir / "taken/out/checkpoint", fs::copy_options::recursive);
  CHECK_THAT(output_of(tone_training(dir, {general, "++train_conf.guard.metric=loss",
                                           "++train_conf.guard.better=higher", "++train_conf.max_update=4",
                                           "++train_conf.resume=" + (dir / "taken/out/checkpoint").string(),
                                           "++output_dir=" + (dir / "moved").string()}),
                       1),
             ContainsSubstring("has turned down all the weights"));

  CHECK_THAT(train("4", "1000"), !ContainsSubstring("has turned down"));
  CHECK(gap(weights_in(dir / "exp/model.pt.best"), weights_in(dir / "exp/model.pt")) == 0);
  CHECK_THAT(train("5", "0", 2), ContainsSubstring("new or stricter"));

  // No weights can do worse on text that the model cannot write.
  const fs::path foreign = dir.write("foreign.jsonl", R"({"source": "audio/dev2.wav", "target": "xyz"})");
  CHECK_THAT(output_of(tone_training(dir, {"++guard_data_set_list=" + foreign.string(), "++train_conf.max_update=1",
                                           "++output_dir=" + (dir / "new").string()}),
                       2),
             ContainsSubstring("foreign.jsonl") && ContainsSubstring("max_unknown_share"));
}

}  // namespace
}  // namespace testing
