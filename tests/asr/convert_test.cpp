// `etude-asr convert` on a run of the tiny wav2vec2.
#include <torch/script.h>

#include "support/exported.hpp"
#include "support/saving.hpp"
#include "support/tones.hpp"

namespace testing {
namespace {

TEST_CASE("etude-asr converts a run into the file of the weights that it started from") {
  const TempDir dir;
  const fs::path exported = exported_fixture("wav2vec2.pt2");
  torch::manual_seed(0);
  const etude::NamedTensors start = snapshot(etude::load_exported(exported));
  torch::jit::Module served("Served");
  for (std::size_t i = 0; i < start.size(); ++i) {
    served.register_parameter(c10::str("w", i), start[i].second.add_(torch::randn_like(start[i].second), 0.1), false);
  }
  served.save(dir / "served.onnx");  // the content tells the format
  etude::save_pt(dir / "start.pt", start);
  write_audio(dir / "a.wav", tone(440, 16000, 0.5), 16000);
  const json config{{"exported_model", exported},
                    {"init_param", dir / "start.pt"},
                    {"output_dir", dir / "exp"},
                    {"train_data_set_list", dir.write("a.jsonl", R"({"source": "a.wav", "target": "AB"})")},
                    {"device", "cpu"},
                    {"dataset_conf", {{"batch_size", 1}}},
                    {"optim_conf", {{"lr", 0.01}}},
                    {"scheduler_conf", {{"warmup_steps", 1}}},
                    {"train_conf", {{"max_epoch", 1}}}};
  const std::string asr = ETUDE_PROGRAM_DIR "/etude-asr";
  output_of({asr, "train", "--config", dir.write("config.yaml", config.dump())});
  const auto convert = [&](std::vector<std::string> arguments, int status, const std::string& run = "exp") {
    arguments.insert(arguments.begin(), {asr, "convert", "--model-dir", dir / run, "--into", dir / "served.onnx"});
    return output_of(arguments, status);
  };

  CHECK_THAT(convert({"-o", dir / "tuned"}, 0), ContainsSubstring("lm_head.weight -> w"));
  const etude::WeightsFile trained(dir / "exp/model.pt");
  const torch::jit::Module tuned = torch::jit::load(dir / "tuned");
  for (std::size_t i = 0; i < start.size(); ++i) {
    CAPTURE(start[i].first);
    CHECK(tuned.attr(c10::str("w", i)).toTensor().equal(trained.read(start[i].first)));
  }
  CHECK(!trained.read("lm_head.weight").equal(etude::WeightsFile(dir / "start.pt").read("lm_head.weight")));

  fs::rename(dir / "start.pt", dir / "moved.pt");
  CHECK_THAT(convert({"-o", dir / "tuned"}, 2), ContainsSubstring("--init-param"));
  CHECK_THAT(convert({"--init-param", dir / "moved.pt", "-o", dir / "moved.pt"}, 2),
             ContainsSubstring("never written over"));
  ExportedCopy other(exported);
  other.raw.at("data/weights/" + other.weights()["lm_head.weight"]["path_name"].get<std::string>())[0] ^= 1;
  CHECK_THAT(convert({"--exported-model", other.write(), "-o", dir / "tuned"}, 2),
             ContainsSubstring("is not the export that the run"));
  dir.write("own/model.pt", "");
  CHECK_THAT(convert({"-o", dir / "tuned"}, 2, "own"), ContainsSubstring("etude-asr's own model"));
}

}  // namespace
}  // namespace testing
