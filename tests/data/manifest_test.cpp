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
  CHECK_THAT(refusal_of([&] { etude::read_manifest(dir.path()); }), ContainsSubstring("is a folder"));
  CHECK_THAT(refusal_of([&] { etude::read_manifest(dir.write("e.jsonl", "\n")); }), ContainsSubstring("no utterances"));
  const etude::Manifest bare =
      etude::read_manifest(dir.write("m.jsonl", R"({"source": "a"})"), {.require_target = false});
  CHECK(!bare[0].has_target);
  CHECK_THAT(refusal_of([&] { etude::BatchSampler(bare, {.batch_type = etude::BatchType::length}); }),
             ContainsSubstring("m.jsonl:1: no \"source_len\""));
}

}  // namespace
}  // namespace testing
