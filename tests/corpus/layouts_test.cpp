// Training from shards, features and a mixture, on any number of ranks and across a resume.
#include "etude/speech/fbank.hpp"
#include "support/corpora.hpp"
#include "support/ranks.hpp"

namespace testing {
namespace {

/// A Kaldi folder of matrices with four values in a frame.
fs::path write_kaldi_features(const TempDir& dir, int count) {
  using etude::detail::little_endian;
  etude::Rng rng(2);
  std::string ark;
  std::string scp;
  std::string text;
  for (int i = 0; i < count; ++i) {
    const auto rows = static_cast<std::int32_t>(rng.integer(5, 20));
    ark += c10::str("f", i, " ");
    scp += c10::str("f", i, " feats.ark:", ark.size(), "\n");
    text += c10::str("f", i, " aa\n");
    ark += std::string("\0BFM \4", 6) + little_endian(rows) + "\4" + little_endian(4);
    for (int value = 0; value < 4 * rows; ++value) {
      ark += little_endian(static_cast<float>(rng.uniform(10, 30)));
    }
  }
  dir.write("kaldi/feats.ark", ark);
  dir.write("kaldi/text", text);
  return dir.write("kaldi/feats.scp", scp).parent_path();
}

/// Net on each frame, with a loss that is a mean over the frames.
struct FrameNet : torch::nn::Module {
  std::shared_ptr<Net> net = register_module("net", make_net({.dropout = 0.1}));
  std::vector<std::string> trained_on;

