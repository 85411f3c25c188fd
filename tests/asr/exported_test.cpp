// etude-asr on models from etude-export.
#include "support/exported.hpp"

#include "etude/config/yaml.hpp"
#include "support/graphs.hpp"
#include "support/python.hpp"
#include "support/saving.hpp"
#include "support/tones.hpp"

namespace testing {
namespace {

void write_exported_recipes(const TempDir& dir) {
  std::string shifts;
  std::string scales;
  for (int i = 0; i < 60; ++i) {
    shifts += "-17 ";
    scales += "0.4 ";
  }
  dir.write("am.mvn", "<AddShift> 60 60\n<LearnRateCoef> 0 [ " + shifts + "]\n<Rescale> 60 60\n<LearnRateCoef> 0 [ " +
                          scales + "]\n");
  dir.write("tokens.txt", "<blank>\n<s>\n</s>\na\né\n語\n<unk>\n");
  const std::string common = "device: cpu\nncpu: 1\nscheduler_conf: {warmup_steps: 10}\n";
  dir.write("funasr.yaml", common + "train_data_set_list: " + write_tones(dir, "train", 40).string() +
                               "\nvalid_data_set_list: " + write_tones(dir, "dev", 7).string() + R"(
output_dir: funasr
model: Transformer
model_conf: {ctc_weight: 0.7}
encoder: TransformerEncoder
encoder_conf: {output_size: 16, attention_heads: 2, linear_units: 16, num_blocks: 1, input_layer: linear}
decoder: TransformerDecoder
decoder_conf: {attention_heads: 2, linear_units: 16, num_blocks: 1}
frontend: WavFrontend
frontend_conf: {n_mels: 20, lfr_m: 3, lfr_n: 4, dither: 0, cmvn_file: am.mvn}
specaug: SpecAugLFR
specaug_conf: {apply_time_warp: false, apply_time_mask: false, freq_mask_width_range: 2, lfr_rate: 2}
tokenizer: CharTokenizer
tokenizer_conf: {token_list: tokens.txt}
dataset_conf: {batch_type: length, batch_size: 400, num_workers: 1}
optim_conf: {lr: 0.02}
train_conf: {max_epoch: 15}
recompute: encoder.encoders.*
)");
  dir.write("whisper.jsonl", R"({"source": "audio/dev2.wav", "target": "a tone"}
{"source": "audio/dev4.wav", "target": "a note", "lang": "Chinese"})");
  // The tiny Whisper takes 32 tokens.
  const std::string chinese = R"({"source": "audio/dev2.wav", "target": "a tone", "language": "<|ZH|>"})";
  dir.write("chinese.jsonl", chinese);
  dir.write(
      "wordy.jsonl",
      chinese + "\n" +
          json{{"key", "wordy"}, {"source", "audio/dev4.wav"}, {"target", std::string(29, 'a')}, {"language", "zh"}}
              .dump());
  dir.write("translator.yaml", common + R"(
output_dir: translator
train_data_set_list: chinese.jsonl
valid_data_set_list: wordy.jsonl
dataset_conf: {batch_size: 2, max_left_out_share: 0.6}
optim_conf: {lr: 0.001}
train_conf: {max_epoch: 3}
)");
  dir.write("whisper.yaml", common + R"(
output_dir: whisper
hf_weights: model.pt
train_data_set_list: whisper.jsonl
valid_data_set_list: whisper.jsonl
dataset_conf: {batch_size: 2}
optim_conf: {lr: 0.05}
train_conf: {max_epoch: 8}
)");
}

/// With the choices that etude-asr makes on a GPU, against the same run without graphs.
void check_exported_on_gpu(const TempDir& dir) {
  const auto run = [&](const char* folder, int max_graphs) {
    return json{dir / "funasr/config.yaml",
                "++output_dir=" + (dir / folder).string(),
                "++device=cuda",
                "++recompute=false",
                "++train_conf.max_epoch=2",
                "++train_conf.use_bf16=true",
                c10::str("++train_conf.graphs.max_graphs=", max_graphs)};
  };
  const json outcome = run_on_simulated_gpu(kAsrTraining, json::array({run("graphed", 32), run("eager", 0)}));
  if (outcome.is_null()) {
    return;
  }
  CHECK_THAT(unwrapped(outcome["output"]), ContainsSubstring("CUDA graphs of the step; working weights in bf16") &&
                                               !ContainsSubstring("without CUDA graphs"));
  CHECK(outcome["result"][0] >= 4);
  CHECK(outcome["result"][1] == 0);
  CHECK(gap(weights_in(dir / "graphed/model.pt"), weights_in(dir / "eager/model.pt")) < 1e-6);
}

std::string asr_in(const TempDir& dir, std::vector<std::string> arguments, int status = 0) {
  arguments.insert(arguments.begin(), {"env", "-C", dir.path(), (ETUDE_PROGRAM_DIR "/etude-asr")});
  return output_of(arguments, status);
}

json decoded_in(const TempDir& dir, std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), {"decode", "--json"});
  return json::parse(asr_in(dir, arguments));
}

