// etude-asr with what a FunASR user brings: configs, manifests and dashboards.
#include <regex>

#include "etude/speech/audio.hpp"
#include "support/python.hpp"
#include "support/saving.hpp"
#include "support/tones.hpp"
#include "support/waiting.hpp"

namespace testing {
namespace {

TEST_CASE("the same utterances train identical weights in each form of manifest") {
  using etude::detail::concat;
  using nlohmann::json;
  const TempDir dir;
  tone_training(dir);
  std::map<std::string, std::string> files;
  std::vector<float> joined;
  for (const json& row : read_rows(dir / "train.jsonl")) {
    const std::string key = row["key"];
    const std::string text = row["target"];
    const std::vector<float> samples = etude::read_audio(dir / row["source"].get<std::string>(), 16000);
    const std::string path = write_audio(dir / "even" / (key + ".wav"), samples, 16000);
    const double start = static_cast<double>(joined.size()) / 16000;
    const double seconds = static_cast<double>(samples.size()) / 16000;
    joined.insert(joined.end(), samples.begin(), samples.end());
    const std::string line = json{{"key", key}, {"source", path}, {"target", text}}.dump() + "\n";
    files["funasr.jsonl"] += line;
    files[start < 10 ? "a.jsonl" : "b.jsonl"] += line;
    files["data.list"] += json{{"key", key}, {"wav", path}, {"txt", text}}.dump() + "\n";
    files["nemo.json"] +=
        json{{"audio_filepath", "long.wav"}, {"offset", start}, {"duration", seconds}, {"text", text}}.dump() + "\n";
    files["kaldi/text"] += concat(key, " ", text, "\n");
    files["kaldi/segments"] += concat(std::setprecision(12), key, " long ", start, " ", start + seconds, "\n");
    const json source{{"type", "file"}, {"channels", json::array({0})}, {"source", path}};
    files["cuts.jsonl"] += json{{"id", key},
                                {"start", 0},
                                {"duration", seconds},
                                {"channel", 0},
                                {"type", "MonoCut"},
                                {"recording", {{"sources", json::array({source})}}},
                                {"supervisions", json::array({{{"start", 0}, {"duration", seconds}, {"text", text}}})}}
                               .dump() +
                           "\n";
  }
  files["kaldi/wav.scp"] = "long " + write_audio(dir / "long.wav", joined, 16000).string() + "\n";
  files["list.txt"] = "a.jsonl\nb.jsonl\n";
  for (const auto& [name, content] : files) {
    dir.write(name, content);
  }
  output_of({"gzip", dir / "cuts.jsonl"});
  const auto train = [&](const std::string& manifest) {
    const fs::path out = dir / ("from " + manifest);
    output_of(tone_training(dir, {"++train_data_set_list=" + (dir / manifest).string(), "++output_dir=" + out.string(),
                                  "++train_conf.max_epoch=1"}));
    return weights_in(out / "model.pt");
  };
  const etude::NamedTensors truth = train("funasr.jsonl");
  for (const char* manifest : {"list.txt", "data.list", "nemo.json", "kaldi", "cuts.jsonl.gz"}) {
    CAPTURE(manifest);
    CHECK(gap(train(manifest), truth) == 0);
  }
  const std::string sliced =
      output_of(tone_training(dir, {"++train_data_set_list=" + (dir / "list.txt").string(),
                                    "++dataset_conf.data_split_num=2", "++train_conf.max_epoch=2"}));
  CHECK_THAT(sliced, ContainsSubstring("80 utterances"));
}

TEST_CASE("etude-asr takes FunASR's keys about the data, and walks the data in a dry run") {
  const TempDir dir;
  std::vector<std::string> command = tone_training(
      dir, {"++dataset_conf.buffer_size=9", "++dataset_conf.batch_sampler=EspnetStyleBatchSampler",
            "++dataset_conf.max_source_length=70", "++dataset_conf.num_shapes=2",
            "++dataset_conf.preprocessor_speech=SpeechPreprocessSpeedPerturb",
            "++dataset_conf.preprocessor_speech_conf.speed_perturb=[0.9, 1.1]", "++train_conf.max_epoch=1",
            "++graphed=true", "++profile={first_update: 2, updates: 1}", "--dry-run"});
  CHECK_THAT(output_of(command),
             ContainsSubstring("training: 20 utterances") && ContainsSubstring("20 longer than max_source_length 70") &&
                 ContainsSubstring("validation: 7 utterances") && ContainsSubstring("dataset_conf.buffer_size"));
  CHECK(!fs::exists(dir / "exp"));
  command.pop_back();
  output_of(command);
  CHECK(fs::exists(dir / "exp/trace.json"));
  CHECK_THAT(output_of({command[0], "train", "--config", dir / "exp/config.yaml"}), ContainsSubstring("resuming from"));
}

TEST_CASE("a config for one of FunASR's models is refused without an export, unless a stored run began with it") {
  const TempDir dir;
  std::vector<std::string> command = tone_training(dir, {"++train_conf.max_update=1", "++model=Paraformer",
                                                         "++model_conf.lsm_weight=0.1", "++decoder_conf.num_blocks=6"});
  const std::string export_command = "`etude-export funasr " + command[3] + " model.pt2`";
  CHECK_THAT(output_of(command, 2), ContainsSubstring(export_command));
  CHECK(!fs::exists(dir / "exp"));
  output_of(tone_training(dir, {"++train_conf.max_update=1"}));
  CHECK_THAT(output_of(command), ContainsSubstring(R"(warning: the config names the model "Paraformer")") &&
                                     ContainsSubstring(export_command) && ContainsSubstring("decoder_conf"));
  CHECK_THAT(read_file(dir / "exp/config.yaml"), !ContainsSubstring("Paraformer") && !ContainsSubstring("lsm_weight"));
  command.emplace_back("++encoder_conf.num_block=2");
  CHECK_THAT(output_of(command, 2), ContainsSubstring("did you mean 'num_blocks'?"));
}

TEST_CASE("etude-asr goes on without corrupt recordings when it is allowed to") {
  const TempDir dir;
  const std::vector<std::string> command =
      tone_training(dir, {"++train_conf.max_epoch=2", "++train_conf.max_unreadable=2"});
  fs::resize_file(dir / "audio/train4.wav", 3000);
  dir.write("audio/dev1.wav", "no sound");
  CHECK_THAT(output_of(command),
             ContainsSubstring("going on without 'train4'") && ContainsSubstring("going on without 'dev1'"));
  const auto summary = nlohmann::json::parse(read_file(dir / "exp/summary.json"));
  CHECK(summary["unreadable_utterances"] == 2);
  CHECK(summary["utterances"] == 78);
}

TEST_CASE("a wandb follower that fails is a warning, and its token is nowhere") {
  const TempDir dir;
  const std::string token = "0123456789abcdef0123456789abcdef01234567";
  const std::string program = GENERATE("false", "no-such-python");
  const std::string output = output_of(
      tone_training(dir, {"++train_conf.max_epoch=1", "++train_conf.use_wandb=true",
                          "++train_conf.wandb_python='" + program + "'", "++train_conf.wandb_token=" + token}));
  CHECK_THAT(output,
             ContainsSubstring("warning: ") && ContainsSubstring("Weights & Biases") && !ContainsSubstring(token));
  CHECK_THAT(read_file(dir / "exp/config.yaml"), ContainsSubstring("use_wandb") && !ContainsSubstring(token));
  CHECK_THAT(output_of(tone_training(dir, {"++train_conf.wandb_tokn=" + token}), 2), !ContainsSubstring(token));
}

TEST_CASE("the wandb follower is asked for the weights only with wandb_log_model") {
  const TempDir dir;
  const bool asked = GENERATE(false, true);
  output_of(
      tone_training(dir, {"++train_conf.max_epoch=1", "++train_conf.use_wandb=true", "++train_conf.wandb_python=echo",
                          asked ? "++train_conf.wandb_log_model=true" : "++seed=0"}));
  CHECK(read_file(dir / "exp/wandb/follower.log").ends_with(asked ? "/exp --log-model\n" : "/exp\n"));
}

TEST_CASE("a branch from an earlier checkpoint, or into a new folder, is a new run at Weights & Biases") {
  const TempDir dir;
  const auto id_after = [&](int epochs, const std::string& folder, const std::string& from) {
    output_of(tone_training(dir, {"++train_conf.max_epoch=" + std::to_string(epochs), "++train_conf.use_wandb=true",
                                  "++train_conf.wandb_python='true'", "++output_dir=" + (dir / folder).string(),
                                  "++train_conf.resume=" + from}));
    const std::string state = read_file(etude::inspect_checkpoints(dir / folder).back().path / "state.json");
    std::smatch id;
    REQUIRE(std::regex_search(state, id, std::regex(R"re("id": "(\w+)")re")));
    return id.str(1);
  };
  const std::string first = id_after(1, "exp", "true");
  const std::string early = etude::inspect_checkpoints(dir / "exp").back().path;
  CHECK(id_after(2, "exp", "true") == first);
  CHECK(id_after(3, "copy", dir / "exp") != first);
  const std::string branch = id_after(2, "exp", early);
  CHECK(branch != first);
  CHECK(id_after(3, "exp", early) == branch);
}

TEST_CASE("TensorBoard and wandb show a killed and resumed run on two ranks as one, and no secret gets out", "[peer]") {
  require_python("tensorboard wandb");
  const TempDir dir;
  const std::string token = "0123456789abcdef0123456789abcdef01234567";
  std::vector<std::string> command =
      tone_training(dir, {"--nproc", "2", "++train_conf.max_epoch=30", "++train_conf.log_interval=1",
                          "++train_conf.use_wandb=true", "++train_conf.wandb_log_model=true",
                          "++train_conf.wandb_python=" + python(), "++train_conf.wandb_token=" + token});
  const TempDir elsewhere;
  command[3] = elsewhere.write(
      "tones.yaml", std::regex_replace(read_file(command[3]), std::regex("max_epoch: 20"), "wandb_token: " + token));
  const std::vector<std::string> offline{
      "WANDB_MODE=offline", "WANDB_ERROR_REPORTING=false",    "HOME=" + dir.path().string(),
      "HF_TOKEN=" + token,  "AWS_SECRET_ACCESS_KEY=" + token, "RCLONE_S3_SECRET_ACCESS_KEY=" + token};
  {
    support::Process killed(command, offline);
    while (!killed.read_line().value().starts_with("train     9 ")) {
    }
    killed.read_line();
  }
  // The ranks die with their launcher, and then let go of the folder's lock.
  await_condition(
      [&] { return support::Process({"flock", "--nonblock", dir / "exp/checkpoints/.lock", "true"}).wait() == 0; });
  if (const std::string rclone = fs::path(ETUDE_RCLONE); !rclone.ends_with("NOTFOUND")) {
    command.insert(command.end(),
                   {"++train_conf.mirror.remote=" + (dir / "mirror").string(), "++train_conf.mirror.rclone=" + rclone});
  }
  support::Process resumed(command, offline);
  REQUIRE(resumed.wait() == 0);
  CHECK_THAT(resumed.output(),
             ContainsSubstring("resuming from") && !ContainsSubstring("Weights & Biases") && !ContainsSubstring(token));
  output_of({command[0], "report", dir / "exp", "-o", dir / "report.html"});

  const nlohmann::json found = run_peer("dashboards.py", "tensorboard wandb", {dir / "exp"});
  std::map<std::string, nlohmann::json> logged;
  for (const nlohmann::json& row : read_rows(dir / "exp/metrics.jsonl")) {
    if (row.contains("loss")) {
      logged[row["kind"]].push_back({row["updates"], static_cast<double>(row["loss"].get<float>())});
      logged["exact " + row["kind"].get<std::string>()].push_back({row["updates"], row["loss"]});
    }
  }
  CHECK(found["train"] == logged["train"]);
  CHECK(found["valid"] == logged["valid"]);
  const nlohmann::json& wandb = found["wandb"];
  CHECK(wandb["losses"] == logged["exact train"]);
  CHECK(wandb["ids"].get<std::set<std::string>>().size() == 1);
  CHECK_THAT(wandb["aliases"].dump(), ContainsSubstring("\"best\"") && ContainsSubstring("\"recommended\"") &&
                                          ContainsSubstring("\"epoch-30\""));
  CHECK_THAT(wandb["config"].dump(), ContainsSubstring("train_conf"));
  for (const auto& item : fs::recursive_directory_iterator(dir.path())) {
    CAPTURE(item.path());
    CHECK((!item.is_regular_file() || read_file(item.path()).find(token) == std::string::npos));
  }
}

}  // namespace
}  // namespace testing
