#include <sys/resource.h>

#include "etude/config/yaml.hpp"
#include "etude/data/read_manifest.hpp"
#include "support/child.hpp"
#include "support/testing.hpp"

namespace testing {
namespace {

const std::string kGoodLine =
    R"({"key": "a", "source": "é 1.wav", "source_len": 120, "target": "你 好", "target_len": 2})";

TEST_CASE("a manifest reads the same however it was saved") {
  const std::string second = R"({"source": "b.flac", "source_len": "7", "target": 42, "target_len": 2.0, "more": [1]})";
  const std::string text = GENERATE_REF(kGoodLine + "\n" + second + "\n", "\xef\xbb\xbf" + kGoodLine + "\r\n" + second,
                                        "\n \t\n" + kGoodLine + "\r\r" + second + "  \n\n");
  const TempDir dir;
  const etude::Manifest manifest = etude::read_manifest(dir.write("m.jsonl", text));
  REQUIRE(manifest.size() == 2);
  const auto fields = [](const etude::Utterance& u) {
    return etude::detail::concat(u.key, "|", u.source, "|", u.source_len, "|", u.target, "|", u.target_len);
  };
  CHECK(fields(manifest[0]) == "a|é 1.wav|120|你 好|2");
  CHECK(fields(manifest[1]) == "b.flac|b.flac|7|42|2");
}

TEST_CASE("a malformed manifest line is refused with its file and line") {
  const auto [line, message] = GENERATE(table<std::string, std::string>({
      {R"({"source": "b.wav", "target": )", "not valid JSON"},
      {R"(["b.wav"])", "not a JSON object"},
      {R"({"key": "b", "target": "X"})", "no \"source\""},
      {R"({"source": "b.wav"})", "no \"target\""},
      {R"({"source": "b.wav", "target": ["X"]})", "must be a string"},
      {R"({"source": "b.wav", "target": "X", "source_len": -1})", "\"source_len\" is -1"},
      {R"({"source": "b.wav", "target": "X", "source_len": 1.5})", "whole number"},
      {R"({"source": "b.wav", "target": "X", "source_len": 1e999})", "too large"},
      {R"({"source": "b.wav", "target": "X", "target": "Y"})", "appears twice"},
      {kGoodLine, "also on line 1"},
      {"{\"source\": \"caf\xe9.wav\", \"target\": \"X\"}", "not UTF-8"},
      {std::string(100000, '['), "nested"},
  }));
  const TempDir dir;
  const fs::path path = dir.write("m.jsonl", kGoodLine + "\n\n" + line + "\n");
  CHECK_THAT(refusal_of([&] { etude::read_manifest(path); }),
             ContainsSubstring("m.jsonl:3: ") && ContainsSubstring(message));
}

TEST_CASE("a manifest that is missing, empty or without lengths is refused") {
  const TempDir dir;
  CHECK_THAT(refusal_of([&] { etude::read_manifest(dir / "none.jsonl"); }), ContainsSubstring("none.jsonl: No such"));
  CHECK_THAT(refusal_of([&] { etude::read_manifest(dir.path()); }), ContainsSubstring("is a folder without"));
  CHECK_THAT(refusal_of([&] { etude::read_manifest(dir.write("e.jsonl", "\n")); }), ContainsSubstring("no utterances"));
  const etude::Manifest bare = etude::read_manifest(dir.write("m.jsonl", R"({"source": "a"})"),
                                                    {.require_target = false, .seconds_of = nullptr});
  CHECK(!bare[0].has_target);
  CHECK_THAT(refusal_of([&] { etude::BatchSampler(bare, {.batch_type = etude::BatchType::length}); }),
             ContainsSubstring("m.jsonl:1: no \"source_len\""));
}

/// All that was read, an utterance on each line.
std::string described(const fs::path& path, etude::ManifestOptions options = {}) {
  options.seconds_of = [](const fs::path&) { return 3; };
  std::string text;
  for (const etude::Utterance& u : etude::read_manifest(path, options).utterances) {
    text += etude::detail::concat(u.key, "|", u.source, "|", u.start, "+", u.duration.value_or(-1), "|",
                                  u.channel.value_or(-1), "|", u.source_len, "|", u.target, "|", u.target_len, "|",
                                  u.extras().dump(), "\n");
  }
  return text;
}

const std::string kCut =
    R"({"id": "c", "start": 1, "duration": 4, "channel": 1, "type": "MonoCut", "custom": {"a": "],\""},
  "recording": {"sources": [{"type": "file", "channels": [0, 1], "source": "r.wav"}]},
  "supervisions": [{"id": "s", "start": 0.5, "duration": 0.29, "text": "HI", "speaker": "x"},
                   {"id": "t", "start": 2, "duration": 2, "text": "HO HO"}]})";