/// `texts` are AutoModel's for one recording, greedy and with a beam of 3.
void check_exported_decoding(const TempDir& dir, const json& texts) {
  const json greedy = decoded_in(dir, {"--model-dir=funasr", "--weights=model.pt", "dev.jsonl"});
  const json summary = json::parse(read_file(dir / "funasr/summary.json"));
  CHECK(greedy["cer"].get<double>() == Approx(summary["valid"]["cer"].get<double>()));
  CHECK(summary["valid"]["cer_ctc"] < 20);
  CHECK(etude::read_checkpoint_state(etude::list_checkpoints(dir / "funasr").front().path)
            .value()
            .criteria.at(0)
            .metric == "cer");
  CHECK(decoded_in(dir, {"--model-dir=funasr", "dev.jsonl"})["hypotheses"]["dev2"] == texts[0]);
  const json beam = decoded_in(dir, {"--model-dir=funasr", "--beam-size=3", "dev.jsonl"});
  CHECK(beam["hypotheses"]["dev2"] == texts[1]);
  CHECK(beam["cer"] < 20);
  CHECK_THAT(asr_in(dir, {"decode", "--model-dir=funasr", "--ctc-weight=0.3", "dev.jsonl"}, 2),
             ContainsSubstring("give a beam size"));

  // The two ranks have unequal numbers of batches, and of steps in each.
  asr_in(dir, {"train", "--config=funasr/config.yaml", "--nproc=2", "++output_dir=sharded",
               "++init_param=funasr/model.pt", "++train_conf.use_fsdp=true", "++parallel_conf.units.max_parameters=500",
               "++train_conf.max_update=1", "++optim_conf.lr=1e-20", "++dataset_conf.batch_size=240"});
  CHECK(json::parse(read_file(dir / "sharded/summary.json"))["valid"]["cer"].get<double>() ==
        Approx(greedy["cer"].get<double>()));
}

void check_whisper_decoding(const TempDir& dir) {
  const json decoded = decoded_in(dir, {"--model-dir=whisper", "--weights=model.pt", "whisper.jsonl"});
  const json valid = json::parse(read_file(dir / "whisper/summary.json"))["valid"];
  CHECK(decoded["ignore_case_and_punctuation"] == true);
  CHECK(decoded["cer"].get<double>() == Approx(valid["cer"].get<double>()));
  CHECK(decoded["wer"].get<double>() == Approx(valid["wer"].get<double>()));
  // The tiny Whisper takes 1 s. This export has no language, so the model detects one.
  write_audio(dir / "long.wav", tone(500, 16000, 2.5), 16000);
  CHECK_THAT(asr_in(dir, {"decode", "--exported-model=translator.pt2", "long.wav", "whisper.jsonl"}),
             ContainsSubstring("long.wav is long, and was decoded in") &&
                 ContainsSubstring(", ignoring case and punctuation"));
  CHECK_THAT(asr_in(dir, {"decode", "--model-dir=whisper", "--language=yue", "long.wav"}, 2),
             ContainsSubstring("the language is 'yue'"));
}

