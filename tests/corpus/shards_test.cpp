// How shards are named and read, and what becomes of bad ones.
#include "etude/speech/fbank.hpp"
#include "support/corpora.hpp"

namespace testing {
namespace {

using Keys = std::vector<std::string>;

TEST_CASE("members are grouped as WeNet and WebDataset group them") {
  const TempDir dir;
  const std::string wav = wav_bytes(12);
  const etude::Corpus corpus(
      write_tar(dir / "no extension",
                {{"talk.1.txt", "\xef\xbb\xbfONE\r\n"},
                 {"talk.1.wav", wav},
                 {"talk.2.txt", "TWO"},
                 {"talk.2.wav", wav},
                 {"./d.x/é.16k.WAV", wav},
                 {"./d.x/é.json", R"({"text": "THREE", "speaker": 4, "snr": NaN, "word": "\"NaN"})"},
                 {"._k.wav", "macOS"},
                 {"README", ""},
                 {"__meta__/a.txt", ""},
                 {"k.audio.wav", wav},
                 {"k.normalized.txt", "FOUR"},
                 {"../../evil.wav", wav},
                 {"../../evil.txt", "FIVE"}}),
      all_readers());
  CHECK(keys_in(corpus) == Keys{"talk.1", "talk.2", "d.x/é", "k", "../../evil"});
  CHECK(faults_of(corpus).empty());
  const std::vector<float> truth = etude::read_audio(dir.write("plain.wav", wav), 16000);
  for (std::size_t i = 0; i < corpus.size(); ++i) {
    CHECK(corpus[i].target == Keys{"ONE", "TWO", "THREE", "FOUR", "FIVE"}[i]);
    CHECK(corpus[i].source_len == 12);
    CHECK(corpus[i].audio_path() == dir / "no extension");
    CHECK((etude::read_audio(corpus[i], 16000) == truth));
  }
  CHECK(corpus[2].extras() == nlohmann::json{{"speaker", 4}, {"snr", nullptr}, {"word", "\"NaN"}});
}

TEST_CASE("shards may be named by a list, a folder or a pattern") {
  const TempDir dir;
  const fs::path list = write_shards(dir, "s", {2, 1, 3});
  const Keys truth{"s0-0", "s0-1", "s1-0", "s2-0", "s2-1", "s2-2"};
  dir.write("s/0.tar.md5", "a checksum");
  for (const fs::path& path :
       {list, dir / "s", dir / "s/{0..2}.tar", dir.write("relative.tar.list", "s/{0,1}.tar\r\n\r\ns/2.tar")}) {
    CHECK(etude::needs_index(path));
    CHECK(keys_in(etude::Corpus(path, all_readers())) == truth);
  }
  write_tar(dir / "s/3.tar", {{"n.txt", ""}, {"n.wav", wav_bytes(3)}});
  CHECK(etude::Corpus(dir / "s", all_readers()).size() == 7);

  const fs::path plain = write_lengths(dir, "u", 100);
  CHECK(!etude::needs_index(plain, 1));
  CHECK(etude::needs_index(plain, 0.001));
  const auto refusal = [&](const std::string& lines) {
    return refusal_of([&] { etude::Corpus(dir.write("bad.list", lines), all_readers()); });
  };
  CHECK_THAT(refusal("s/0.tar\ns/./0.tar"), ContainsSubstring("is named twice"));
  CHECK_THAT(refusal("s/0.tar\npipe:cat s/1.tar"), ContainsSubstring("bad.list:2: this is a URL or a command"));
  CHECK_THAT(refusal("t/0.tar"), ContainsSubstring("no utterance that can be read") && ContainsSubstring("is missing"));
  CHECK_THAT(refusal_of([&] { etude::Corpus(list, {.index_dir = dir / "other"}); }), ContainsSubstring("list_tar"));
}

TEST_CASE("a shard that is cut anywhere is named, and its whole utterances are kept") {
  const TempDir dir;
  const fs::path list = write_shards(dir, "s", {1, 4}, /*most_frames=*/4);
  const std::string whole = read_file(dir / "s/1.tar");
  const etude::Corpus truth(list, all_readers());
  const std::uint64_t end = (truth[4].offset + truth[4].bytes + 511) / 512 * 512;
  for (std::uint64_t cut = 0; cut <= end; cut += 256) {
    dir.write("s/1.tar", whole.substr(0, cut));
    const etude::Corpus corpus(list, all_readers());
    INFO("cut at " << cut << ": " << faults_of(corpus));
    std::size_t kept = 1;
    while (kept < 5 && truth[kept].offset + truth[kept].bytes <= cut) {
      ++kept;
    }
    CHECK(corpus.size() == kept);
    REQUIRE(corpus.unreadable().size() == 1);
    CHECK(corpus.unreadable()[0].key == dir / "s/1.tar");
  }
}

TEST_CASE("a shard with a stretch of zeros is damaged, and two that were joined are not") {
  const TempDir dir;
  write_shards(dir, "s", {12}, /*most_frames=*/40);
  const std::string whole = read_file(dir / "s/0.tar");
  const etude::Corpus truth(dir / "s", all_readers());
  for (const std::uint64_t end : {truth[8].offset - 1536, whole.size()}) {
    const std::uint64_t start = truth[2].offset + 100;
    dir.write("s/0.tar", std::string(whole).replace(start, end - start, end - start, '\0'));
    const etude::Corpus corpus(dir / "s", all_readers());
    CHECK(corpus.size() == 2);
    CHECK_THAT(faults_of(corpus), ContainsSubstring("0.tar: it is damaged"));
  }
  const etude::Corpus joined(dir.write("joined.tar", whole + whole), all_readers());
  CHECK(joined.size() == 12);
  CHECK(joined.rejects().size() == 12);  // the second half repeats the first
  CHECK(faults_of(joined).empty());
}

TEST_CASE("unreadable utterances with one key each count") {
  const TempDir dir;
  for (const std::uint64_t shard : {1, 2}) {
    write_tar(dir / c10::str("s/", shard, ".tar"), {{"1.wav", wav_bytes(5)},
                                                    {"2.wav", wav_bytes(5, shard).substr(0, 99)},
                                                    {"2.txt", ""},
                                                    {"3.wav", wav_bytes(5, shard)},
                                                    {"3.txt", ""}});
  }
  const etude::SpeechDataset dataset(dir / "s", std::make_shared<etude::Fbank>(),
                                     {.data = {.corpus = all_readers()}, .max_unreadable = 4});
  std::set<std::string> keys;
  for (const etude::Reject& reject : etude::dry_run(dataset.for_training({.encode = [](const etude::Utterance&) {
                                       return etude::TokenIds{};
                                     }})).unreadable) {
    keys.insert(reject.key);
  }
  CHECK(keys.size() == 4);
}

TEST_CASE("a size in a header is not believed") {
  const TempDir dir;
  std::string tar = read_file(write_tar(dir / "a.tar", {{"a.txt", "A"}, {"a.wav", wav_bytes(5)}, {"b.txt", "B"}}));
  const std::size_t header = tar.find("b.txt");
  tar.replace(header + 124, 11, "77777777777").replace(header + 148, 8, 8, ' ');
  const int sum = std::accumulate(&tar[header], &tar[header + 512], 0);
  tar.replace(header + 148, 6, c10::str(std::oct, std::setw(6), std::setfill('0'), sum));
  const etude::Corpus corpus(dir.write("a.tar", tar), all_readers());
  CHECK(keys_in(corpus) == Keys{"a"});
  CHECK_THAT(faults_of(corpus), ContainsSubstring("cut short after 2 members"));

  const std::string matrix("\0BFM \4\xff\xff\xff\x0f\4\xff\xff\xff\x0f", 15);
  const etude::Utterance huge{.source = dir.write("huge.mat", matrix), .kind = etude::SourceKind::features};
  CHECK_THAT(refusal_of([&] { etude::read_features(huge); }), ContainsSubstring("the matrix is damaged or cut short"));
}

TEST_CASE("missing shards and members without a partner are named, and count against max_unreadable") {
  const TempDir dir;
  const fs::path list = write_shards(dir, "s", {3, 1, 2});
  const std::string lost = read_file(dir / "s/1.tar");
  fs::remove(dir / "s/1.tar");
  write_tar(dir / "s/2.tar",
            {{"mute.txt", "A"}, {"bare.wav", wav_bytes(5)}, {"noise.txt", "A"}, {"noise.wav", std::string(99, 'x')}});
  const etude::CorpusSampler sampler(etude::Corpus(list, all_readers()), {.batch_size = 1});
  const etude::Loader loader(sampler, [](const etude::Indices&, etude::Rng&) { return make_batches({1})[0]; });
  CHECK_THAT(refusal_of([&] { Rig{}.fit(make_net(), {.max_unreadable = 3}, loader); }),
             ContainsSubstring("1.tar' is unreadable (it is missing") && ContainsSubstring("that makes 4"));
  Rig rig;
  const etude::Summary summary = rig.fit(make_net(), {.max_epoch = 2, .max_unreadable = 4}, loader);
  CHECK(summary.unreadable_utterances == 4);
  CHECK(summary.utterances == 6);
  for (const char* words : {"'mute'", "but no recording", "'bare'", "2.tar:2: it has no transcript", "'noise'"}) {
    CHECK_THAT(rig.log.text(), ContainsSubstring(words));
  }
  CHECK(etude::dry_run(loader).unreadable.size() == 4);
  dir.write("s/1.tar", lost);
  CHECK(etude::Corpus(list, all_readers()).size() == 4);
}

TEST_CASE("a compressed shard is refused with a command that mends it") {
  const TempDir dir;
  write_shards(dir, "s", {2});
  output_of({"gzip", dir / "s/0.tar"});
  CHECK_THAT(refusal_of([&] { etude::Corpus(dir / "s", all_readers()); }),
             ContainsSubstring("`gunzip < 0.tar.gz > NEW.tar`"));
  output_of({"gunzip", dir / "s/0.tar.gz"});
  CHECK(etude::Corpus(dir / "s", all_readers()).size() == 2);
  CHECK_THAT(refusal_of([&] { etude::Corpus(dir.write("a.tar.zst", "\x28\xb5\x2f\xfd...")); }),
             ContainsSubstring("unzstd"));
}

TEST_CASE("NeMo's tarred set is read through its manifest, in any order of the rows") {
  const TempDir dir;
  write_tar(dir / "t/audio_0.tar", {{"long.wav", wav_bytes(100, 1)}, {"spare.wav", wav_bytes(5)}});
  write_tar(dir / "t/audio_1.tar", {{"b.wav", wav_bytes(20, 2)}});
  dir.write("t/tarred_audio_manifest.json",
            R"({"audio_filepath": "long.wav", "offset": 0, "duration": 0.4, "text": "A", "shard_id": 0}
{"audio_filepath": "b.wav", "duration": 0.2, "text": "B", "shard_id": 1}
{"audio_filepath": "long-sub1.wav", "offset": 0.5, "duration": 0.3, "text": "C", "shard_id": 0}
{"audio_filepath": "gone.wav", "duration": 1, "text": "D", "shard_id": 2})");
  const etude::Corpus corpus(dir / "t", all_readers());
  CHECK(keys_in(corpus) == Keys{"long.wav@0.0", "long-sub1.wav@0.5", "b.wav"});
  const std::vector<float> whole = etude::read_audio(dir.write("long.wav", wav_bytes(100, 1)), 16000);
  CHECK((etude::read_audio(corpus[1], 16000) == std::vector(whole.begin() + 8000, whole.begin() + 12800)));
  CHECK_THAT(faults_of(corpus), ContainsSubstring("audio_2.tar: it is missing, which loses 1"));
  CHECK(corpus.rejects().at(0).key == "spare.wav");
  CHECK(keys_in(etude::Corpus(dir / "t/audio__OP_1..1_CL_.tar", all_readers())) == Keys{"b.wav"});
  write_tar(dir / "t/audio_3.tar", {{"unlisted.wav", wav_bytes(5)}});
  CHECK(etude::Corpus(dir / "t", all_readers()).rejects().at(1).key == "unlisted.wav");
}

}  // namespace
}  // namespace testing
