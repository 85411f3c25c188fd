// Everything in a corpus is either read or named.
#include "etude/data/features.hpp"
#include "support/corpora.hpp"
#include "support/working_folder.hpp"

namespace testing {
namespace {

using KeyList = std::vector<std::string>;

KeyList rejected_by(const etude::Corpus& corpus) {
  KeyList keys;
  for (const etude::Reject& reject : corpus.rejects()) {
    keys.push_back(reject.key);
  }
  return keys;
}

/// A transcript and a recording for each key. `seed` chooses the sound.
Members pairs_for(const KeyList& keys, std::uint64_t seed = 0) {
  Members members;
  for (const std::string& key : keys) {
    members.emplace_back(key + ".txt", "A");
    members.emplace_back(key + ".wav", wav_bytes(5, seed++));
  }
  return members;
}

std::string nemo_row(const std::string& audio, int shard, const nlohmann::json& more = nlohmann::json::object()) {
  nlohmann::json row{{"audio_filepath", audio}, {"duration", 0.05}, {"text", "A"}, {"shard_id", shard}};
  row.update(more);
  return row.dump() + "\n";
}

TEST_CASE("utterances that a shard has as links are named, with the command that stores them") {
  const TempDir dir;
  for (const auto& [name, content] : pairs_for({"a", "b", "c"})) {
    dir.write((name.starts_with('a') ? "folder/" : "elsewhere/") + name, content);
  }
  fs::create_symlink(dir / "elsewhere/b.wav", dir / "folder/b.wav");
  fs::create_symlink(dir / "elsewhere/b.txt", dir / "folder/b.txt");
  fs::create_hard_link(dir / "folder/a.wav", dir / "folder/d.wav");
  fs::create_hard_link(dir / "folder/a.txt", dir / "folder/d.txt");
  fs::create_symlink(dir / "elsewhere", dir / "folder/more");
  output_of({"tar", "--sort=name", "-cf", dir / "links.tar", "-C", dir / "folder", "."});
  const etude::Corpus corpus(dir / "links.tar", all_readers());
  CHECK(keys_in(corpus) == KeyList{"a"});
  REQUIRE(corpus.unreadable().size() == 3);
  for (const etude::Reject& reject : corpus.unreadable()) {
    CHECK_THAT(reject.reason, ContainsSubstring("`tar -h --hard-dereference`"));
  }
  output_of({"tar", "-h", "--hard-dereference", "--sort=name", "-cf", dir / "links.tar", "-C", dir / "folder", "."});
  CHECK(keys_in(etude::Corpus(dir / "links.tar", all_readers())) == KeyList{"a", "b", "d", "more/b", "more/c"});
}

TEST_CASE("each tar file under a folder is read or named, also when it comes later") {
  const TempDir dir;
  write_tar(dir / "s/a.tar", pairs_for({"a"}));
  write_tar(dir / "s/c.TAR", pairs_for({"c"}));
  CHECK(keys_in(etude::Corpus(dir / "s", all_readers())) == KeyList{"a", "c"});
  write_tar(dir / "s/part2/b.tar", pairs_for({"b"}));
  write_tar(dir / "s/d.tar.1", pairs_for({"d"}));
  fs::create_symlink(dir / "s", dir / "s/part2/loop");
  const etude::Corpus corpus(dir / "s", all_readers());
  CHECK(corpus.unreadable().size() == 2);
  CHECK_THAT(faults_of(corpus), ContainsSubstring("part2/b.tar: ") && ContainsSubstring("d.tar.1: "));
  const etude::Corpus listed(dir.write("all.list", "s\ns/part2\ns/d.tar.1\n"), all_readers());
  CHECK(keys_in(listed) == KeyList{"a", "c", "b", "d"});
  CHECK(faults_of(listed).empty());
}

TEST_CASE("a repeat in shards is left out by name, and another utterance with the same key is kept") {
  const TempDir dir;
  write_tar(dir / "s/a.tar", pairs_for({"0", "1"}));
  fs::copy(dir / "s/a.tar", dir / "s/b copy.tar");
  write_tar(dir / "s/c.tar", pairs_for({"0", "1"}, /*seed=*/7));
  const etude::Corpus corpus(dir / "s", all_readers());
  CHECK(rejected_by(corpus) == KeyList{"0", "1"});
  REQUIRE(keys_in(corpus) == KeyList{"0", "1", "0", "1"});
  CHECK((etude::read_audio(corpus[3], 16000) == etude::read_audio(dir.write("8.wav", wav_bytes(5, 8)), 16000)));

  dir.write("new/0.wav", wav_bytes(5, 0));
  dir.write("new/0.txt", "CORRECTED");
  output_of({"tar", "-rf", dir / "s/a.tar", "-C", dir / "new", "0.txt", "0.wav"});
  const etude::Corpus appended(dir / "s/a.tar", all_readers());
  CHECK(rejected_by(appended) == KeyList{"0"});
  REQUIRE(keys_in(appended) == KeyList{"1", "0"});
  CHECK(appended[1].target == "CORRECTED");

  const fs::path joined = dir.write("joined.tar", read_file(dir / "s/b copy.tar") + read_file(dir / "s/c.tar"));
  CHECK(etude::Corpus(joined, all_readers()).size() == 4);
}

TEST_CASE("a shard that is left over from before the transcripts were corrected is refused") {
  const TempDir dir;
  write_tar(dir / "s/0.tar", pairs_for({"a", "b"}));
  write_tar(dir / "s/1.tar", {{"b.txt", "OLD"}, {"b.wav", wav_bytes(5, 1)}});
  CHECK_THAT(refusal_of([&] { etude::Corpus(dir / "s", all_readers()); }),
             ContainsSubstring("1.tar:1: 'b' is also at ") && ContainsSubstring("0.tar:2, with the same recording"));
  std::string other = wav_bytes(5, 1);
  other.back() ^= 1;
  write_tar(dir / "s/1.tar", {{"b.txt", "ANOTHER"}, {"b.wav", other}, {"c.txt", "A"}, {"c.wav", wav_bytes(90, 1)}});
  CHECK(keys_in(etude::Corpus(dir / "s", all_readers())) == KeyList{"a", "b", "b", "c"});

  for (const int shard : {0, 1}) {
    write_tar(dir / c10::str("t/audio_", shard, ".tar"), {{"x.wav", other}});
  }
  dir.write("t/tarred_audio_manifest.json", nemo_row("x.wav", 0) + nemo_row("x.wav", 1, {{"text", "TRANSLATED"}}));
  CHECK(etude::Corpus(dir / "t", all_readers()).size() == 2);
}

TEST_CASE("a tarred set to which NeMo has added shards is read by its newest manifest, unless another is named") {
  const TempDir dir;
  std::string rows;
  KeyList keys;
  for (const int version : {0, 1, 2}) {
    keys.push_back(c10::str(version, ".wav"));
    write_tar(dir / c10::str("t/audio_", version, ".tar"), {{keys.back(), wav_bytes(5, version)}});
    CHECK((version == 0 || etude::Corpus(dir / "t", all_readers()).size() == keys.size() - 1));
    rows += nemo_row(keys.back(), version);
    dir.write(c10::str("t/tarred_audio_manifest", version > 0 ? c10::str("_version_", version) : "", ".json"), rows);
    CHECK(keys_in(etude::Corpus(dir / "t", all_readers())) == keys);
  }
  CHECK(keys_in(etude::Corpus(dir / "t/audio_{1..2}.tar", all_readers())) == KeyList{"1.wav", "2.wav"});
  CHECK(keys_in(etude::Corpus(dir / "t/tarred_audio_manifest.json", all_readers())) == KeyList{"0.wav"});
  etude::CorpusOptions stored = all_readers();
  stored.reader_version = 1;
  CHECK(keys_in(etude::Corpus(dir / "t", stored)) == KeyList{"0.wav"});
}

TEST_CASE("a key may start with a dot, and members that make no utterance are named") {
  const TempDir dir;
  Members members = pairs_for({".a", "..b.1", "c"});
  members.insert(members.end(), {{"._c.wav", "macOS"},
                                 {".DS_Store", ""},
                                 {"c.flac", "x"},
                                 {"inner.tar", "x"},
                                 {"raw", "x"},
                                 {"v.txt", "A"},
                                 {"v.ape", "x"}});
  const etude::Corpus corpus(write_tar(dir / "a.tar", members), all_readers());
  CHECK(keys_in(corpus) == KeyList{".a", "..b.1", "c"});
  CHECK(rejected_by(corpus) == KeyList{"raw", "c.flac", "inner.tar"});
  CHECK_THAT(faults_of(corpus), ContainsSubstring("v.ape is in no format") && ContainsSubstring("ffmpeg"));
}

TEST_CASE("NeMo's _skipme leaves a row out if Python takes it for true") {
  const TempDir dir;
  std::string rows;
  int number = 0;
  for (const nlohmann::json& mark : nlohmann::json::parse(R"([false, 0, "", null, true, 1, "low score"])")) {
    rows += nemo_row(std::to_string(number++), 0, {{"_skipme", mark}});
  }
  const etude::Corpus corpus(dir.write("m.json", rows));
  CHECK(keys_in(corpus) == KeyList{"0", "1", "2", "3"});
  CHECK(rejected_by(corpus) == KeyList{"4", "5", "6"});
  CHECK(etude::read_manifest(dir / "m.json").rejects.size() == 3);
}

TEST_CASE("NeMo's tarred set may have padded numbers, other extensions and a filtered manifest") {
  const TempDir dir;
  write_tar(dir / "t/audio_000.tar", {{"x.flac", wav_bytes(5, 1)}, {"filtered.flac", "x"}, {"skipped.flac", "x"}});
  write_tar(dir / "t/audio_001.tar", {{"y.wav", wav_bytes(5, 2)}});
  write_tar(dir / "t/audio_002.tar", {{"all filtered.wav", "x"}});
  const std::string first = nemo_row("x.wav", 0) + nemo_row("skipped.wav", 0, {{"_skipme", 1}});
  const std::string second = nemo_row("/data/y.wav", 1);
  const bool sharded = GENERATE(false, true);
  if (sharded) {
    dir.write("t/sharded_manifests/manifest_000.json", first);
    dir.write("t/sharded_manifests/manifest_001.json", second);
    dir.write("t/sharded_manifests/manifest_002.json", "");
  } else {
    dir.write("t/tarred_audio_manifest.json", first + second);
  }
  for (const char* path :
       {"t", "t/audio_{000..002}.tar", sharded ? "t/sharded_manifests" : "t/tarred_audio_manifest.json"}) {
    CAPTURE(sharded, path);
    const etude::Corpus corpus(dir / path, all_readers());
    REQUIRE(keys_in(corpus) == KeyList{"x.wav", "/data/y.wav"});
    CHECK(faults_of(corpus).empty());
    CHECK(rejected_by(corpus) == KeyList{"skipped.wav", "filtered.flac", "all filtered.wav"});
    CHECK((etude::read_audio(corpus[0], 16000) == etude::read_audio(dir.write("x.wav", wav_bytes(5, 1)), 16000)));
  }
}

/// Kaldi's archive of one matrix of 10 rows, each of which holds its number less 12.
std::string counting_archive() {
  using etude::detail::little_endian;
  std::string bytes = std::string("a \0BFM \4", 8) + little_endian(10) + "\4" + little_endian(1);
  for (int row = 0; row < 10; ++row) {
    bytes += little_endian(static_cast<float>(row - 12));
  }
  return bytes;
}

TEST_CASE("a Kaldi range that ends up to three rows late is cut off") {
  const TempDir dir;
  dir.write("f.ark", counting_archive());
  dir.write("text", "a A\nb A\nc A\n");
  const etude::Corpus corpus(dir.write("feats.scp", "a f.ark:2[6:10]\nb f.ark:2[6:12]\nc f.ark:2[6:13]\n"));
  for (const std::size_t place : {0, 1}) {
    CHECK(corpus[place].source_len == 4);
    CHECK(etude::read_features(corpus[place]).flatten().equal(torch::arange(-6.0F, -2.0F)));
  }
  CHECK_THAT(refusal_of([&] { etude::read_features(corpus[2]); }), ContainsSubstring("ends before the utterance"));
}

TEST_CASE("Lhotse's own filterbanks are raised to Kaldi's scale, and those that it has imported are not") {
  const TempDir dir;
  dir.write("f.ark", counting_archive());
  dir.write("feats.scp", "a f.ark:2\n");
  const auto [type, path, rise] =
      GENERATE(table<std::string, std::string, double>({{"kaldi-fbank", "feats.scp", 20.7944},
                                                        {"fbank", "feats.scp", 20.7944},
                                                        {"kaldi-fbank", "f.ark:2", 0},
                                                        {"whisper-fbank", "feats.scp", 0}}));
  nlohmann::json cut =
      nlohmann::json::parse(R"({"id": "a", "duration": 0.1, "supervisions": [{"duration": 0.1, "text": "A"}],
      "features": {"duration": 0.1, "sampling_rate": 16000, "frame_shift": 0.01, "storage_type": "kaldiio", "storage_key": "a"}})");
  cut["features"].update({{"type", type}, {"storage_path", path}});
  const etude::Corpus corpus(dir.write("cuts.json", cut.dump()));
  CHECK(etude::read_features(corpus[0])[0].item<double>() == Approx(rise - 12).margin(1e-4));
}

TEST_CASE("an index sees an edited transcript file and a trimmed recording") {
  const TempDir dir;
  dir.write("a.wav", wav_bytes(90));
  dir.write("a.txt", "OLD");
  const fs::path path = dir.write("m.json", R"({"audio_filepath": "a.wav", "text_filepath": "a.txt"})");
  CHECK(etude::Corpus(path)[0].target == "OLD");
  dir.write("a.txt", "NEWER");
  CHECK(etude::Corpus(path)[0].target == "NEWER");
  dir.write("a.wav", wav_bytes(30));
  CHECK(etude::Corpus(path)[0].source_len == 30);
}

TEST_CASE("a path that names two different files is refused") {
  const TempDir dir;
  dir.write("here/wav/1.wav", wav_bytes(5, 1));
  dir.write("data/wav/1.wav", wav_bytes(5, 1));
  const fs::path path = dir.write("data/m.jsonl", R"({"source": "wav/1.wav", "target": "A", "source_len": 5})");
  write_tar(dir / "here/a.tar", pairs_for({"a"}));
  write_tar(dir / "data/a.tar", pairs_for({"b"}));
  const WorkingFolder inside(dir / "here");
  const etude::Corpus equal(path);
  CHECK(etude::read_audio(equal[0], 16000).size() == 800);
  dir.write("data/wav/1.wav", wav_bytes(5, 2));
  const auto names_both = ContainsSubstring("is both in the working folder and beside");
  CHECK_THAT(refusal_of([&] { etude::read_manifest(path); }), names_both && ContainsSubstring("m.jsonl:1"));
  CHECK_THAT(refusal_of([&] { etude::read_audio(equal[0], 16000); }), names_both);
  CHECK_THAT(refusal_of([&] { etude::Corpus(dir.write("data/list", "a.tar"), all_readers()); }), names_both);
}

TEST_CASE("a Kaldi recording without a segment is named") {
  const TempDir dir;
  dir.write("wav.scp", "r r.wav\nidle idle.wav\n");
  dir.write("segments", "a r 0 1\n");
  dir.write("text", "a A\n");
  const etude::Manifest manifest = etude::read_manifest(dir.path());
  REQUIRE(manifest.rejects.size() == 1);
  CHECK(manifest.rejects[0].key == "idle");
}

TEST_CASE("the rules of version 1 give a stored run the utterances and the samples that it began with") {
  const TempDir dir;
  const std::string stereo = read_file(write_audio(dir / "a.wav", tone(300, 8000, 0.1), 8000, 2));
  write_tar(dir / "s/a.tar", {{".a.txt", "A"}, {".a.wav", stereo}, {"b.txt", "A"}, {"b.wav", stereo}});
  fs::copy(dir / "s/a.tar", dir / "s/copy.tar");
  write_tar(dir / "s/c.TAR", pairs_for({"c"}));
  write_tar(dir / "s/more/d.tar", pairs_for({"d"}));
  etude::CorpusOptions options = all_readers();
  options.reader_version = 1;
  const etude::Corpus corpus(dir / "s", options);
  CHECK(corpus.index_path().string().ends_with(".v1.index"));
  REQUIRE(keys_in(corpus) == KeyList{"b", "b"});
  CHECK(faults_of(corpus).empty());
  CHECK((etude::read_audio(corpus[0], 16000) == etude::resample(etude::read_audio(dir / "a.wav", 8000), 8000, 16000)));
  const fs::path skipped = dir.write("m.json", nemo_row("a.wav", 0, {{"_skipme", true}}));
  CHECK(etude::Corpus(etude::read_manifest(skipped, {.reader_version = 1}))[0].reader_version == 1);
}

TEST_CASE("a corpus that cannot be read is refused by its real cause") {
  const TempDir dir;
  const auto refusal = [](const fs::path& path) { return refusal_of([&] { etude::Corpus(path, all_readers()); }); };
  CHECK_THAT(refusal(dir.write("train", std::string("PAR1\x15\4\x15\0\xff", 9))),
             ContainsSubstring("Parquet") && !ContainsSubstring("iconv"));
  CHECK_THAT(refusal(dir / "s-{000001..020000}.tar"), ContainsSubstring("shards that are missing"));
  output_of({"gzip", write_tar(dir / "it's $a.tar", pairs_for({"a"}))});
  const std::string command = etude::detail::split(refusal(dir / "it's $a.tar.gz"), '`').at(1);
  output_of({"env", "-C", dir.path(), "sh", "-c", command});
  CHECK(etude::Corpus(dir / "NEW.tar", all_readers()).size() == 1);
}

}  // namespace
}  // namespace testing
