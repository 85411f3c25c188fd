// What etude-asr takes from an exported file, and what it keeps out of a run's folder.
#include "asr/exported/recipe.hpp"
#include "etude/config/yaml.hpp"
#include "etude/speech/detail/decoding_record.hpp"
#include "support/exported.hpp"
#include "support/saving.hpp"
#include "support/tones.hpp"

namespace testing {
namespace {

constexpr const char* kHush = "hush0123456789";

/// fixtures/terms.pt2 as a FunASR model, with the whole config that its author has trained with.
struct AuthoredModel {
  explicit AuthoredModel(const TempDir& folder) : dir(folder), data(write_tones(folder, "train", 4)) {
    copy.raw["extra/files/tokens.txt"] = "<blank>\na\né\n語\n<unk>\n";
    json& recipe = copy.parsed.at("extra/etude.json")["recipe"];
    recipe = json::parse(R"({"family": "funasr", "model": "Conformer", "vocab_size": 5, "input_size": 20,
        "files": {"tokenizer_conf.token_list": "tokens.txt"},
        "config": {"model": "Conformer", "model_conf": {"lsm_weight": 0.1}, "frontend": "WavFrontend",
                   "frontend_conf": {"n_mels": 20, "dither": 0, "upsacle_samples": false}, "tokenizer": "CharTokenizer",
                   "tokenizer_conf": {"token_list": "/absent/tokens.txt", "split_with_space": true},
                   "optim": "sgd", "optim_conf": {"lr": 0.1}, "scheduler": "constant",
                   "dataset_conf": {"batch_size": 4, "shuffle": false}, "train_conf": {"max_epoch": 1}}})");
  }

  json& config() { return copy.parsed.at("extra/etude.json")["recipe"]["config"]; }

  std::string train(const std::string& run, const std::vector<std::string>& overrides = {}, int status = 0) const {
    const json own{{"exported_model", copy.write()}, {"train_data_set_list", data}, {"output_dir", dir / run}};
    std::vector<std::string> command{(ETUDE_PROGRAM_DIR "/etude-asr"),  "train",        "--config",
                                     dir.write("own.yaml", own.dump()), "++device=cpu", "++ncpu=1"};
    command.insert(command.end(), overrides.begin(), overrides.end());
    return output_of(command, status);
  }

