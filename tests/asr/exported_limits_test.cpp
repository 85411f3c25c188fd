// What an exported model takes, and how it is scored. The exports are those of commit 544e3c4, which record no limits.
#include "asr/exported/checksum.hpp"
#include "asr/exported/limits.hpp"
#include "etude/speech/detail/released_recipe.hpp"
#include "support/exported.hpp"
#include "support/tones.hpp"

namespace testing {
namespace {

/// Has funasr.pt2, a Transformer with the tokens A, B and C, and wav2vec2.pt2, with the letters A to J.
struct StoredExports {
  StoredExports() {
    output_of({"tar", "-xf", (ETUDE_SOURCE_DIR "/tests/released/fixtures/runs-544e3c4.tar.xz"), "-C", dir.path()});
  }

  /// A manifest's line for a new recording.
  std::string row(const std::string& key, std::int64_t samples, const std::string& text) const {
    std::vector<float> audio = tone(300, 16000, static_cast<double>(samples + 1) / 16000);
    audio.resize(samples);
    write_audio(dir / (key + ".wav"), audio, 16000);
    return json{{"key", key}, {"source", key + ".wav"}, {"target", text}}.dump() + "\n";
  }

  std::string run(std::vector<std::string> arguments, int status = 0) const {
    arguments.insert(arguments.begin(), {"env", "-C", dir.path(), (ETUDE_PROGRAM_DIR "/etude-asr")});
    return output_of(arguments, status);
  }

  /// Trains an epoch into `exp`, at a rate that leaves the weights as they are.
  std::string train(const std::string& model, const std::string& data, const std::string& valid, int batch_size) const {
    const json config{{"exported_model", model + ".pt2"},
                      {"train_data_set_list", data},
                      {"valid_data_set_list", valid},
                      {"output_dir", "exp"},
                      {"device", "cpu"},
                      {"ncpu", 1},
                      {"optim_conf", {{"lr", 1e-20}}},
                      {"dataset_conf", {{"batch_size", batch_size}, {"num_workers", 0}}},
                      {"train_conf", {{"max_epoch", 1}, {"resume", false}}}};
    return run({"train", "--config", dir.write("new.yaml", config.dump())});
  }

  json summary() const { return json::parse(read_file(dir / "exp/summary.json")); }
  json decode(const std::string& data) const {
    return json::parse(run({"decode", "--model-dir", "exp", "--json", data}));
  }