TEST_CASE("each form of JSON manifest is told by its fields, and its other fields reach the user") {
  const auto [text, expected] = GENERATE(table<std::string, std::string>({
      {R"({"key": "a", "source": "a.wav", "target": "你好", "emo_target": "<|SAD|>"})",
       R"(a|a.wav|0+-1|-1|300|你好|2|{"emo_target":"<|SAD|>"})"},
      {R"({"key": "a", "wav": "a.wav", "txt": "A B", "start": 1, "end": "2.5"})", "a|a.wav|1+1.5|0|150|A B|2|{}"},
      {R"({"audio_filepath": "a.wav", "duration": 1.632, "text": "لأ", "lid": "ar"})",
       R"(a.wav|a.wav|0+1.632|-1|163|لأ|2|{"lid":"ar"})"},
      {R"({"audio_filepath": "a.wav", "offset": 0.5, "text": ""})", "a.wav@0.5|a.wav|0.5+-1|-1|250||0|{}"},
      {R"({"messages": [{"role": "user", "content": "<|startofspeech|>!a.wav<|endofspeech|>"}, {"role": "assistant", "content": "OK"}], "speech_length": 9})",
       R"(a.wav|a.wav|0+-1|-1|9|OK|2|{"messages":[)"},
      {"[\n" + kCut + "\n]", R"(c/s|r.wav|1.5+0.29|1|29|HI|2|{"custom":{"a":"],\""},"speaker":"x"}
c/t|r.wav|3+2|1|200|HO HO|2|)"},
  }));
  const TempDir dir;
  CHECK_THAT(described(dir.write("m", text)), Catch::Matchers::StartsWith(expected));
  REQUIRE(support::Process({"gzip", dir / "m"}).wait() == 0);
  CHECK_THAT(described(dir / "m.gz"), Catch::Matchers::StartsWith(expected));
  fs::resize_file(dir / "m.gz", fs::file_size(dir / "m.gz") - 9);
  CHECK_THAT(refusal_of([&] { described(dir / "m.gz"); }), ContainsSubstring("damaged or cut short"));
}

TEST_CASE("a Kaldi folder reads the same however it was saved") {
  const TempDir dir;
  const bool tidy = GENERATE(true, false);
  dir.write("k/wav.scp", tidy ? "r é 1.wav\nq q.wav\n" : "\xef\xbb\xbfr\t é 1.wav \r\n\r\nq   q.wav");
  dir.write("k/text", tidy ? "b 語\na X Y\nc Z\n" : "b\t語\r\n a  X \t Y\r\nc Z");
  dir.write("k/segments", tidy ? "a r 0 1.5\nb q 1 -1\n" : "a\tr\t0.00\t1.50\r\nb  q  1  -1");
  dir.write("k/utt2spk", "a s\n");
  CHECK(described(dir / "k") == "a|é 1.wav|0+1.5|0|150|X Y|2|{\"speaker\":\"s\"}\nb|q.wav|1+-1|0|200|語|1|{}\n");
  CHECK(etude::read_manifest(dir / "k/wav.scp", {.seconds_of = nullptr}).rejects.at(0).key == "c");
  dir.write("train_text.txt", "a 語\n");
  dir.write("train_emo.txt", "a <|SAD|>\n");
  CHECK(described(dir.write("train_wav.scp", "a a.wav")) == "a|a.wav|0+-1|-1|300|語|1|{\"emo_target\":\"<|SAD|>\"}\n");
}

