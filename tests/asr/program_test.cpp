// etude-asr as its users run it.
#include "support/saving.hpp"
#include "support/tones.hpp"

namespace testing {
namespace {

const std::string kAsr = ETUDE_PROGRAM_DIR "/etude-asr";

TEST_CASE("etude-asr learns to read tones, and decodes manifests and recordings") {
  const TempDir dir;
  output_of(tone_training(dir));
  const auto summary = nlohmann::json::parse(read_file(dir / "exp/summary.json"));
  CHECK(summary["utterances"] == 800);

  const fs::path test = write_tones(dir, "test", 9);
  const auto result = nlohmann::json::parse(output_of({kAsr, "decode", "--model-dir", dir / "exp", "--json", test}));
  CHECK(result["cer"] < 5);
  CHECK(result["hypotheses"].size() == 9);
  CHECK(result["hypotheses"]["test1"] == read_rows(test)[1]["target"]);
  CHECK_THAT(output_of({kAsr, "decode", "--model-dir", dir / "exp", "--weights", "model.pt", dir / "audio/test1.wav"}),
             ContainsSubstring(read_rows(test)[1]["target"]) && !ContainsSubstring("CER"));

  const auto searched = [&](const std::string& bonus) {
    return nlohmann::json::parse(output_of({kAsr, "decode", "--model-dir", dir / "exp", "--json", "--lm",
                                            dir / "train.jsonl", "--token-bonus", bonus, test}))["cer"];
  };
  CHECK(searched("1") < 5);
  CHECK(searched("10") > 20);

  dir.write("broken.pt", "not weights");
  CHECK_THAT(output_of({kAsr, "decode", "--model-dir", dir / "exp", "--weights", dir / "broken.pt", test}, 2),
             ContainsSubstring("broken.pt"));
  CHECK_THAT(output_of({kAsr, "decode", "--model-dir", dir / "audio", test}, 2), ContainsSubstring("config.yaml"));
}

TEST_CASE("etude-asr's transducer learns to read tones, with the pruned loss and the exact one") {
  const TempDir dir;
  const std::string range = GENERATE("3", "0");
  output_of(tone_training(
      dir, {"++head=transducer", "++transducer_conf.joiner_size=24", "++model_conf.ctc_weight=0",
            "++train_conf.max_epoch=40", "++encoder_conf.dropout_rate=0", "++model_conf.prune_range=" + range}));
  const fs::path test = write_tones(dir, "test", 9);
  CHECK(nlohmann::json::parse(output_of({kAsr, "decode", "--model-dir", dir / "exp", "--json", test}))["cer"] < 10);
  CHECK_THAT(output_of({kAsr, "decode", "--model-dir", dir / "exp", "--lm", test, test}, 2),
             ContainsSubstring("this is a transducer"));
  CHECK_THAT(output_of(tone_training(dir, {"++transducer_conf.joiner_size=24"}), 2),
             ContainsSubstring("add `head: transducer`"));
}

TEST_CASE("etude-asr's saved config reproduces its run, with or without the feature cache") {
  const TempDir dir;
  output_of(tone_training(dir, {"++train_conf.max_update=7", "++seed=4", "++train_conf.use_bf16=true"}));
  output_of({kAsr, "train", "--config", dir / "exp/config.yaml", "++output_dir=" + (dir / "again").string(),
             "++dataset_conf.feature_cache_gb=0", "++dataset_conf.num_workers=0"});
  const auto loss = [&](const std::string& run) {
    return nlohmann::json::parse(read_file(dir / run / "summary.json")).at("valid").at("loss");
  };
  CHECK(loss("exp") == loss("again"));
}

TEST_CASE("etude-asr runs on the kernels unless told not to, says what they fuse, and keeps a run's setting") {
  const TempDir dir;
  const auto train = [&](const std::string& folder, int updates, const std::string& change) {
    return output_of(tone_training(dir, {"++output_dir=" + (dir / folder).string(), "++encoder_conf.dropout_rate=0",
                                         c10::str("++train_conf.max_update=", updates), change}));
  };
  const auto loss = [&](const std::string& run) {
    return nlohmann::json::parse(read_file(dir / run / "summary.json")).at("valid").at("loss").get<double>();
  };
  CHECK_THAT(train("on", 4, "++seed=0"), ContainsSubstring("\nkernels  etude's") && ContainsSubstring("1 subsampling"));
  CHECK_THAT(train("off", 2, "++train_conf.kernels=false"), !ContainsSubstring("\nkernels  "));
  CHECK_THAT(train("off", 4, "++seed=0"),
             !ContainsSubstring("\nkernels  ") && ContainsSubstring("this run began without"));
  CHECK(loss("on") == Approx(loss("off")).epsilon(1e-3));
}

TEST_CASE("etude-asr refuses bad input before it trains, with status 2") {
  const TempDir dir;
  const auto refusal = [&](const std::string& change) {
    const std::string output = output_of(tone_training(dir, {change}), 2);
    CHECK(!fs::exists(dir / "exp"));
    return output;
  };
  CHECK_THAT(refusal("++train_conf.max_epochs=3"), ContainsSubstring("did you mean 'max_epoch'?"));
  CHECK_THAT(refusal("++encoder_conf.output_size=25"), ContainsSubstring("multiple of attention_heads"));
  CHECK_THAT(refusal("++device=gpu"), ContainsSubstring("cpu, cuda"));
  CHECK_THAT(refusal("++dataset_conf.batch_size=5"), ContainsSubstring("left 40 utterances out"));
  CHECK_THAT(refusal("++valid_data_set_list=" + dir.write("empty.jsonl", "").string()),
             ContainsSubstring("no utterances"));
  fs::resize_file(dir / "audio/train4.wav", 3000);
  CHECK_THAT(refusal("++seed=0"), ContainsSubstring("train.jsonl:5: ") && ContainsSubstring("ends before"));
  fs::remove(dir / "audio/dev1.wav");
  CHECK_THAT(refusal("++seed=0"), ContainsSubstring("dev.jsonl:2: ") && ContainsSubstring("no such file"));
  CHECK_THAT(output_of({kAsr, "train"}, 2), ContainsSubstring("--config"));
}

TEST_CASE("etude-asr reports a recording that is too short for its transcript") {
  const TempDir dir;
  const std::vector<std::string> command = tone_training(dir, {"++train_conf.max_epoch=1"});
  write_audio(dir / "audio/train1.wav", tone(400, 16000, 0.01), 16000);
  write_audio(dir / "audio/dev1.wav", {}, 16000);
  CHECK_THAT(output_of(command), ContainsSubstring("(too short for its transcript): train1") &&
                                     ContainsSubstring("(too short for its transcript): dev1"));
  const auto summary = nlohmann::json::parse(read_file(dir / "exp/summary.json"));
  CHECK(summary["utterances"] == 39);
  CHECK(summary["rejected_utterances"] == 2);
  CHECK(summary["valid"]["utterances"] == 6);
}

TEST_CASE("etude-asr saves on a signal, exits with 75, and goes on as if nothing had happened") {
  const TempDir dir;
  const std::string epochs = "++train_conf.max_epoch=8";
  output_of(tone_training(dir, {epochs, "++output_dir=" + (dir / "unbroken").string()}));
  for (const int signal : {SIGTERM, SIGINT, SIGUSR1}) {
    support::Process process(tone_training(dir, {epochs}));
    while (!process.read_line().value().starts_with("devices ")) {
    }
    process.signal(signal);
    CHECK(process.wait() == 75);
    CHECK(nlohmann::json::parse(read_file(dir / "exp/summary.json"))["status"] == "preempted");
  }
  CHECK_THAT(output_of(tone_training(dir, {epochs, "++encoder_conf.attention_heads=3"}), 2),
             ContainsSubstring("encoder_conf.attention_heads was 2 and is 3"));
  CHECK_THAT(output_of(tone_training(dir, {epochs})), ContainsSubstring("resuming from"));
  check_same_run(dir / "exp", dir / "unbroken");
  CHECK(gap(weights_in(dir / "exp/model.pt.avg8"), weights_in(dir / "unbroken/model.pt.avg8")) == 0);
}

TEST_CASE("etude-asr inspects a run, and fine-tunes from it") {
  const TempDir dir;
  output_of(tone_training(dir, {"++train_conf.max_epoch=2"}));
  CHECK_THAT(output_of({kAsr, "inspect", dir / "exp"}),
             ContainsSubstring("ok  2 epochs") && ContainsSubstring("best by cer"));
  const std::string tuned = "++output_dir=" + (dir / "tuned").string();
  CHECK_THAT(output_of(tone_training(dir, {tuned, "++init_param=nowhere.pt"}), 2), ContainsSubstring("nowhere.pt"));
  CHECK_THAT(output_of(tone_training(dir, {tuned, "++train_conf.max_epoch=1", "++init_param=" + (dir / "exp").string(),
                                           "++excludes=head", "++freeze_param=subsampling"})),
             ContainsSubstring("2 excluded: head.weight") && ContainsSubstring("it trains 7,942 parameters"));
  const auto weight = [&](const std::string& run, const std::string& name) {
    return etude::WeightsFile(dir / run / (run == "exp" ? "model.pt.recommended" : "model.pt")).read(name);
  };
  CHECK(weight("tuned", "subsampling.out.weight").equal(weight("exp", "subsampling.out.weight")));
  CHECK(!weight("tuned", "blocks.0.norm.weight").equal(weight("exp", "blocks.0.norm.weight")));

  fs::resize_file(etude::inspect_checkpoints(dir / "exp").at(0).path / "optimizer.0.safetensors", 100);
  const auto listed = nlohmann::json::parse(output_of({kAsr, "inspect", "--json", dir / "exp"}, 1));
  CHECK(listed.at(0)["whole"] == false);
  CHECK(listed.at(1)["scores"].contains("cer"));
  CHECK_THAT(output_of({kAsr, "inspect", dir / "audio"}, 2), ContainsSubstring("no checkpoints"));
}

TEST_CASE("etude-asr keeps old weights usable when it starts afresh, and loads no head of another alphabet") {
  const TempDir dir;
  const std::string brief = "++train_conf.max_update=2";
  output_of(tone_training(dir, {brief}));
  const auto decode = [&](const std::string& weights) {
    const std::string output =
        output_of({kAsr, "decode", "--model-dir", dir / "exp", "--weights", weights, dir / "dev.jsonl"});
    return output.substr(output.find('\n'));  // the first line names the weights
  };
  const std::string before = decode("model.pt");
  std::string rows = read_file(dir / "train.jsonl");
  for (std::size_t at = 0; (at = rows.find("語", at)) != std::string::npos;) {
    rows.replace(at, 3, "z");
  }
  const std::string other = "++train_data_set_list=" + dir.write("other.jsonl", rows).string();
  const std::vector<std::string> tuning{brief, other, "++output_dir=" + (dir / "tuned").string(),
                                        "++init_param=" + (dir / "exp/model.pt").string()};
  CHECK_THAT(output_of(tone_training(dir, tuning), 2),
             ContainsSubstring("other characters") && ContainsSubstring("++excludes=head"));
  std::vector<std::string> as_advised = tone_training(dir, tuning);
  as_advised.emplace_back("++excludes=head");
  output_of(as_advised);

  output_of(tone_training(dir, {brief, other, "++train_conf.resume=false", "++encoder_conf.output_size=16"}));
  CHECK(decode("model.pt.1") == before);
  const std::string checkpoint = dir / "exp/checkpoints/000001-update-2.set-aside";
  CHECK(decode(checkpoint) == before);
  const std::vector<std::string> from_it{brief, "++output_dir=" + (dir / "again").string(),
                                         "++init_param=" + checkpoint};
  std::vector<std::string> on_other_letters = tone_training(dir, from_it);
  on_other_letters.push_back(other);
  CHECK_THAT(output_of(on_other_letters, 2), ContainsSubstring("other characters"));
  output_of(tone_training(dir, from_it));
}

TEST_CASE("etude-asr trains alike on several ranks, under each policy, and reports once") {
  const TempDir dir;
  const fs::path zero = dir.write(
      "zero.json", R"({"zero_optimization": {"stage": 1}, "gradient_accumulation_steps": 1, "gradient_clipping": 10})");
  const auto train = [&](const std::string& run, std::vector<std::string> changes) {
    changes.insert(changes.end(), {"++output_dir=" + (dir / run).string(), "++train_conf.max_epoch=2", "++optim=sgd"});
    const std::string output = output_of(tone_training(dir, changes));
    CHECK(output.find("finished after") == output.rfind("finished after"));
    return etude::WeightsFile(dir / run / "model.pt").read("subsampling.out.weight");
  };
  const Tensor truth = train("one", {"++train_conf.accum_grad=2"});
  CHECK(train("ddp", {"--nproc", "2"}).allclose(truth, 0, 1e-5));
  CHECK(train("fsdp", {"--nproc", "2", "++use_fsdp=true", "++recompute=true", "++parallel_conf.units.types=Block"})
            .allclose(truth, 0, 1e-5));
  CHECK(train("zero", {"--nproc", "2", "++train_conf.use_deepspeed=true", "++deepspeed_config=" + zero.string()})
            .allclose(truth, 0, 1e-5));

  support::Process job(tone_training(dir, {"--nproc", "2"}));
  while (!job.read_line().value().starts_with("devices  2 x cpu")) {
  }
  job.signal(SIGTERM);
  CHECK(job.wait() == 75);
  fs::remove(dir / "audio/dev1.wav");
  CHECK_THAT(output_of(tone_training(dir, {"--nproc", "2"}), 2), ContainsSubstring("dev.jsonl:2: "));
}

TEST_CASE("etude-asr prepares a corpus in AN4's layout") {
  const TempDir dir;
  dir.write("an4/etc/an4_train.fileids", "z/c\r\ny/b\r\ny/a\r\n");
  dir.write("an4/etc/an4_train.transcription", "<s> NO </s> (c)\n<s> YES  SIR </s> (a)\n<s> GO </s> (b)\n");
  dir.write("an4/etc/an4_test.fileids", "t\n");
  dir.write("an4/etc/an4_test.transcription", "STOP (t)\n");
  for (const std::string file : {"wav/z/c.wav", "flac/y/b.flac", "wav/y/a.wav", "wav/t.wav"}) {
    write_audio(dir / "an4" / file, tone(300, 16000, 0.5), 16000);
  }
  const std::vector<std::string> command{kAsr, "prepare", "an4", dir / "an4", dir / "out"};
  output_of(command);
  CHECK(read_rows(dir / "out/dev.jsonl") == std::vector<nlohmann::json>{{{"key", "a"},
                                                                         {"source", dir / "an4/wav/y/a.wav"},
                                                                         {"source_len", 50},
                                                                         {"target", "YES SIR"},
                                                                         {"target_len", 7}}});
  CHECK(read_rows(dir / "out/train.jsonl").size() == 2);
  CHECK(read_rows(dir / "out/test.jsonl").at(0)["target"] == "STOP");
  dir.write("an4/etc/an4_test.fileids", "t\nu\n");
  CHECK_THAT(output_of(command, 2), ContainsSubstring("an4_test.fileids:2: u has no transcript"));
}

}  // namespace
}  // namespace testing