  TempDir dir;
};

TEST_CASE("the fewest frames for a transcript are the fewest on which CTC's loss is finite") {
  const etude::Section wav2vec2({json{{"conv_kernel", {10, 3, 2}}, {"conv_stride", {5, 2, 2}}}});
  const etude::Section conformer({json{{"encoder", "ConformerEncoder"}}});
  const auto read = [](const json& recorded) { return asr::Alignment::read(etude::Section({recorded})); };
  using Layers = std::vector<std::pair<std::int64_t, std::int64_t>>;
  for (const auto& [alignment, layers] :
       {std::pair{read(etude::detail::wav2vec2_alignment(wav2vec2)), Layers{{10, 5}, {3, 2}, {2, 2}}},
        {read(etude::detail::funasr_alignment("Conformer", conformer, true)), Layers{{3, 2}, {3, 2}}}}) {
    const etude::TokenIds ids{1, 1, 2, 3, 3, 3};
    const std::int64_t fewest = asr::InputLimits{.alignment = alignment}.frames_for(ids);
    for (const std::int64_t frames : {fewest - 1, fewest}) {
      Tensor steps = torch::zeros({1, 1, frames});
      for (const auto& [kernel, stride] : layers) {
        steps = torch::conv1d(steps, torch::ones({1, 1, kernel}), {}, stride);
      }
      const Tensor loss = torch::ctc_loss(torch::zeros({steps.size(2), 1, 4}).log_softmax(2),
                                          torch::tensor(ids).unsqueeze(0), {steps.size(2)}, {std::ssize(ids)});
      CHECK(loss.isfinite().item<bool>() == (frames == fewest));
    }
  }
  // SenseVoice adds a step for each of its four tags, so equal tags cost nothing.
  CHECK(read(etude::detail::funasr_alignment("SenseVoiceSmall", conformer, true)).steps_for({9, 8, 8, 1, 1, 2, 2}) ==
        4);
}

TEST_CASE("utterances that an exported model cannot take are left out by name, and are still decoded") {
  const StoredExports stored;
  const std::string model = GENERATE("wav2vec2", "funasr");
  CAPTURE(model);
  // wav2vec2's steps are 10 samples apart, and the Transformer's 160. The Transformer takes 5,000 frames.
  const bool waveform = model == "wav2vec2";
  const std::string flawed =
      stored.row("blip", waveform ? 25 : 420, "A") + stored.row("hurried", waveform ? 200 : 3200, std::string(12, 'A'));
  stored.dir.write("train.jsonl", read_file(stored.dir / "b.jsonl") + flawed);
  const std::string output = stored.train(model, "train.jsonl", "train.jsonl", 1);
  CHECK_THAT(output, ContainsSubstring("training data (too short for its transcript): blip, hurried") &&
                         ContainsSubstring("validation data (too short for its transcript): blip, hurried"));
  CHECK((output.find("frozen: 1 tensor, 16 values: wav2vec2.masked_spec_embed") != std::string::npos) == waveform);
  CHECK(stored.summary().at("updates") == 8);
  CHECK(std::isfinite(stored.summary().at("valid").at("loss").get<double>()));

  stored.dir.write("odd.jsonl", flawed + (waveform ? "" : stored.row("endless", 801000, "A")));
  const json hypotheses = stored.decode("odd.jsonl").at("hypotheses");
  CHECK(hypotheses.at("blip").get<std::string>().empty());
  CHECK(hypotheses.size() == (waveform ? 2 : 3));
}

TEST_CASE("an exported model's validation gives what decoding does, against the transcripts and whatever the batch") {
  const StoredExports stored;
  std::string rows;
  for (int i = 0; i < 4; ++i) {
    rows += stored.row(c10::str("v", i), 400 + (900 * i), i == 0 ? "BAD 12" : "A CAGED BEE");
  }
  stored.dir.write("valid.jsonl", rows);
  stored.train("wav2vec2", "b.jsonl", "valid.jsonl", 1);
  const json alone = stored.summary().at("valid");
  const json decoded = stored.decode("valid.jsonl");
  std::size_t errors = 0;
  for (const auto& item : decoded.at("hypotheses").items()) {
    errors += etude::edit_distance(std::string(item.key() == "v0" ? "BAD 12" : "A CAGED BEE"),
                                   item.value().get<std::string>());
  }
  CHECK(alone.at("cer").get<double>() == Approx(100.0 * static_cast<double>(errors) / 39));
  stored.train("wav2vec2", "b.jsonl", "valid.jsonl", 4);
  for (const char* name : {"loss", "cer", "wer"}) {
    CAPTURE(name);
    CHECK(stored.summary().at("valid").at(name).get<double>() == Approx(alone.at(name).get<double>()));
  }
  CHECK(alone.at("wer").get<double>() == Approx(decoded.at("wer").get<double>()));
  CHECK_THAT(stored.run({"decode", "--model-dir", "exp", "valid.jsonl"}),
             ContainsSubstring("2 of the transcripts' 39"));
}

TEST_CASE("validation has no word error rate for a tokenizer that drops the spaces between words") {
  const StoredExports stored;
  stored.train("funasr", "b.jsonl", "b.jsonl", 4);
  CHECK(stored.summary().at("valid").contains("cer_ctc"));
  CHECK(!stored.summary().at("valid").contains("wer_ctc"));
  CHECK(json::parse(read_file(stored.dir / "exp/configuration.json")).at("file_path_metas").at("init_param") ==
        "model.pt.recommended");
}

TEST_CASE("an option of decoding that a model has no use for is refused") {
  const StoredExports stored;
  const auto refusal = [&](const std::string& model, const std::string& option) {
    return stored.run({"decode", "--model-dir=exp", "--exported-model", model + ".pt2", option, "b.jsonl"}, 2);
  };
  CHECK_THAT(refusal("funasr", "--beam-size=2"), ContainsSubstring("export the same model again"));
  CHECK_THAT(refusal("wav2vec2", "--beam-size=2"), ContainsSubstring("decodes with a CTC head"));
  CHECK_THAT(refusal("wav2vec2", "--ctc-weight=0.5"), ContainsSubstring("without the weight"));
  CHECK_THAT(refusal("wav2vec2", "--language=en"), ContainsSubstring("only Whisper"));
}

TEST_CASE("a pretrained wav2vec2 is trained at a rate for fine-tuning, unless the config has a rate") {
  const StoredExports stored;
  stored.dir.write("plain.yaml", R"(
exported_model: wav2vec2.pt2
train_data_set_list: b.jsonl
output_dir: plain
device: cpu
ncpu: 1
dataset_conf: {batch_size: 4, num_workers: 0}
train_conf: {max_update: 1}
)");
  CHECK_THAT(stored.run({"train", "--config", "plain.yaml"}), ContainsSubstring("group 0: lr 0.0001,"));
  CHECK_THAT(stored.train("wav2vec2", "b.jsonl", "b.jsonl", 4), ContainsSubstring("group 0: lr 1e-20,"));
}

TEST_CASE("the checksum of an export's weights changes with any one of them") {
  const etude::ExportedModule model = etude::load_exported(exported_fixture());
  std::set<std::string> sums{asr::checksum_of(etude::ModuleView(model))};
  CHECK(sums.contains(asr::checksum_of(etude::ModuleView(etude::load_exported(exported_fixture())))));
  for (const Tensor& parameter : model->parameters()) {
    parameter.detach().view(-1)[-1] += 1;
    CHECK(sums.insert(asr::checksum_of(etude::ModuleView(model))).second);
  }
}

}  // namespace
}  // namespace testing
