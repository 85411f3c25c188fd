// etude-asr on shards and mixtures.
#include "support/corpora.hpp"

namespace testing {
namespace {

/// The utterances of a manifest in shards of ten, and their list.
fs::path sharded(const TempDir& dir, const std::string& name) {
  const etude::Manifest manifest = etude::read_manifest(dir / (name + ".jsonl"));
  std::vector<Members> shards((manifest.size() + 9) / 10);
  for (std::size_t i = 0; i < manifest.size(); ++i) {
    const etude::Utterance& u = manifest[i];
    shards[i / 10].emplace_back(u.key + ".txt", u.target);
    shards[i / 10].emplace_back(u.key + u.audio_path().extension().string(), read_file(u.audio_path()));
  }
  for (std::size_t i = 0; i < shards.size(); ++i) {
    write_tar(dir / c10::str(name, "-", i, ".tar"), shards[i]);
  }
  return dir / c10::str(name, "-{0..", shards.size() - 1, "}.tar");
}

TEST_CASE("etude-asr indexes, checks, trains on and decodes shards") {
  const TempDir dir;
  tone_training(dir);
  const std::string program = ETUDE_PROGRAM_DIR "/etude-asr";
  const std::string shards = sharded(dir, "train");
  const std::string dev = sharded(dir, "dev");
  CHECK_THAT(output_of({program, "index", shards}),
             ContainsSubstring("40 utterances") && ContainsSubstring(".etude-index/"));
  const auto command = [&](const std::string& more) {
    return tone_training(dir, {"++train_data_set_list=" + shards, "++valid_data_set_list=" + dev, more});
  };
  output_of(command("++train_conf.max_update=13"));
  CHECK_THAT(output_of(command("--nproc=1")), ContainsSubstring("after 13 updates"));
  const auto decoded = [&](const std::string& input) {
    return nlohmann::json::parse(
        output_of({program, "decode", "--json", "--model-dir", dir / "exp", "--lm", shards, input}));
  };
  CHECK(decoded(dev)["cer"] < 10);
  CHECK(decoded(dev) == decoded(dir / "dev.jsonl"));

  fs::copy_file(dir / "dev-0.tar", dir / "dev-1.tar");
  CHECK_THAT(output_of({program, "index", dir / "dev-{0..1}.tar"}), ContainsSubstring("dev6 is left out: "));
  CHECK_THAT(output_of({program, "decode", "--model-dir", dir / "exp", dir / "dev-{0..1}.tar"}),
             ContainsSubstring("dev6 is left out: "));

  fs::resize_file(dir / "train-2.tar", 100);
  CHECK_THAT(output_of({program, "index", shards}, 2), ContainsSubstring("train-2.tar is unreadable"));
  CHECK_THAT(output_of(command("--dry-run"), 2),
             ContainsSubstring("training: 30 utterances") && ContainsSubstring("train-2.tar is unreadable"));
}

TEST_CASE("etude-asr trains on a mixture from its config") {
  const TempDir dir;
  tone_training(dir);
  const auto command = [&](const std::string& weight, const std::string& more) {
    return tone_training(
        dir, {"++train_data_set_list=[{path: '" + sharded(dir, "train").string() +
                  "', name: big, weight: 3}, {path: " + (dir / "dev.jsonl").string() + ", " + weight + ": 1}]",
              "++dataset_conf.epoch_hours=0.004", "++train_conf.max_epoch=2", more});
  };
  CHECK_THAT(output_of(command("weight", "--nproc=2")),
             ContainsSubstring("'big'") && ContainsSubstring("75% of the mixture"));
  const nlohmann::json epoch = nlohmann::json::parse(read_file(dir / "exp/summary.json"))["train"];
  CHECK(epoch["hours/big"].get<double>() == Approx(0.003).margin(0.00025));
  CHECK(epoch["hours/dev.jsonl"].get<double>() == Approx(0.001).margin(0.00025));
  CHECK_THAT(output_of(command("weight", "--dry-run")), ContainsSubstring("training: 47 utterances"));
  CHECK_THAT(output_of(command("wieght", "--dry-run"), 2), ContainsSubstring("did you mean 'weight'"));
}

TEST_CASE("a run that began with its manifest in memory keeps its order, however large that is") {
  const TempDir dir;
  const auto weights = [&](const std::string& folder, const std::vector<std::string>& more) {
    std::vector<std::string> overrides{"++output_dir=" + (dir / folder).string(), "++train_conf.max_epoch=1"};
    overrides.insert(overrides.end(), more.begin(), more.end());
    output_of(tone_training(dir, overrides));
    return read_file(dir / folder / "model.pt");
  };
  const std::string truth = weights("whole", {});
  weights("stopped", {"++train_conf.max_update=3"});
  CHECK((weights("stopped", {"++dataset_conf.index_above_mb=0.001"}) == truth));
  CHECK(!fs::exists(dir / ".etude-index"));
  CHECK((weights("new", {"++dataset_conf.index_above_mb=0.001"}) != truth));
  CHECK(fs::exists(dir / ".etude-index"));
}

}  // namespace
}  // namespace testing