  etude::StepOutput forward(const etude::SpeechBatch& batch) {
    trained_on.insert(trained_on.end(), batch.keys.begin(), batch.keys.end());
    const Tensor real = torch::arange(batch.speech.values.size(1)) < batch.speech.lengths.unsqueeze(1);
    const Tensor errors = net->predict(batch.speech.values / 20).squeeze(2) - batch.text.lengths.unsqueeze(1);
    return {.loss = errors.square().masked_select(real).mean(), .weight = batch.frames()};
  }
};

/// One run for each kind of corpus. "read" has the utterances that the loader has fetched, in its order.
const RankProgram kCorpusLayouts("corpus layouts", [](const Rank& rank) {
  const fs::path data = rank.job["data"].get<std::string>();
  const std::map<std::string, std::vector<etude::CorpusSpec>> kinds{
      {"shards", {{data / "s.list"}}},
      {"features", {{data / "kaldi"}}},
      {"mixture", {{data / "s.list", "shards", 1}, {data / "kaldi", "features", 2}}}};
  json results;
  for (const auto& [kind, corpora] : kinds) {
    etude::SpeechDatasetOptions options{.feature_cache_gb = 0};
    options.data.sampler = {.batch_type = etude::BatchType::length, .batch_size = 45, .sort_size = 8};
    options.data.loader.num_workers = 0;
    options.data.corpus = all_readers();
    options.data.epochs = {.epoch_updates = kind == "mixture" ? 4 : 0, .open_shards = 2, .shuffle_buffer = 16};
    const etude::SpeechDataset dataset(corpora, std::make_shared<etude::Fbank>(etude::FbankOptions{.n_mels = 4}),
                                       options);
    std::vector<std::string> read;
    const auto encode = [&](const etude::Utterance& utterance) {
      read.push_back(utterance.key);
      return etude::TokenIds(utterance.target.size(), 1);
    };
    const auto model = std::make_shared<FrameNet>();
    SavingRig rig = rank.rig("ddp", json::object(), kind);
    rig.after = preempt_at(rank.job.value("stop", -1));
    const auto loader = dataset.for_training({.encode = encode, .augment = {.time_stretch = 0.2, .offset = 1}});
    read.clear();  // the filter has counted each transcript's tokens
    const etude::Summary summary = rig.fit(model, {.max_epoch = 2, .accum_grad = 4 / rank.world.size()}, loader);
    results[kind] = {{"weights", weights_of(model)},
                     {"utterances", summary.utterances},
                     {"read", read},
                     {"trained_on", model->trained_on}};
  }
  return results;
});

TEST_CASE("shards, features and a mixture train alike as 1 x 4, 2 x 2 and 4 x 1, and across a resume") {
  const TempDir data;
  write_shards(data, "s", {30, 3, 17});
  write_kaldi_features(data, 47);
  const json job{{"data", data.path()}};
  json stopped = job;
  stopped["stop"] = 2;
  const json truth = kCorpusLayouts.alone(job);
  CHECK(truth["shards"]["utterances"] == 100);
  CHECK(truth["features"]["utterances"] == 94);

  const TempDir same;
  const json before = kCorpusLayouts.alone(stopped, same.path());
  const json after = kCorpusLayouts.alone(job, same.path());
  const TempDir moved;
  kCorpusLayouts.run(2, stopped, moved.path());
  const std::array layouts{kCorpusLayouts.run(2, job), kCorpusLayouts.run(4, job),
                           kCorpusLayouts.run(4, job, moved.path())};
  for (const char* kind : {"shards", "features", "mixture"}) {
    INFO(kind);
    CHECK((after[kind]["weights"] == truth[kind]["weights"]));
    const std::vector<std::string> all = truth[kind]["read"];
    const std::int64_t passed = std::ssize(before[kind]["trained_on"]);
    REQUIRE((passed > 0 && passed < 40));
    CHECK((after[kind]["read"] == std::vector(all.begin() + passed, all.end())));
    for (const std::vector<json>& ranks : layouts) {
      for (const json& rank : ranks) {
        CHECK(distance(rank[kind]["weights"], truth[kind]["weights"]) < 1e-5);
        CHECK(rank[kind]["utterances"] == truth[kind]["utterances"]);
        CHECK((rank[kind]["read"] == rank[kind]["trained_on"]));
      }
    }
  }
}

TEST_CASE("a batch of a mixture names each utterance's corpus, and stored features must fit the front end") {
  const TempDir dir;
  const std::vector<etude::CorpusSpec> corpora{{write_shards(dir, "s", {5}), "s"}, {write_kaldi_features(dir, 4), "f"}};
  const auto first_batch = [&](std::int64_t n_mels, const std::vector<double>& speeds = {}) {
    const etude::SpeechDataset dataset(corpora, std::make_shared<etude::Fbank>(etude::FbankOptions{.n_mels = n_mels}),
                                       {.data = {.speed_perturb = speeds, .corpus = all_readers()}});
    return dataset.for_training({.encode = [](const etude::Utterance&) { return etude::TokenIds{1}; }})
        .stream()
        .next()
        .value();
  };
  const etude::SpeechBatch batch = first_batch(4).to(torch::kCPU);
  REQUIRE(batch.corpora.size() == 9);
  for (std::size_t i = 0; i < 9; ++i) {
    CHECK(batch.corpora[i] == batch.keys[i].substr(0, 1));
  }
  CHECK_THAT(refusal_of([&] { first_batch(8); }),
             ContainsSubstring("feats.scp:") && ContainsSubstring("have 4 values in a frame"));
  CHECK_THAT(refusal_of([&] { first_batch(4, {0.9}); }), ContainsSubstring("turn speed_perturb off"));
}

TEST_CASE("use_features takes a small corpus's features, though it has audio too") {
  const TempDir dir;
  const fs::path folder = write_kaldi_features(dir, 1);
  dir.write("kaldi/wav.scp", "f0 " + dir.write("a.wav", wav_bytes(30)).string() + "\n");
  for (const bool use_features : {false, true}) {
    int stored = 0;
    etude::SpeechDataset(folder, std::make_shared<etude::Fbank>(etude::FbankOptions{.n_mels = 4}),
                         {.data = {.corpus = {.use_features = use_features}}})
        .for_each([&](const etude::Utterance& utterance) {
          stored += utterance.kind == etude::SourceKind::features ? 1 : 0;
        });
    CHECK(stored == (use_features ? 1 : 0));
  }
}

TEST_CASE("slow storage gives the warning about waiting for data, and a whole epoch") {
  const TempDir dir;
  const etude::CorpusSampler sampler(etude::Corpus(write_shards(dir, "s", {50, 50}, 1), all_readers()),
                                     {.batch_size = 1});
  const auto read_slowly = [&](const etude::Indices& indices, etude::Rng&) {
    std::this_thread::sleep_for(std::chrono::milliseconds(55));
    return make_batches({1}, etude::read_audio(sampler[indices[0]], 16000).size())[0];
  };
  Rig rig;
  CHECK(rig.fit(make_net(), {.max_epoch = 1}, etude::Loader(sampler, read_slowly, {.num_workers = 1})).utterances ==
        100);
  CHECK_THAT(rig.log.text(), ContainsSubstring("training waits for its data"));
}

}  // namespace
}  // namespace testing
