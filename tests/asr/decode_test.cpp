// Which weights `etude-asr decode` takes, how it scores, and what it prints.
#include "asr/scores.hpp"
#include "etude/report/printable.hpp"
#include "etude/speech/char_tokenizer.hpp"
#include "support/tones.hpp"

namespace testing {
namespace {

TEST_CASE("decoding looks in the model's folder first, names its weights, and fails if its output is lost") {
  const TempDir dir;
  output_of(tone_training(dir, {"++train_conf.max_update=1"}));
  dir.write("model.pt", "not weights");
  const auto decode = [&](const std::string& arguments, int status) {
    return output_of({"sh", "-c", R"(cd "$1" && "$0" decode --model-dir exp dev.jsonl )" + arguments,
                      (ETUDE_PROGRAM_DIR "/etude-asr"), dir.path()},
                     status);
  };
  CHECK_THAT(decode("", 0), ContainsSubstring("decoding with exp/model.pt.best\n"));
  CHECK_THAT(decode("--weights model.pt", 0), ContainsSubstring("decoding with exp/model.pt\n"));
  CHECK(nlohmann::json::parse(decode("--weights model.pt --json", 0)).at("weights") == "exp/model.pt");
  CHECK_THAT(decode("--weights ./model.pt", 2), ContainsSubstring("./model.pt"));
  CHECK_THAT(decode("--json >/dev/full", 1), ContainsSubstring("the output could not be written"));
}

TEST_CASE("a run is ranked by its CER, a stored run as it began, and scores ignore case and punctuation if told to") {
  const TempDir dir;
  const auto ranking = [&] {
    return etude::read_checkpoint_state(etude::list_checkpoints(dir / "exp").front().path)
        .value()
        .criteria.at(0)
        .metric;
  };
  output_of(tone_training(dir, {"++train_conf.max_update=1", "++train_conf.avg_keep_nbest_models_type=loss"}));
  output_of(tone_training(dir, {"++train_conf.max_update=2"}));
  CHECK(ranking() == "loss");
  CHECK_THAT(output_of(tone_training(dir, {"++train_conf.max_update=3", "++ignore_case_and_punctuation=true"}), 2),
             ContainsSubstring("ignore_case_and_punctuation was absent"));
  CHECK_THAT(output_of(tone_training(dir, {"++train_conf.max_update=1", "++train_conf.resume=false",
                                           "++ignore_case_and_punctuation=true"})),
             ContainsSubstring("ignore case and punctuation"));
  CHECK(ranking() == "cer");

  const fs::path marked = dir.write("marked.jsonl", R"({"source": "audio/dev2.wav", "target": "É, a!"})");
  const auto decode = [&](const std::string& option) {
    return output_of({(ETUDE_PROGRAM_DIR "/etude-asr"), "decode", "--model-dir", dir / "exp", option, marked});
  };
  CHECK_THAT(decode("--window=0.5"),
             ContainsSubstring(" of 3)  WER") && ContainsSubstring("ignoring case") && ContainsSubstring("2 windows"));
  CHECK_THAT(decode("--keep-case-and-punctuation"), ContainsSubstring(" of 5)  WER") && !ContainsSubstring("ignoring"));
}

TEST_CASE("a model of commit 544e3c4 decodes Lhotse's filterbanks at the scale that it was trained on") {
  const TempDir dir;
  output_of({"tar", "-xf", (ETUDE_SOURCE_DIR "/tests/released/fixtures/runs-544e3c4.tar.xz"), "-C", dir.path()});
  output_of(tone_training(dir, {"++train_conf.max_update=1", "++frontend_conf.n_mels=8"}));
  // Ten frames of eight values, which are too large to be raised.
  const std::vector<float> values(80, 15);
  dir.write("f.ark", std::string("a \0BFM \4\12\0\0\0\4\10\0\0\0", 17) +
                         std::string(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)));
  dir.write("feats.scp", "a f.ark:2\n");
  const fs::path cuts = dir.write("cuts.json", nlohmann::json::parse(R"({"id": "a", "duration": 0.1,
      "supervisions": [{"duration": 0.1, "text": "A"}],
      "features": {"type": "kaldi-fbank", "duration": 0.1, "sampling_rate": 16000, "frame_shift": 0.01,
                   "storage_type": "kaldiio", "storage_path": "feats.scp", "storage_key": "a"}})")
                                                   .dump());
  const std::string program = ETUDE_PROGRAM_DIR "/etude-asr";
  CHECK_THAT(output_of({program, "decode", "--model-dir", dir / "exp", cuts}, 2), ContainsSubstring("too large"));
  CHECK_THAT(output_of({program, "decode", "--model-dir", dir / "indexed", cuts}), ContainsSubstring("CER"));
}

TEST_CASE("in a script without spaces a character is a word, and spaces do not count") {
  const auto counts = [](const std::string& reference, const std::string& hypothesis) {
    etude::ErrorCounts errors;
    errors.add(reference, hypothesis);
    return std::vector{errors.character_errors, errors.characters, errors.word_errors, errors.words};
  };
  using Counts = std::vector<std::size_t>;
  CHECK(counts("今天 天气 很 好", "今天天气很好") == Counts{0, 6, 0, 6});
  CHECK(counts("今天天气很好", "今 天 天 汽 很 好") == Counts{1, 6, 1, 6});
  CHECK(counts("打开 new york 地图", "打开new yolk地图") == Counts{1, 12, 1, 6});
  CHECK(counts("これは\u3000ペン", "これはペン") == Counts{0, 5, 0, 5});
  CHECK(counts("ไป มา", "ไปมา") == Counts{0, 4, 0, 4});
  CHECK(counts("오늘 날씨", "오늘날씨") == Counts{1, 5, 2, 2});
}

TEST_CASE("a tokenizer that drops spaces has a WER for Chinese, and none for English") {
  const etude::CharTokenizer tokenizer({.token_list = {"<blank>", "a", "b", "今", "天", "<unk>"}});
  const asr::Normalize normalize = [&](const std::string& text) { return tokenizer.normalize(text); };
  CHECK(asr::joins_words("ab ba", normalize));
  CHECK(!asr::joins_words("今 天 ab", normalize));
  CHECK(!asr::joins_words("ab ba", etude::collapse_spaces));
}

TEST_CASE("no command prints a path's control characters") {
  const TempDir dir;
  const std::string program = ETUDE_PROGRAM_DIR "/etude-asr";
  const fs::path odd = dir / "a\033[2J";
  std::string output = output_of(
      tone_training(dir, {"++train_conf.max_update=1", "++output_dir=\"" + (dir / "a\\e[2J").string() + "\""}));
  fs::copy_file(dir / "dev.jsonl", odd.string() + ".jsonl");
  output += output_of({program, "index", odd.string() + ".jsonl"});
  output += output_of({program, "report", odd, "-o", odd.string() + ".html"});
  output += output_of({program, "decode", "--model-dir", odd, dir / "dev.jsonl"});
  CHECK(etude::printable(output) == output);
}

}  // namespace
}  // namespace testing