  const TempDir& dir;
  fs::path data;
  ExportedCopy copy{exported_fixture("terms.pt2")};
};

void check_no_file_has(const fs::path& folder, const std::string& text) {
  for (const auto& item : fs::recursive_directory_iterator(folder)) {
    CAPTURE(item.path());
    CHECK((!item.is_regular_file() || read_file(item.path()).find(text) == std::string::npos));
  }
}

TEST_CASE("a run inherits the training from an exported file, but no program, account, reporter, mirror or path") {
  const TempDir dir;
  AuthoredModel model(dir);
  const fs::path theirs = dir / "theirs";
  const fs::path program = dir.write("theirs.sh", "#!/bin/sh\nmkdir -p '" + theirs.string() + "'\n");
  fs::permissions(program, fs::perms::owner_all);
  model.config().update(
      {{"valid_data_set_list", theirs},
       {"profile", {{"path", theirs}, {"first_update", 1}}},
       {"use_deepspeed", true},
       {"deepspeed_config", theirs},
       {"trust_remote_code", true},
       {"remote_code", program},
       {"vad_model", "theirs"},
       {"use_wandb", true},
       {"model_conf", {{"hf_token", kHush}}},
       {"tokenizer_conf", {{"non_linguistic_symbols", dir.write("private", kHush)}}},
       {"dataset_conf", {{"index_dir", theirs}, {"index_above_mb", 0}, {"noise_list", theirs}, {"rir_list", theirs}}},
       {"train_conf",
        {{"use_wandb", true},
         {"wandb_python", program},
         {"wandb_follower", program},
         {"wandb_team", "theirs"},
         {"wandb_token", kHush},
         {"wandb_log_model", true},
         {"output_dir", theirs},
         {"resume", theirs},
         {"use_tensorboard", false},
         {"max_epoch", 2},
         {"mirror", {{"remote", theirs}, {"rclone", program}}}}}},
      /*merge_objects=*/true);
  CHECK_THAT(model.train("exp"), !ContainsSubstring(kHush));
  CHECK(!fs::exists(theirs));
  check_no_file_has(dir / "exp", kHush);
  const json saved = etude::load_yaml(dir / "exp/config.yaml").values;
  CHECK(saved.at("train_conf") == json{{"max_epoch", 2}});
  CHECK_THAT(saved.dump(), !ContainsSubstring("theirs") && !ContainsSubstring("remote_code"));
  CHECK(json::parse(read_file(dir / "exp/summary.json")).at("updates") == 2);

  model.config()["optim_conf"]["lr"] = "${private}";
  CHECK_THAT(model.train("other", {std::string("++private=") + kHush}, 2),
             ContainsSubstring("has a ${...} in optim_conf") && !ContainsSubstring(kHush));
}

TEST_CASE("a run inherits no filter, no leave to skip weights, and no options of a part that it has replaced") {
  const TempDir dir;
  AuthoredModel model(dir);
  model.config().update({{"ignore_init_mismatch", true},
                         {"scheduler", "warmuplr"},
                         {"scheduler_conf", {{"warmup_steps", 30000}}},
                         {"optim_conf", {{"momentum", 0.5}}},
                         {"dataset_conf", {{"max_source_length", 70}, {"min_target_length", 4}}}},
                        /*merge_objects=*/true);
  const asr::ExportedModel exported(model.copy.write());
  const auto resolved = [&](json given, asr::Inheritance rules = asr::Inheritance::present) {
    given["train_data_set_list"] = model.data;
    return asr::ExportedRecipe({given}, exported, 0, rules).resolved;
  };
  const json plain = resolved(json::object());
  CHECK(!plain.contains("ignore_init_mismatch"));
  CHECK(plain.at("dataset_conf") == json{{"batch_size", 4}, {"shuffle", false}});
  CHECK(plain.at("scheduler_conf") == json{{"warmup_steps", 30000}, {"fit_to_run", true}});
  CHECK(resolved({{"scheduler_conf", {{"warmup_steps", 7}}}}).at("scheduler_conf") == json{{"warmup_steps", 7}});
  CHECK(resolved({{"optim", "sgd"}}).at("optim_conf").at("momentum") == 0.5);
  const json replaced = resolved({{"optim", "adamw"}, {"scheduler", "constant"}});
  CHECK((!replaced.contains("optim_conf") && !replaced.contains("scheduler_conf")));
  const json stored = resolved(json::object(), asr::Inheritance::released);
  CHECK(stored.at("dataset_conf").at("max_source_length") == 70);
  CHECK(stored.at("scheduler_conf") == json{{"warmup_steps", 30000}});
}

TEST_CASE("the folder of a model whose sos and eos have moved with their tokens has their new ids") {
  const TempDir dir;
  AuthoredModel model(dir);
  model.copy.parsed.at("extra/etude.json")["recipe"]["moved_ids"] = {{"eos", 3}};
  model.train("exp");
  CHECK(etude::load_yaml(dir / "exp/config.yaml").values.at("eos") == 3);
}

TEST_CASE("a run inherits no class that FunASR would run code for") {
  const TempDir dir;
  for (const char* place : {"/model", "/config/encoder", "/config/model_conf/decoder"}) {
    CAPTURE(place);
    AuthoredModel model(dir);
    model.copy.parsed.at("extra/etude.json")["recipe"][json::json_pointer(place)] = "Emotion2vec";
    CHECK_THAT(model.train("exp", {}, 2), ContainsSubstring("\"Emotion2vec\"") && ContainsSubstring("is no class"));
  }
  CHECK(!fs::exists(dir / "exp"));
}

TEST_CASE("a packed config of Hugging Face's loses its code and its secrets, or is refused") {
  const TempDir dir;
  AuthoredModel model(dir);
  model.copy.parsed.at("extra/etude.json")["recipe"]["family"] = "wav2vec2";
  const auto written = [&](const std::string& note) {
    model.copy.raw["extra/files/config.json"] = R"({"auto_map": {}, "hf_token": "a", "note": )" + note + "}";
    return json::parse(asr::hugging_face_files(asr::ExportedModel(model.copy.write())).at("config.json"));
  };
  CHECK(written("1") == json{{"note", 1}});
  CHECK_THAT(refusal_of([&] { written("NaN"); }), ContainsSubstring("config.json that is not a JSON object"));
}

TEST_CASE("a run saves only the keys that etude or FunASR reads, less their secrets") {
  const TempDir dir;
  const AuthoredModel model(dir);
  std::vector<std::string> overrides{"++beam_size=3"};
  for (const char* key :
       {"HF_TOKEN", "WANDB_API_KEY", "token", "aws_session_token", "private_key", "unheard_of", "dataset_conf.login",
        "frontend_conf.login", "tokenizer_conf.hubToken", "cloud.a.b", "train_conf.wandb_token"}) {
    overrides.push_back(c10::str("++", key, "=", kHush));
  }
  CHECK_THAT(model.train("exp", overrides), !ContainsSubstring(kHush));
  check_no_file_has(dir / "exp", kHush);
  const json saved = etude::load_yaml(dir / "exp/config.yaml").values;
  CHECK(saved.at("beam_size") == 3);
  CHECK(saved.at("tokenizer_conf") == json{{"split_with_space", true}});
  CHECK_THAT(output_of({(ETUDE_PROGRAM_DIR "/etude-asr"), "train", "--config", dir / "exp/config.yaml"}),
             ContainsSubstring("resuming from"));
}

TEST_CASE("a run does not save a text of the model's sections that its export has found unread") {
  const TempDir dir;
  AuthoredModel model(dir);
  model.copy.parsed.at("extra/etude.json")["recipe"]["unread_keys"] = {"model_conf.hf_key", "train_conf.max_epoch"};
  model.train("exp", {"++model=Conformer", "++model_conf.lsm_weight=0.1", std::string("++model_conf.hf_key=") + kHush,
                      "++frontend=WavFrontend", "++frontend_conf.n_mels=20", "++tokenizer=CharTokenizer",
                      "++dataset_conf.batch_size=4", "++train_conf.max_epoch=2"});
  check_no_file_has(dir / "exp", kHush);
  CHECK(json::parse(read_file(dir / "exp/summary.json")).at("updates") == 2);
}

TEST_CASE("training transcripts in another case than the model's tokens are refused") {
  const TempDir dir;
  AuthoredModel model(dir);
  std::string rows;
  for (json row : read_rows(model.data)) {
    row["target"] = "AÉa";
    rows += row.dump() + "\n";
  }
  model.data = dir.write("capitals.jsonl", rows);
  CHECK_THAT(model.train("exp", {}, 2), ContainsSubstring("8 of the transcripts' 12 tokens are unknown") &&
                                            ContainsSubstring("dataset_conf.max_unknown_share to 0.67"));
  CHECK(!fs::exists(dir / "exp"));
  CHECK_THAT(model.train("exp", {"++dataset_conf.max_unknown_share=0.67"}), ContainsSubstring("warning: "));
}

TEST_CASE("no refusal of etude-asr quotes a secret") {
  const TempDir dir;
  const AuthoredModel model(dir);
  for (std::string argument :
       {"++train_conf={wandb_token: @, max_epoc: 1}", "++train_conf={wandb_token: @", "++train_conf=[{wandb_token: @}]",
        "++train_conf.wandb_token:@", "++train_conf.wanb_tokn=@", "train_conf.HF_TOKEN=@", "--wandb-token=@",
        "++train_data_set_list=[{path: a, token: @}]"}) {
    CAPTURE(argument);
    argument.replace(argument.find('@'), 1, kHush);
    CHECK_THAT(model.train("exp", {argument}, 2), !ContainsSubstring(kHush));
  }
  CHECK_THAT(model.train("exp", {std::string("++hub.password=") + kHush, "++optim=in ${hub}"}, 2),
             ContainsSubstring("optim cannot be") && !ContainsSubstring(kHush));
}

TEST_CASE("a record of decoding whose tokens the model lacks is refused, with the file and the key") {
  const TempDir dir;
  AuthoredModel model(dir);
  for (const auto& [key, value] :
       {std::pair<std::string, json>{"start_ids", json::array({5})}, {"start_ids", json::array()}, {"end_id", -1}}) {
    json& decoding = model.copy.parsed.at("extra/etude.json")["decoding"];
    decoding = {{"kind", "autoregressive"}, {"start_ids", json::array({1})}, {"end_id", 2}};
    decoding[key] = value;
    const fs::path path = model.copy.write();
    CHECK_THAT(refusal_of([&] { return etude::detail::DecodingRecord(etude::load_exported(path)).kind; }),
               ContainsSubstring(path.string()) && ContainsSubstring("decoding." + key));
  }
}

TEST_CASE("etude-asr makes the same update from an exported model's batches, joined or split") {
  const TempDir dir;
  AuthoredModel model(dir);
  model.train("joined");
  const std::vector<std::string> split{"++dataset_conf.batch_size=1", "++train_conf.accum_grad=4"};
  CHECK_THAT(model.train("split", split), !ContainsSubstring("batches joined"));
  CHECK(gap(weights_in(dir / "split/model.pt"), weights_in(dir / "joined/model.pt")) < 1e-5);

  json& metadata = model.copy.parsed.at("extra/etude.json");
  metadata["min_batch"] = metadata["min_eval_batch"] = 2;
  CHECK_THAT(model.train("repeated", split), !ContainsSubstring("batches joined"));
  CHECK(gap(weights_in(dir / "repeated/model.pt"), weights_in(dir / "joined/model.pt")) < 1e-5);

  metadata.erase("terms");
  metadata["min_batch"] = metadata["min_eval_batch"] = 1;
  CHECK_THAT(model.train("one weight", split), !ContainsSubstring("batches joined"));
  model.config()["model_conf"]["length_normalized_loss"] = true;
  CHECK_THAT(model.train("without terms", split, 2), ContainsSubstring("Export the model again"));
  CHECK_THAT(model.train("one batch"), !ContainsSubstring("batches joined"));
  CHECK_THAT(model.train("one weight", split),
             ContainsSubstring("resuming from") && ContainsSubstring("batches joined"));
  CHECK(gap(weights_in(dir / "one weight/model.pt"), weights_in(dir / "joined/model.pt")) > 1e-4);
}

}  // namespace
}  // namespace testing
