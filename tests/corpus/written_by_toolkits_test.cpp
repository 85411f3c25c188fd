// Shards and features that the toolkits' own code has written.
#include "support/corpora.hpp"
#include "support/python.hpp"

namespace testing {
namespace {

/// The utterances of an epoch by key, each of which must come once.
std::map<std::string, etude::Utterance> epoch_by_key(const std::string& path) {
  const etude::Corpus corpus(path, all_readers());
  CHECK(etude::needs_index(path));
  CHECK(faults_of(corpus).empty());
  const etude::CorpusSampler sampler(corpus, {.batch_size = 2});
  std::map<std::string, etude::Utterance> found;
  for (const etude::Indices& batch :
       etude::Loader(sampler, [](const etude::Indices& indices, etude::Rng&) { return indices; })) {
    for (const std::size_t index : batch) {
      CHECK(found.emplace(sampler[index].key, sampler[index]).second);
    }
  }
  return found;
}

TEST_CASE("what webdataset, Lhotse and kaldiio write has the utterances of the manifest", "[peer]") {
  const TempDir dir;
  const fs::path plain = write_tones(dir, "é", 7);
  const nlohmann::json written = run_peer("corpora.py", "webdataset lhotse kaldiio lilcom h5py", {plain, dir / "out"});
  const etude::Manifest truth = etude::read_manifest(plain);
  REQUIRE(written["audio"].size() == 10);
  for (const std::string path : written["audio"]) {
    INFO(path);
    const auto found = epoch_by_key(path);
    REQUIRE(found.size() == truth.size());
    for (const etude::Utterance& utterance : truth.utterances) {
      const etude::Utterance& theirs = found.at(utterance.key);
      CHECK(theirs.target == utterance.target);
      CHECK(theirs.source_len == utterance.source_len);
      etude::Utterance same_channel = utterance;
      same_channel.channel = theirs.channel;
      CHECK((etude::read_audio(theirs, 16000) == etude::read_audio(same_channel, 16000)));
    }
  }
  CHECK(std::ranges::none_of(fs::directory_iterator(dir / "out/shar"),
                             [](const auto& item) { return item.is_directory(); }));

  const etude::WeightsFile matrices(dir / "out/truths.safetensors");
  REQUIRE(written["features"].size() == 13);
  for (const auto& [name, path] : written["features"].get<Members>()) {
    INFO(name);
    const auto found = epoch_by_key(path);
    REQUIRE(found.size() == truth.size());
    for (const etude::Utterance& utterance : truth.utterances) {
      const Tensor features = etude::read_features(found.at(utterance.key));
      const Tensor theirs = matrices.read(name + "/" + utterance.key);
      CHECK(found.at(utterance.key).target == utterance.target);
      CHECK(std::abs(found.at(utterance.key).source_len - theirs.size(0)) <= 1);
      REQUIRE(features.sizes() == theirs.sizes());
      const bool is_computed = name.starts_with("compressed") || found.at(utterance.key).unit_scale;
      CHECK((features - theirs).abs().max().item<double>() <= (is_computed ? 1e-5 : 0));
    }
  }
  CHECK_THAT(refusal_of([&] { etude::Corpus(dir / "out/lilcom.jsonl.gz"); }),
             ContainsSubstring("lhotse copy-feats -t numpy_files"));
  CHECK_THAT(
      refusal_of([&] { etude::Corpus(dir / "out/shar-lilcom", {.use_features = true, .list_tar = etude::list_tar}); }),
      ContainsSubstring("{'features': 'numpy'}"));

  std::multiset<std::string> overlapping;
  etude::Corpus(dir / "out/shar-overlaps", all_readers()).for_each([&](const etude::Utterance& u) {
    overlapping.insert(u.target);
  });
  CHECK(overlapping == std::multiset<std::string>{"0", "1", "2", "3"});

  fs::remove(dir / "out/shar/recording.000000.tar");
  CHECK_THAT(faults_of(etude::Corpus(dir / "out/shar", all_readers())),
             ContainsSubstring("recording.000000.tar: it is missing, which loses 4"));
  fs::resize_file(dir / "out/shar/cuts.000000.jsonl.gz", 40);
  CHECK_THAT(faults_of(etude::Corpus(dir / "out/shar", all_readers())),
             ContainsSubstring("cuts.000000.jsonl.gz is a gzip file that is damaged"));
}

}  // namespace
}  // namespace testing