/// `found` has the loss that transformers gives with the run's adapter.
void check_speech_llm(const TempDir& dir, const json& found) {
  const json valid = json::parse(read_file(dir / "llm/summary.json"))["valid"];
  CHECK(valid["loss"].get<double>() == Approx(found["loss"].get<double>()).epsilon(1e-4));
  CHECK(found["saved"] == 8);  // the projector's four tensors, and LoRA's
  CHECK(json::parse(read_file(dir / "llm/configuration.json"))["file_path_metas"]["llm_conf"]["init_param_path"] ==
        ".");
  CHECK(decoded_in(dir, {"--model-dir=llm", "--weights=model.pt", "llm.jsonl"})["cer"].get<double>() ==
        Approx(valid["cer"].get<double>()));

  const auto again = [&](const std::string& change, int status) {
    return asr_in(dir, {"train", "--config=llm/config.yaml", "++output_dir=llm2", "++train_conf.max_epoch=1", change},
                  status);
  };
  CHECK_THAT(again("++dataset_conf.prompt=Translate.", 2), ContainsSubstring("dataset_conf.prompt was"));
  etude::save_pt(dir / "frozen.pt", {{"llm.model.norm.weight", torch::zeros({32})}});
  CHECK_THAT(again("++init_param=frozen.pt", 2), ContainsSubstring("frozen.pt changes frozen weights"));
  CHECK_THAT(again("++init_param=llm/model.pt", 0),
             ContainsSubstring("loaded 8 tensors") && !ContainsSubstring("missing"));

  // FunASR would download and run the sources that a run's config names, so the export's are not inherited.
  CHECK(etude::load_yaml(dir / "llm/config.yaml").values.contains("audio_encoder"));
  dir.write("bare.yaml", "{train_data_set_list: llm.jsonl, output_dir: bare}");
  const auto bare_with = [&](const json& change, const char* argument, int status) {
    ExportedCopy copy(dir / "llm.pt2");
    copy.parsed.at("extra/etude.json")["description"]["config"].update(change, /*merge_objects=*/true);
    return asr_in(dir, {"train", "--config=bare.yaml", "++exported_model=" + copy.write().string(), argument}, status);
  };
  bare_with(json::object(), "++train_conf.max_update=1", 0);
  CHECK_THAT(read_file(dir / "bare/config.yaml"), ContainsSubstring("lora_conf") &&
                                                      !ContainsSubstring("audio_encoder:") &&
                                                      !ContainsSubstring("init_param_path"));
  CHECK_THAT(bare_with({{"model_conf", {{"audio_encoder", "other"}}}}, "++output_dir=nested", 2),
             ContainsSubstring("model_conf.audio_encoder was"));

  // A resume takes the same export, but none with another prompt, or another template for the prompt.
  const char* further = "++train_conf.max_update=2";
  CHECK_THAT(bare_with({{"prompt", "Translate."}, {"dataset_conf", {{"prompt", "Translate."}}}}, further, 2),
             ContainsSubstring("cannot resume") && ContainsSubstring("prompt was \"Write it down.\""));
  CHECK_THAT(bare_with({{"dataset", "AudioLLMQwenAudioDataset"}}, further, 2),
             ContainsSubstring("cannot resume") && ContainsSubstring("dataset was \"AudioLLMVicunaDataset\""));
  CHECK_THAT(bare_with(json::object(), further, 0), ContainsSubstring("resuming from"));

  // The run's files lack the frozen weights and the prompt, so they are of no use with another export.
  etude::Config config = etude::load_yaml(dir / "llm2/config.yaml");
  config.values["prompt"] = "Translate.";
  etude::save_text(dir / "llm2/config.yaml", etude::to_yaml(config.values));
  CHECK_THAT(asr_in(dir, {"decode", "--model-dir=llm2", "llm.jsonl"}, 2),
             ContainsSubstring("is not the export that the run in llm2 began with: prompt was"));
}