TEST_CASE("what is ambiguous in a manifest, or is no file, is refused with its line and the fix") {
  const auto cut_with = [](const std::string& from, const std::string& to) {
    return "[" + std::string(kCut).replace(kCut.find(from), from.size(), to) + "]";
  };
  const auto [file, text, message] = GENERATE_REF(table<std::string, std::string, std::string>({
      {"wav.scp", "a a.wav\nb touch made |\n", "wav.scp:2: the audio's path is a command"},
      {"wav.scp", "a s3://bucket/a.wav\n", "wav.scp:1: the audio's path is a URL"},
      {"wav.scp", "a wav.ark:17\n", "wav.scp:1: the source is a place in a Kaldi archive"},
      {"wav.scp", "a a.wav\na b.wav\n", "wav.scp:2: the id 'a' is also on line 1"},
      {"wav.scp", "a a.wav\nz z.wav\n", "wav.scp:2: 'z' has no transcript"},
      {"text", "a X\nb\u3000Y\n", "text:2: the id 'b' is followed by another character"},
      {"segments", "a a 1,5 2\n", "segments:1: '1,5' is not a number"},
      {"segments", "a a 2 1\n", "segments:1: the segment does not end after"},
      {"segments", "a z 0 1\n", "segments:1: the recording 'z' is not in"},
      {"m", "shards/0.tar\n", "m:1: this is a shard"},
      {"m", "a HELLO\n", "m:1: 'a HELLO' is neither"},
      {"m", "m\n", "which is a list too"},
      {"m", R"({"id": "r", "sources": []})", "lhotse cut simple"},
      {"m", cut_with("MonoCut", "MixedCut"), "only MonoCuts"},
      {"m", cut_with("\"recording\"", "\"features\""), "no recording"},
      {"m", cut_with("\"sources\"", R"("transforms": [{"name": "Speed"}], "sources")"), "the transform Speed"},
      {"m", cut_with("\"file\"", "\"command\""), "is a command"},
      {"m", cut_with("0.29", "0"), "has no duration"},
      {"m", "[" + kCut, "ends inside its JSON list"},
  }));
  const TempDir dir;
  dir.write("wav.scp", "a a.wav\nb b.wav\n");
  dir.write("text", "a X\nb Y\n");
  dir.write(file, text);
  CHECK_THAT(refusal_of([&, &file = file] { described(file == "m" ? dir / "m" : dir.path()); }),
             ContainsSubstring(message));
}

TEST_CASE("a list of manifests is read whole, or in slices of which none is empty") {
  const TempDir dir;
  for (const std::string name : {"a", "b", "c", "d", "e"}) {
    dir.write(name, nlohmann::json{{"source", name}, {"target", "X"}}.dump());
  }
  const fs::path list = dir.write("list", "a\r\nb\n\nc\nd\ne");
  std::string sliced;
  for (int slice = 0; slice < 4; ++slice) {
    sliced += described(list, {.slice = slice, .num_slices = 4});
    CHECK(std::ranges::count(sliced, '\n') > slice);
  }
  CHECK(sliced == described(list));
  CHECK_THAT(refusal_of([&] { described(list, {.num_slices = 6}); }), ContainsSubstring("lower data_split_num"));
  CHECK_THAT(refusal_of([&] { described(dir / "a", {.num_slices = 2}); }), ContainsSubstring("needs a list"));
}

const ChildProgram kCappedReading("capped reading", [](const nlohmann::json& path) {
  const rlimit limit{rlim_t{1} << 30U, rlim_t{1} << 30U};
  ::setrlimit(RLIMIT_DATA, &limit);
  const std::string name = path;
  etude::Config config = name.ends_with(".yaml") ? etude::load_yaml(name) : etude::Config{};
  etude::interpolate(config);
  return name.ends_with(".yaml") ? 0 : etude::read_manifest(name).size();
});

TEST_CASE("files that are built to fill the memory are refused within 1 GB") {
  const TempDir dir;
  std::string aliases = "a0: &a0 [" + std::string(100000, 'x') + "]\n";
  std::string references = "a0: xxxxxxxxxx\n";
  for (int i = 1; i < 40; ++i) {
    aliases += etude::detail::concat("a", i, ": &a", i, " [*a", i - 1, ", *a", i - 1, "]\n");
    references += etude::detail::concat("a", i, ": ${a", i - 1, "}${a", i - 1, "}\n");
  }
  std::string wide = "{\"a\": [";
  while (wide.size() < 4000000) {
    wide += "{},";
  }
  std::string blank(100U << 20U, ' ');
  for (std::size_t i = 0; i < blank.size(); i += 1U << 20U) {
    blank[i] = '\n';
  }
  REQUIRE(support::Process({"gzip", dir.write("blank", blank)}).wait() == 0);
  for (const auto& [path, message] :
       std::map<fs::path, std::string>{{dir.write("a.yaml", aliases), "check the aliases"},
                                       {dir.write("r.yaml", references), "grows past"},
                                       {dir.write("wide", wide), "parts"},
                                       {dir / "blank.gz", "unpacks to over"},
                                       {"/dev/zero", "longer than 16 MiB"}}) {
    CHECK_THAT(kCappedReading.run(path).value("error", ""), ContainsSubstring(message));
  }
}

}  // namespace
}  // namespace testing
