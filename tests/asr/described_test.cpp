// A model of no family under etude-asr and in the library, by its description alone.
#include "etude/speech/recognizer.hpp"
#include "support/exported.hpp"
#include "support/python.hpp"
#include "support/tones.hpp"

namespace testing {
namespace {

/// Each case has a description, a folder with its files, a text, its ids, and the text to score against.
void check_described_parts(const TempDir& dir, const json& cases) {
  for (const json& each : cases) {
    CAPTURE(each);
    ExportedCopy copy(exported_fixture("terms.pt2"));
    copy.parsed.at("extra/etude.json")["description"] = each.at("description");
    for (const auto& file : fs::directory_iterator(dir / each.at("folder").get<std::string>())) {
      copy.raw["extra/files/" + file.path().filename().string()] = read_file(file.path());
    }
#ifndef ETUDE_WITH_SENTENCEPIECE
    if (each["description"]["tokenizer"] == "SentencepiecesTokenizer") {
      continue;
    }
#endif
    const etude::Processor processor(etude::load_exported(copy.write()));
    const auto ids = each.at("ids").get<etude::TokenIds>();
    const etude::Tokenizer& tokenizer = *processor.tokenizer();
    const std::string scored = each.at("scored");
    CHECK(tokenizer.encode(each.at("text")) == ids);
    CHECK(tokenizer.normalize(each.at("text")) == scored);
    CHECK((tokenizer.decode(ids) == scored) == (std::ranges::count(ids, tokenizer.unknown_id().value_or(-1)) == 0));
    etude::Rng rng(0);
    CHECK(processor.frontend()->sample_rate() == 8000);
    CHECK(processor.frontend()->forward({0.5F, -0.25F}, rng).equal(torch::tensor({{0.5F}, {-0.25F}})));
  }
}

TEST_CASE("a described model trains, validates and decodes as it does in PyTorch", "[peer]") {
  const TempDir dir;
  write_tones(dir, "dev", 5);
  const std::string rows = read_file(write_tones(dir, "train", 24));
  dir.write("train.jsonl", rows + R"({"key": "odd", "source": "audio/dev2.wav", "target": "a?"})");
  dir.write("dash.jsonl", rows + R"({"key": "dashed", "source": "audio/dev2.wav", "target": "a-"})");
  dir.write("own.yaml", R"(
exported_model: own.pt2
train_data_set_list: train.jsonl
valid_data_set_list: dev.jsonl
output_dir: exp
device: cpu
ncpu: 1
dataset_conf: {batch_size: 4, num_workers: 0}
optim_conf: {lr: 0.02}
scheduler: constant
train_conf: {max_epoch: 10}
)");
  const json found = run_peer("described_runs.py", "torch kaldi_native_fbank sentencepiece",
                              {dir.path(), ETUDE_PROGRAM_DIR "/etude-asr"});
  const auto asr = [&](std::vector<std::string> arguments, int status = 0) {
    arguments.insert(arguments.begin(), {"env", "-C", dir.path(), (ETUDE_PROGRAM_DIR "/etude-asr")});
    return output_of(arguments, status);
  };
  const json valid = json::parse(read_file(dir / "exp/summary.json")).at("valid");
  const json greedy = json::parse(asr({"decode", "--json", "--model-dir=exp", "--weights=model.pt", "dev.jsonl"}));
  CHECK(valid.at("cer_ctc") < 20);
  CHECK(valid.at("wer").get<double>() == Approx(greedy.at("wer").get<double>()));
  CHECK(json::parse(asr({"decode", "--json", "--model-dir=exp", "--beam-size=3", "dev.jsonl"})).at("cer") < 30);

  const etude::ExportedModule module = etude::load_exported(dir / "own.pt2");
  etude::load_pretrained(module, {.path = dir / "exp/model.pt", .strict = true});
  for (const char* key : {"dev2", "dev4"}) {
    const std::string expected = found.at("hypotheses").at(key);
    CHECK(!expected.empty());
    CHECK(greedy.at("hypotheses").at(key) == expected);
    CHECK(etude::Recognizer(module).transcribe(etude::read_audio(dir / c10::str("audio/", key, ".wav"), 16000)).text ==
          expected);
  }
  check_described_parts(dir, found.at("tokenizers"));

  CHECK_THAT(asr({"train", "--config=own.yaml", "++train_conf.max_epoch=11"}),
             ContainsSubstring("resuming from") && ContainsSubstring("leaves out 1 of 25 utterances"));
  CHECK_THAT(asr({"train", "--config=own.yaml", "--dry-run", "++output_dir=dry"}),
             ContainsSubstring("none of the model's tokens") && ContainsSubstring("odd"));
  CHECK_THAT(asr({"train", "--config=own.yaml", "--dry-run", "++output_dir=dry", "++train_data_set_list=dash.jsonl"}),
             ContainsSubstring("is CTC's blank") && ContainsSubstring("dashed"));
  CHECK_THAT(asr({"decode", "--exported-model=own.pt2", "dev.jsonl"}, 2), ContainsSubstring("has random weights"));
  const auto refusal_with = [&](const json& change) {
    ExportedCopy copy(dir / "own.pt2");
    copy.parsed.at("extra/etude.json")["description"].update(change, /*merge_objects=*/true);
    return asr({"train", "--config=own.yaml", "++exported_model=" + copy.write().string()}, 2);
  };
  CHECK_THAT(refusal_with({{"frontend_conf", {{"frame_shift", 8}}}}), ContainsSubstring("frame_shift was 10 and is 8"));
  CHECK_THAT(refusal_with({{"frontend", "Mfcc"}}), ContainsSubstring("description.frontend cannot be 'Mfcc'"));
  ExportedCopy other(dir / "own.pt2");
  other.parsed.at("extra/etude.json")["description"]["frontend_conf"]["frame_shift"] = 8;
  other.parsed.at("extra/files/tokens.json")[0] = "z";
  CHECK_THAT(asr({"decode", "--model-dir=exp", "--exported-model=" + other.write().string(), "dev.jsonl"}, 2),
             ContainsSubstring("frame_shift was 10 and is 8") && ContainsSubstring("the checksum of tokens.json"));
  // A description names only packed files.
  CHECK_THAT(refusal_with({{"tokenizer_conf", {{"file", dir / "own.yaml"}}}, {"files", {{"tokenizer_conf.file", ""}}}}),
             ContainsSubstring("tokenizer_conf.file is missing"));
}

}  // namespace
}  // namespace testing
