// Manifests and weights mean to etude what they mean to the toolkits that write them.
#include "etude/config/yaml.hpp"
#include "support/python.hpp"
#include "support/saving.hpp"
#include "support/working_folder.hpp"

namespace testing {
namespace {

using nlohmann::json;

/// Each utterance's transcript and span, in the order of the transcripts.
json spans_in(const etude::Manifest& manifest) {
  std::multiset<json> spans;
  for (const etude::Utterance& u : manifest.utterances) {
    spans.insert(json{u.target, std::round(u.start * 100) / 100, std::round(u.duration.value_or(-1) * 100) / 100});
  }
  return spans;
}

TEST_CASE("NeMo's paths are beside the manifest first, and default keys tell pieces of audio apart") {
  const TempDir dir;
  const std::string row = R"({"audio_filepath": "wavs/1.wav", "duration": 2.0, "text": "ab"})"
                          "\n";
  for (const std::string folder : {"a", "b"}) {
    dir.write(folder + "/wavs/1.wav", folder);
    dir.write(folder + "/m.json", row);
  }
  dir.write("b/m.json", row + R"({"audio_filename": "wavs/1.wav", "duration": 3, "normalized_text": "abc"})");
  const WorkingFolder inside(dir / "a");
  const etude::Manifest both = etude::read_manifest(dir.write("list", "a/m.json\nb/m.json\n"));
  REQUIRE(both.size() == 3);
  CHECK(spans_in(both) == json{{"ab", 0, 2}, {"ab", 0, 2}, {"abc", 0, 3}});
  CHECK(read_file(both[0].audio_path()) + read_file(both[1].audio_path()) + read_file(both[2].audio_path()) == "abb");
  CHECK(both[0].key == "wavs/1.wav");
  CHECK(std::set{both[0].key, both[1].key, both[2].key}.size() == 3);

  CHECK_THAT(refusal_of([&] { etude::read_manifest(dir.write("b/twice.json", row + row)); }),
             ContainsSubstring("twice.json:2: the audio 'wavs/1.wav' is also on line 1"));
  CHECK(etude::read_manifest(
            dir.write("b/keys.json", R"({"key": 1, )" + row.substr(1) + R"({"key": 2, )" + row.substr(1)))
            .size() == 2);
  dir.write("b/1.txt", "from a\r\n file\n");
  CHECK(etude::read_manifest(
            dir.write("b/t.json", R"({"audio_filepath": "x", "duration": 1, "text_filepath": "1.txt"})"))[0]
            .target == "from a file");
}

TEST_CASE("a line of Kaldi's text with only an id is an empty transcript") {
  const TempDir dir;
  dir.write("wav.scp", "a a.wav\nb b.wav\n");
  dir.write("text", GENERATE("a\nb X\n", "a \t\r\nb X", "b X\na"));
  const etude::Manifest manifest = etude::read_manifest(dir.path(), {.seconds_of = nullptr});
  CHECK(std::tuple(manifest[0].has_target, manifest[0].target, manifest[1].target) == std::tuple(true, "", "X"));
}

/// Its keys are the paths of its audio, which is in `folder`.
etude::Loader<Batch> keyless_loader(const TempDir& dir, const std::string& folder, const std::string& last_text = "X") {
  std::string rows;
  for (int i = 0; i < 4; ++i) {
    rows += json{{"source", folder + std::to_string(i)}, {"source_len", 5 + i}, {"target", i < 3 ? "X" : last_text}}
                .dump() +
            "\n";
  }
  return {etude::BatchSampler(etude::read_manifest(dir.write("m.jsonl", rows)), {.batch_size = 2}),
          [](const etude::Indices& indices, etude::Rng&) { return make_batches({2}, indices[0])[0]; }};
}

TEST_CASE("a run on a manifest without keys resumes after its audio has moved, but not after it has changed") {
  const TempDir dir;
  const auto train = [&](std::int64_t epochs, const std::string& folder, const std::string& text = "X") {
    SavingRig rig{.saving = {.dir = dir / "exp"}};
    rig.fit(make_net(), {.max_epoch = epochs}, keyless_loader(dir, folder, text), keyless_loader(dir, folder));
    return rig.log.text();
  };
  train(1, "/old/");
  CHECK_THAT(train(2, "/new/"), ContainsSubstring("resuming from") && ContainsSubstring("is taken to have moved"));
  CHECK_THAT(train(2, "/new/"), !ContainsSubstring("warning"));
  CHECK_THAT(refusal_of([&] { train(3, "/new/noisy-"); }), ContainsSubstring("the validation data's utterances was 4"));
  CHECK_THAT(refusal_of([&] { train(3, "/new/", "Y"); }), ContainsSubstring("the training data's utterances was 4"));
}

TEST_CASE("a checkpoint that knows a manifest without keys only by its paths resumes") {
  /// The same batches, with the fingerprint that commit 5ecd975 gives them.
  struct Released : std::vector<Batch> {
    etude::Facts facts;
    etude::Facts fingerprint() const { return facts; }
  };
  const TempDir dir;
  const etude::Loader<Batch> loader = keyless_loader(dir, "/old/");
  Released released{make_batches({2, 2}), loader.fingerprint()};
  released.facts["utterances"] = "4 (checksum bd0aad5626fe7f73)";
  SavingRig{.saving = {.dir = dir / "exp"}}.fit(make_net(), {.max_epoch = 1}, released);
  CHECK(SavingRig{.saving = {.dir = dir / "exp"}}.fit(make_net(), {.max_epoch = 2}, loader).updates == 4);
}

TEST_CASE("Lhotse's cuts give one utterance for each supervision, and the advice about others works", "[peer]") {
  const TempDir dir;
  run_peer("cuts.py", "lhotse", {dir.path()});
  const auto read = [&](const std::string& name) { return etude::read_manifest(dir / (name + ".jsonl.gz")); };
  const json all{{"a", 0, 4}, {"b", 3, 4}, {"inside", 4.5, 1}, {"same", 8, 1.5}, {"too", 8, 1.5}};
  for (const char* name : {"whole", "trimmed", "apart", "with context", "windows", "hopping", "simple", "stereo"}) {
    CAPTURE(name);
    CHECK(spans_in(read(name)) == all);
    CHECK(read(name).rejects.empty());
  }
  CHECK(read("repeated").size() == 10);
  CHECK(read("context twice").size() == 10);
  CHECK(read("channels").size() == 10);
  CHECK(read("written out").size() == 5);
  CHECK(spans_in(read("alone")) == json{{"b", 3, 4}});
  CHECK(read("stereo")[1].channel == 1);
  CHECK(spans_in(read("filtered")) == json{{"a", 0, 4}});
  CHECK(read("filtered").rejects.size() == 1);
  for (const std::string name : {"mixed", "padded", "quieter", "in memory", "two files"}) {
    CAPTURE(name);
    CHECK_THAT(refusal_of([&] { read(name); }), ContainsSubstring("CutSet.save_audios"));
    CHECK(read(name + ", saved")[0].target == "a");
  }
  CHECK_THAT(refusal_of([&] { read("recordings"); }), ContainsSubstring("lhotse cut simple"));
}

TEST_CASE("a character that only looks like a space in YAML is named") {
  const auto [text, message] = GENERATE(table<std::string, std::string>({
      {"a:\n\tb: 1\n", "r.yaml:2: the line has a tab"},
      {"a:\n  b: 1\n \tc: 2\n", "r.yaml:3: the line has a tab"},
      {"a:\n\t- 1\n", "r.yaml:2: the line has a tab"},
      {"a:\n\u00a0\u00a0b: 1\n", "r.yaml:2: the line has a no-break space"},
      {"a:\n  b: 1\n \u00a0c: 2\n", "r.yaml:3: the line has a no-break space"},
      {"a:\n  b:\u00a01\n", "r.yaml:2: the line has a no-break space"},
      {"a: 1\n\u3000b: 1\n", "r.yaml:2: the line has an ideographic space"},
  }));
  const TempDir dir;
  CHECK_THAT(refusal_of([&, &text = text] { etude::load_yaml(dir.write("r.yaml", text)); }),
             ContainsSubstring(message));
  CHECK(etude::load_yaml(dir.write("r.yaml", "a:\t1\t# x\nb: |\n  \tc\nd: e\u00a0f\n")).values ==
        json{{"a", 1}, {"b", "\tc\n"}, {"d", "e\u00a0f"}});
  CHECK(etude::load_yaml(dir.write("r.json", "{\n\t\"a\": 1\n}")).values == json{{"a", 1}});
}

TEST_CASE("Hugging Face's shards load from their index, or from its folder") {
  const TempDir dir;
  const etude::NamedTensors theirs = snapshot(make_net({.seed = 1}));
  json index{{"metadata", {{"total_size", 196}}}};
  fs::create_directory(dir / "hf");
  for (std::size_t i = 0; i < theirs.size(); i += 2) {
    const std::string shard = "model-0000" + std::to_string(i) + ".safetensors";
    etude::save_safetensors(dir / "hf" / shard, {theirs[i], theirs[i + 1]});
    index["weight_map"][theirs[i].first] = index["weight_map"][theirs[i + 1].first] = shard;
  }
  const fs::path file = dir.write("hf/model.safetensors.index.json", index.dump(GENERATE(-1, 2)));
  for (const fs::path& path : {file, dir / "hf"}) {
    const auto net = make_net();
    etude::load_pretrained(net, {.path = path, .strict = true});
    CHECK(gap(snapshot(net), theirs) == 0);
  }
  fs::remove(dir / "hf/model-00002.safetensors");
  CHECK_THAT(refusal_of([&] { etude::load_pretrained(make_net(), {.path = file}); }),
             ContainsSubstring("model-00002.safetensors is not beside it"));
  CHECK_THAT(refusal_of([&] { etude::WeightsFile{dir.write("config.json", R"({"a": 1})")}; }),
             ContainsSubstring("weight_map"));
}

TEST_CASE("each of PyTorch's two forms of weight norm loads into the other") {
  const auto make = [](bool parametrized, double g, double v) {
    const auto model = std::make_shared<torch::nn::Module>();
    auto holder = model->register_module("conv", std::make_shared<torch::nn::Module>());
    for (const char* name : parametrized ? std::vector{"parametrizations", "weight"} : std::vector<const char*>{}) {
      holder = holder->register_module(name, std::make_shared<torch::nn::Module>());
    }
    holder->register_parameter(parametrized ? "original0" : "weight_g", torch::full({2}, g));
    holder->register_parameter(parametrized ? "original1" : "weight_v", torch::full({2}, v));
    return model;
  };
  const TempDir dir;
  const bool parametrized = GENERATE(true, false);
  etude::save_safetensors(dir / "w.safetensors", snapshot(make(!parametrized, 1, 2)));
  const auto model = make(parametrized, 0, 0);
  etude::load_pretrained(model, {.path = dir / "w.safetensors", .strict = true});
  CHECK(gap(snapshot(model), snapshot(make(parametrized, 1, 2))) == 0);
}

}  // namespace
}  // namespace testing
