// What etude-asr checks before its first update, and what a resume may change.
#include "etude/config/training_config.hpp"
#include "etude/config/yaml.hpp"
#include "support/saving.hpp"
#include "support/tones.hpp"

namespace testing {
namespace {

std::string path_override(const std::string& key, const fs::path& path) { return "++" + key + "=" + path.string(); }

/// A copy of a manifest in which so many of the first transcripts are in capitals, which no token has.
fs::path in_capitals(const TempDir& dir, const std::string& manifest, int count) {
  std::string rows;
  for (nlohmann::json row : read_rows(dir / manifest)) {
    row["target"] = count-- > 0 ? nlohmann::json("AB C") : row["target"];
    rows += row.dump() + "\n";
  }
  return dir.write("capitals " + manifest, rows);
}

TEST_CASE("an init_param that would leave parameters random is refused, unless the user has said so") {
  const TempDir dir;
  output_of(tone_training(dir, {"++train_conf.max_update=1"}));
  const auto tune = [&](std::vector<std::string> changes, int status) {
    changes.insert(changes.end(), {"++train_conf.max_update=1", path_override("init_param", dir / "exp/model.pt"),
                                   path_override("output_dir", dir / "tuned"), "++train_conf.resume=false"});
    return output_of(tone_training(dir, changes), status);
  };
  CHECK_THAT(tune({"++encoder_conf.output_size=16"}, 2), ContainsSubstring("does not fit the model"));
  CHECK_THAT(tune({"++encoder_conf.num_blocks=2", "--dry-run"}, 2),
             ContainsSubstring("would stay random: blocks.1.") && ContainsSubstring("excludes"));
  CHECK_THAT(tune({"++encoder_conf.attention_heads=3"}, 2),
             ContainsSubstring("encoder_conf.attention_heads was 2 and is 3"));
  const std::string on_ranks = tune({"++encoder_conf.num_blocks=2", "--nproc", "2"}, 2);
  CHECK_THAT(on_ranks, ContainsSubstring("would stay random"));
  CHECK(on_ranks.find("etude-asr: ") == on_ranks.rfind("etude-asr: "));
  CHECK(!fs::exists(dir / "tuned"));
  tune({"++encoder_conf.num_blocks=2", "++excludes=blocks.1"}, 0);
  CHECK_THAT(tune({"++encoder_conf.output_size=16", "++ignore_init_mismatch=true"}, 0),
             ContainsSubstring("mis-shaped"));
}

TEST_CASE("validation transcripts that the model cannot spell are refused, and a few are only counted") {
  const TempDir dir;
  tone_training(dir);
  const auto dry_run = [&](int count, const std::string& change, int status) {
    const std::string valid = path_override("valid_data_set_list", in_capitals(dir, "dev.jsonl", count));
    return output_of(tone_training(dir, {valid, change, "--dry-run"}), status);
  };
  CHECK_THAT(dry_run(7, "++seed=0", 2), ContainsSubstring("21 of the transcripts' 28 tokens are unknown") &&
                                            ContainsSubstring("dataset_conf.max_unknown_share to 0.75"));
  dry_run(7, "++dataset_conf.max_unknown_share=0.75", 0);
  CHECK_THAT(dry_run(1, "++seed=0", 0), ContainsSubstring(": 3 of the transcripts' "));
}

TEST_CASE("a resume refuses other starting weights, and keeps a copy of a config that was edited") {
  const TempDir dir;
  const std::string brief = "++train_conf.max_update=1";
  output_of(tone_training(dir, {brief, path_override("output_dir", dir / "base")}));
  output_of(tone_training(dir, {brief, path_override("init_param", dir / "base/model.pt")}));
  CHECK_THAT(output_of(tone_training(dir, {brief, path_override("init_param", dir / "base/model.pt.avg1")}), 2),
             ContainsSubstring("the run began with the init_param " + (dir / "base/model.pt").string()));
  CHECK(etude::load_yaml(dir / "exp/config.yaml").values.at("init_param") == (dir / "base/model.pt").string());

  const std::string edited = "# my notes\n" + read_file(dir / "exp/config.yaml");
  dir.write("exp/config.yaml", edited);
  CHECK_THAT(output_of(tone_training(dir, {brief, path_override("init_param", dir / "base/./model.pt")})),
             ContainsSubstring("resuming from"));
  CHECK(read_file(dir / "exp/config.yaml.old1") == edited);
}

/// The rate of each update of a run under this config.
std::vector<double> rates_under(const nlohmann::json& values, std::int64_t updates, const fs::path& folder) {
  etude::TrainingConfig config({.values = values});
  std::vector<double> rates;
  etude::Trainer{std::make_shared<Dial>(),
                 etude::Sgd{{.lr = 1}},
                 std::move(config.scheduler),
                 on_cpu(),
                 etude::CheckpointPolicy{{.dir = folder}},
                 AfterUpdate{[&](etude::Run& run) { rates.push_back(run.rate()); }}}
      .fit(std::vector<Reading>(10), {.max_epoch = updates / 10});
  return rates;
}

TEST_CASE("a warm-up that the config does not give takes a tenth of the run, and a resume keeps it") {
  const TempDir dir;
  nlohmann::json config{{"dataset_conf", {{"batch_size", 1}}}};
  std::vector<double> rates = rates_under(config, 40, dir / "a");
  std::ranges::copy(rates_under(config, 60, dir / "a"), std::back_inserter(rates));
  REQUIRE(rates.size() == 60);
  for (std::size_t i = 0; i < rates.size(); ++i) {
    const double share = static_cast<double>(i + 1) / 4;
    CHECK(rates[i] == Approx(std::min(share, 1 / std::sqrt(share))));
  }
  config["scheduler_conf"]["warmup_steps"] = 25000;
  CHECK(rates_under(config, 10, dir / "b").back() == Approx(10 / 25000.0));

  config["scheduler"] = "custom_lambdalr";
  config["scheduler_conf"].update({{"total_steps", 50000}, {"fit_to_run", true}});
  rates = rates_under(config, 40, dir / "c");
  CHECK(std::ranges::max(rates) > 0.95);
  CHECK(rates.back() > 0);
}

TEST_CASE("a run that ends early in the warm-up that the user gave says so") {
  const TempDir dir;
  CHECK_THAT(output_of(tone_training(dir, {"++train_conf.max_update=2", "++scheduler_conf.warmup_steps=25000"})),
             ContainsSubstring("warning: the warm-up ends at update 25000, and the run at about update 2"));
}

}  // namespace
}  // namespace testing