TEST_CASE("etude-asr trains exported models into folders that FunASR and peft load", "[peer]") {
  const TempDir dir;
  const std::string asr = ETUDE_PROGRAM_DIR "/etude-asr";
  write_exported_recipes(dir);
  const nlohmann::json found = run_peer("exported_runs.py", "torch funasr transformers peft", {dir.path(), asr});
  CAPTURE(found);
  CHECK(found["funasr"]["differing"].empty());
  CHECK(found["whisper"]["differing"].empty());
  CHECK(found["whisper"]["generation"] == json{nullptr, "transcribe"});
  CHECK(found["translator"]["differing"].empty());
  CHECK(found["translator"]["prompt"] == "<|startoftranscript|><|zh|><|translate|><|notimestamps|>");
  const auto summary_of = [&](const char* run) { return nlohmann::json::parse(read_file(dir / run / "summary.json")); };
  CHECK(summary_of("whisper")["valid"]["loss"].get<double>() ==
        Approx(found["whisper"]["loss"].get<double>()).epsilon(1e-4));
  CHECK(found["whisper"]["loss"].get<double>() < found["whisper"]["loss_before"].get<double>() - 0.05);

  check_exported_decoding(dir, found["funasr"]["dev2"]);
  check_whisper_decoding(dir);
  check_speech_llm(dir, found["llm"]);

  // The token list and the statistics are gone by now, so these take the copies in the export.
  const auto again = [&](const std::string& change, int status) {
    return output_of({asr, "train", "--config", dir / "funasr/config.yaml", "++output_dir=" + (dir / "funasr").string(),
                      "++train_conf.max_epoch=16", change},
                     status);
  };
  CHECK_THAT(again("++encoder_conf.attention_heads=4", 2),
             ContainsSubstring("encoder_conf.attention_heads was 2 and is 4") && ContainsSubstring("Export it again"));
  CHECK_THAT(again("++frontend_conf.lfr_m=2", 2), ContainsSubstring("gives 40 values for a frame"));
  CHECK_THAT(again("++frontend_conf.lfr_n=3", 2),
             ContainsSubstring("cannot resume") && ContainsSubstring("lfr_n was 4"));
  CHECK_THAT(
      again("++tokenizer_conf.token_list=" + dir.write("other.txt", "<blank>\n<s>\n</s>\né\na\n語\n<unk>\n").string(),
            2),
      ContainsSubstring("has other tokens"));
  CHECK_THAT(again("++frontend=FusedFrontends", 2), ContainsSubstring("frontend cannot be 'FusedFrontends'"));
  CHECK_THAT(again("++recompute=encoder.layers.*", 2), ContainsSubstring("encoder.layers.*"));
  CHECK_THAT(again("--nproc=2", 0), ContainsSubstring("resuming from"));
  check_exported_on_gpu(dir);

  // Each of these stands for another export, with a change to what the file records.
  const auto train_changed = [&](const char* run, const std::function<void(ExportedCopy&)>& change,
                                 const std::string& keys, int status, const std::string& argument = "++device=cpu") {
    ExportedCopy copy(dir / c10::str(run, ".pt2"));
    change(copy);
    const std::string config =
        c10::str("exported_model: ", copy.write().string(), "\noutput_dir: ", (dir / run).string(),
                 "\ntrain_data_set_list: ", (dir / "whisper.jsonl").string(), "\n", keys);
    return output_of({asr, "train", "--config", dir.write("changed.yaml", config), "++device=cpu", argument}, status);
  };
  const auto description_of = [](ExportedCopy& copy) -> json& {
    return copy.parsed.at("extra/etude.json")["description"];
  };
  const auto from_folder = [&](ExportedCopy& copy) {
    description_of(copy)["folder"] = "/models/small";
    description_of(copy)["config"]["init_param"] = "/models/small/model.pt";
  };
  CHECK_THAT(train_changed("funasr", from_folder, "model: iic/large", 2), ContainsSubstring("holds /models/small"));
  CHECK_THAT(train_changed("funasr", from_folder, "model: iic/small\ninit_param: null", 2),
             ContainsSubstring("init_param is null"));
  const std::string same_data =
      "dataset_conf: {batch_size: 2}\nvalid_data_set_list: " + (dir / "whisper.jsonl").string();
  const auto other_prompt = [&](ExportedCopy& copy) {
    description_of(copy)["prefix_ids"][0] = description_of(copy)["languages"]["zh"];
    copy.parsed.at("extra/files/adapter_config.json")["lora_alpha"] = 4;
  };
  CHECK_THAT(train_changed("whisper", other_prompt, same_data, 2),
             ContainsSubstring("the tokens around a transcript was") && ContainsSubstring("lora_alpha was 16"));
  const auto dry_run = [&](const std::string& manifest, int status) {
    return output_of({"env", "-C", dir.path(), asr, "train", "--config", "translator.yaml", "--dry-run",
                      "++exported_model=translator.pt2", "++output_dir=dry", "++valid_data_set_list=" + manifest},
                     status);
  };
  CHECK_THAT(dry_run("wordy.jsonl", 0), ContainsSubstring("wordy") && ContainsSubstring("validation: 1 utterance"));
  CHECK_THAT(dry_run("whisper.jsonl", 2), ContainsSubstring("whisper.jsonl:1") && ContainsSubstring("--language"));
  dir.write("yue.jsonl", R"({"source": "audio/dev2.wav", "target": "a tone", "language": "yue"})");
  CHECK_THAT(dry_run("yue.jsonl", 2), ContainsSubstring("the language is 'yue', which"));
  for (const std::string mark : {"<|zh|>", "<|notimestamps|>", "<|0.00|>"}) {
    const json row{{"source", "audio/dev4.wav"}, {"target", "a" + mark}, {"language", "zh"}};
    dir.write("marked.jsonl", read_file(dir / "chinese.jsonl") + "\n" + row.dump());
    CHECK_THAT(dry_run("marked.jsonl", 2), ContainsSubstring("marked.jsonl:2: the transcript has " + mark));
  }
  CHECK_THAT(output_of({"env", "-C", dir.path(), asr, "train", "--config", "whisper.yaml",
                        "++exported_model=whisper.pt2", "++output_dir=" + (dir / "base").string()},
                       2),
             ContainsSubstring("holds the adapter's base model"));
  CHECK(fs::exists(dir / "base/model.safetensors"));
  const auto earlier_yue = [&](ExportedCopy& copy) {
    description_of(copy).erase("languages");
    description_of(copy)["prefix_ids"][0] = description_of(copy)["prefix_ids"][1].get<int>() - 1;  // <|translate|>
  };
  CHECK_THAT(train_changed("whisper", earlier_yue, same_data, 2), ContainsSubstring("`etude-export whisper MODEL"));
  const auto without_lora = [&](ExportedCopy& copy) {
    description_of(copy)["weights_file"] = "model.safetensors";
    copy.parsed.erase("extra/files/adapter_config.json");
    copy.parsed.at("extra/files/preprocessor_config.json")["api_key"] = "hush";
    copy.parsed.at("extra/files/preprocessor_config.json")["auto_map"] = {{"AutoProcessor", "hush.Code"}};
    copy.raw["extra/files/sitecustomize.py"] = "print()";
  };
  const std::string closing =
      train_changed("whisper", without_lora, "dataset_conf: {batch_size: 2}\ntrain_conf: {max_epoch: 1, resume: false}",
                    0, "++train_conf.wandb_token=hush");
  CHECK_THAT(closing, ContainsSubstring("etude-asr decode") && !ContainsSubstring("hush"));
  CHECK_THAT(read_file(dir / "whisper/preprocessor_config.json"), !ContainsSubstring("hush"));
  CHECK(!fs::exists(dir / "whisper/sitecustomize.py"));
  for (const std::string name : {"adapter_config.json", "adapter_model.safetensors"}) {
    CHECK((!fs::exists(dir / "whisper" / name) && fs::exists(dir / "whisper" / (name + ".1"))));
  }
}

}  // namespace
}  // namespace testing
