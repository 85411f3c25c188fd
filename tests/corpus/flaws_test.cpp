// Whatever a corpus's form and flaws, each utterance is either trained on or named, and the run reaches its end.
#include <regex>

#include "etude/speech/fbank.hpp"
#include "etude/speech/wav_frontend.hpp"
#include "support/clips.hpp"

namespace testing {
namespace {

enum class Flaw : std::uint8_t { missing, cut, garbage, too_short, too_long, too_many_tokens, refused, none };

struct FlawedRow {
  std::string key;
  Flaw flaw;
  std::int64_t frames;
  std::string text;

  /// What the flaw leaves of a file's bytes.
  std::string damaged(const std::string& bytes) const {
    if (flaw == Flaw::garbage) {
      return "nothing that a reader knows";
    }
    return flaw == Flaw::cut ? bytes.substr(0, bytes.size() - 30) : bytes;
  }
  std::string audio() const { return damaged(wav_bytes(frames)); }
  double seconds() const { return static_cast<double>(frames) / 100; }
};

/// For a model that takes 4 frames for each token, at most 100 frames, and at most 10 tokens.
std::vector<FlawedRow> flawed_rows(std::uint64_t seed) {
  etude::Rng rng(seed);
  std::vector<FlawedRow> rows;
  for (int i = 0; i < 30; ++i) {
    const Flaw flaw = i < 2 ? Flaw::none : static_cast<Flaw>(std::min<std::int64_t>(7, rng.integer(0, 17)));
    const std::int64_t tokens = flaw == Flaw::too_many_tokens ? 11 : rng.integer(3, 10);
    std::int64_t frames = rng.integer(0, 1) == 0 ? 4 * tokens : rng.integer(4 * tokens, 100);
    frames = flaw == Flaw::too_short ? (4 * tokens) - 1 : frames;
    frames = flaw == Flaw::too_long ? 101 : frames;
    rows.push_back({c10::str("utt", i), flaw, frames, std::string(tokens, flaw == Flaw::refused ? '?' : 'a')});
  }
  return rows;
}

nlohmann::json cut_of(const FlawedRow& row, const std::string& type, const std::string& source) {
  using nlohmann::json;
  const json supervision{
      {"id", row.key}, {"recording_id", row.key}, {"start", 0}, {"duration", row.seconds()}, {"text", row.text}};
  const json recording{{"id", row.key},
                       {"sources", json::array({{{"type", type}, {"channels", json::array({0})}, {"source", source}}})},
                       {"sampling_rate", 16000},
                       {"num_samples", row.frames * 160},
                       {"duration", row.seconds()}};
  return {{"id", row.key},
          {"start", 0},
          {"duration", row.seconds()},
          {"channel", 0},
          {"supervisions", json::array({supervision})},
          {"recording", recording},
          {"type", "MonoCut"}};
}

/// Writes the rows in every form.
void write_flawed(const TempDir& dir, const std::vector<FlawedRow>& rows) {
  using nlohmann::json;
  std::map<std::string, std::string> texts;
  std::map<std::string, Members> tars;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const FlawedRow& row = rows[i];
    const std::string wav = row.key + ".wav";
    const std::string path = dir / wav;
    const std::string half = c10::str(i % 2);
    const auto add = [&](const std::string& name, const json& line) { texts[name] += line.dump() + "\n"; };
    add("all.jsonl", {{"key", row.key}, {"source", path}, {"target", row.text}});
    add(half + ".jsonl", {{"key", row.key}, {"source", path}, {"target", row.text}, {"source_len", row.frames}});
    add("features.jsonl", {{"key", row.key}, {"source", dir / (row.key + ".npy")}, {"target", row.text}});
    add("nemo.json", {{"audio_filepath", path}, {"text", row.text}, {"duration", row.seconds()}});
    add("tarred/tarred_audio_manifest.json",
        {{"audio_filepath", wav}, {"text", row.text}, {"duration", row.seconds()}, {"shard_id", i % 2}});
    add("cuts.jsonl", cut_of(row, "file", path));
    add("shar/cuts.000000.jsonl", cut_of(row, "shar", ""));
    texts["kaldi/wav.scp"] += row.key + " " + path + "\n";
    texts["kaldi/text"] += row.key + " " + row.text + "\n";
    tars["shards/" + half + ".tar"].emplace_back(row.key + ".txt", row.text);
    tars["shar/recording.000000.tar"].emplace_back(wav, row.flaw == Flaw::missing ? "no audio" : row.audio());
    tars["shar/recording.000000.tar"].emplace_back(row.key + ".json", cut_of(row, "shar", "")["recording"].dump());
    if (row.flaw != Flaw::missing) {
      texts[wav] = row.audio();
      texts[row.key + ".npy"] = row.damaged(npy_bytes(torch::zeros({row.frames, 1})));
      tars["shards/" + half + ".tar"].emplace_back(wav, row.audio());
      tars["tarred/audio_" + half + ".tar"].emplace_back(wav, row.audio());
    }
  }
  texts["halves.list"] = (dir / "0.jsonl").string() + "\n" + (dir / "1.jsonl").string();
  for (const auto& [name, text] : texts) {
    dir.write(name, text);
  }
  for (const auto& [name, members] : tars) {
    write_tar(dir / name, members);
  }
}

/// The row's key in a name that a form has made of it, such as a path.
std::string row_key_in(const std::string& name) {
  static const std::regex key(R"(utt\d+(?=$|[. ]))");
  std::smatch found;
  return std::regex_search(name, found, key) ? found.str() : name;
}

/// Throws, as an exported model does, for a batch that is outside its ranges.
struct StrictNet : torch::nn::Module {
  Tensor w = register_parameter("w", torch::ones({1}));
  std::multiset<std::string> trained_on;
  std::multiset<std::string> validated_on;

  etude::StepOutput forward(const etude::SpeechBatch& batch) {
    TORCH_CHECK(batch.speech.values.size(1) <= 100 && batch.text.values.size(1) <= 10 &&
                (batch.speech.lengths >= 4 * batch.text.lengths).all().item<bool>());
    for (const std::string& key : batch.keys) {
      (is_training() ? trained_on : validated_on).insert(row_key_in(key));
    }
    return {.loss = w.square().sum(), .weight = std::ssize(batch.keys)};
  }
};

template <class Source>
std::multiset<std::string> named_by(const Source& loader) {
  std::multiset<std::string> keys;
  for (const std::vector<etude::Reject>& list : {loader.rejects(), loader.unreadable()}) {
    for (const etude::Reject& reject : list) {
      keys.insert(row_key_in(reject.key));
    }
  }
  return keys;
}

TEST_CASE("in every form, the utterances that are trained on and those that are named add up to a flawed corpus") {
  const std::uint64_t seed = GENERATE(1, 2, 3);
  const TempDir dir;
  const std::vector<FlawedRow> rows = flawed_rows(seed);
  write_flawed(dir, rows);
  std::multiset<std::string> sound;
  std::multiset<std::string> flawed;
  for (const FlawedRow& row : rows) {
    (row.flaw == Flaw::none ? sound : flawed).insert(row.key);
  }
  const etude::SpeechPipeline pipeline{.encode = letter_ids,
                                       .min_frames = [](const etude::TokenIds& ids) { return 4 * std::ssize(ids); },
                                       .augment = {.time_stretch = 0.2},
                                       .pad_multiple = 8,
                                       .max_frames = 100,
                                       .max_tokens = 10};
  for (const std::string form : {"all.jsonl", "indexed", "halves.list", "mixture", "features.jsonl", "nemo.json",
                                 "tarred", "cuts.jsonl", "shar", "kaldi", "shards"}) {
    CAPTURE(seed, form);
    std::vector<etude::CorpusSpec> corpora{{dir / (form == "indexed" ? "all.jsonl" : form)}};
    if (form == "mixture") {
      corpora = {{dir / "0.jsonl"}, {dir / "1.jsonl"}};
    }
    const etude::DataOptions data{.sampler = {.batch_type = etude::BatchType::length, .batch_size = 90},
                                  .loader = {.num_workers = 1},
                                  .data_split_num = form == "halves.list" ? 2 : 1,
                                  .index_above_mb = form == "indexed" ? 0.0 : 64.0,
                                  .corpus = all_readers(),
                                  .max_left_out_share = 1};
    const etude::SpeechDataset dataset(corpora, std::make_shared<SecondOfFrames>(),
                                       {.data = data, .max_unreadable = 30});
    const auto train = dataset.for_training(pipeline);
    const auto valid = dataset.for_validation(pipeline);
    const auto net = std::make_shared<StrictNet>();
    CHECK(Rig{}.fit(net, {.max_epoch = 1, .max_unreadable = 60}, train, valid).status == etude::Status::finished);
    CHECK(net->trained_on == sound);
    CHECK(std::set(net->validated_on.begin(), net->validated_on.end()) == std::set(sound.begin(), sound.end()));
    CHECK(etude::dry_run(valid).utterances == std::ssize(sound));
    CHECK(named_by(train) == flawed);
    CHECK(named_by(valid) == flawed);
  }
}

TEST_CASE("stored features are not mixed with audio on another scale, and a run resumes on its own kind of input") {
  const TempDir dir;
  const auto frontend = std::make_shared<etude::Fbank>(etude::FbankOptions{.n_mels = 20});
  const fs::path audio = write_tones(dir, "audio", 4);
  const auto stored = [&](const std::string& name, const std::function<Tensor(const Tensor&)>& change) {
    std::string manifest;
    etude::Rng rng(0);
    for (const etude::Utterance& u : etude::read_manifest(audio).utterances) {
      const fs::path path = dir.write(name + u.key + ".npy", npy_bytes(change(compute_features(u, *frontend, rng))));
      manifest += nlohmann::json{{"key", u.key}, {"source", path}, {"target", u.target}}.dump() + "\n";
    }
    return dir.write(name + ".jsonl", manifest);
  };
  const auto open = [&](const std::vector<etude::CorpusSpec>& corpora, bool allow = false) {
    return etude::SpeechDataset(corpora, frontend, {.data = {.allow_mixed_scales = allow}});
  };
  const fs::path kaldi = stored("kaldi", [](const Tensor& x) { return x; });
  const fs::path quieter = stored("quieter", [](const Tensor& x) { return x - std::log(100); });  // by 20 dB
  CHECK_NOTHROW(open({{audio}, {kaldi}, {quieter}}));
  const etude::Cmvn cmvn{open({{audio}}).cmvn().mean, std::vector(20, 6.5F)};  // the deviations of FunASR's models
  const auto with_cmvn =
      std::make_shared<etude::WavFrontend>(etude::WavFrontendOptions{.fbank = {.n_mels = 20}, .cmvn = cmvn});
  const auto open_with_cmvn = [&](const fs::path& path, bool allow = false) {
    return etude::SpeechDataset(path, with_cmvn, {.data = {.allow_mixed_scales = allow}});
  };
  CHECK_NOTHROW(open_with_cmvn(kaldi));
  CHECK_NOTHROW(open_with_cmvn(quieter));
  for (const fs::path& other : {stored("unit", [](const Tensor& x) { return x - (2 * std::log(32768)); }),
                                stored("cmvn", [](const Tensor& x) { return (x - x.mean(0)) / x.std(0); })}) {
    const auto names_it = ContainsSubstring("the stored features of " + other.string());
    CHECK_THAT(refusal_of([&] { open({{audio}, {other}}); }), names_it);
    CHECK_THAT(refusal_of([&] { open({{kaldi}, {other}}); }), names_it);
    CHECK_THAT(refusal_of([&] { open({{audio}}).require_same_scale(open({{other}})); }), names_it);
    CHECK_THAT(refusal_of([&] { open({{audio}, {other}}); }), ContainsSubstring("dataset_conf.allow_mixed_scales"));
    CHECK_NOTHROW(open({{audio}, {other}}, /*allow=*/true));
    CHECK_NOTHROW(open({{other}}).require_same_scale(open({{other}})));
    CHECK_THAT(refusal_of([&] { open_with_cmvn(other); }), names_it && ContainsSubstring("the model's CMVN"));
    CHECK_NOTHROW(open_with_cmvn(other, /*allow=*/true));
  }
  CHECK(open({{audio}}).for_training({.encode = letter_ids}).fingerprint().at("input") == "audio");
  CHECK(open({{kaldi}}).for_validation({.encode = letter_ids}).fingerprint().at("input") == "stored features");
}

}  // namespace
}  // namespace testing
