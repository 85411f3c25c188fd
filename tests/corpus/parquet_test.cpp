// Hugging Face's Parquet files. scripts/published_data.py has written the fixtures.
#include "etude/data/parquet.hpp"

#include "support/corpora.hpp"

#ifdef ETUDE_WITH_FFMPEG
#include "etude/speech/ffmpeg.hpp"
#endif

namespace testing {
namespace {

etude::CorpusOptions with_parquet(std::size_t cache_mb = 1024) {
  etude::CorpusOptions options = all_readers();
  options.parquet = etude::parquet_reader(cache_mb);
  return options;
}

std::string parquet_fixture(const std::string& name) {
  return read_file(ETUDE_SOURCE_DIR "/tests/corpus/fixtures/" + name + ".parquet");
}

void check_parquet_row(const etude::Utterance& utterance) {
  const std::int64_t row = utterance.line - 1;
  CAPTURE(row);
  CHECK(utterance.key == c10::str(row, ".wav"));
  CHECK(utterance.target == c10::str("\"row\" ", row));
  CHECK(utterance.source_len == 1 + (row % 3));
  nlohmann::json extras{{"language", row % 2 == 0 ? "en" : "de"}};
  if (row > 0) {
    extras["score"] = static_cast<double>(row) / 2;
  }
  CHECK(utterance.extras() == extras);
  CHECK(
      (etude::read_audio(utterance, 16000) == std::vector(160 * (1 + (row % 3)), static_cast<float>(row + 1) / 32768)));
}

TEST_CASE("a Parquet file's recordings are read from their places, without Arrow once they are indexed") {
  const TempDir dir;
  const fs::path path = dir.write("train.parquet", parquet_fixture("plain"));
  CHECK(etude::needs_index(path));
  CHECK_THAT(refusal_of([&] { etude::read_manifest(path); }), ContainsSubstring("etude::Corpus"));
  CHECK_THAT(refusal_of([&] { etude::Corpus(path, all_readers()); }), ContainsSubstring("etude/data/parquet.hpp"));
  REQUIRE(etude::Corpus(path, with_parquet()).size() == 5);
  const etude::Corpus corpus(path, all_readers());
  corpus.for_each(check_parquet_row);
  REQUIRE(corpus.rejects().size() == 1);
  CHECK(corpus.rejects()[0].key == "4.wav");
}

TEST_CASE("a Parquet file's compressed recordings are read in any order, with any cache") {
  const TempDir dir;
  const fs::path path = dir.write("train.parquet", parquet_fixture("snappy"));
  for (const std::size_t cache_mb : {0, 1}) {
    const etude::Corpus corpus(path, with_parquet(cache_mb));
    REQUIRE(corpus.size() == 149);
    for (std::size_t i = 0; i < corpus.size(); ++i) {
      check_parquet_row(corpus[i * 67 % corpus.size()]);
    }
  }
  CHECK_THAT(refusal_of([&] { etude::read_audio(etude::Corpus(path, all_readers())[0], 16000); }),
             ContainsSubstring("etude/data/parquet.hpp"));
}

TEST_CASE("a folder or a pattern names the Parquet files of one split") {
  const TempDir dir;
  dir.write("set/data/train-00000-of-00001-a1.parquet", parquet_fixture("plain"));
  const fs::path pattern = dir / "set/data/train-*.parquet";
  for (const fs::path& path : {dir / "set", pattern}) {
    CHECK(etude::Corpus(path, with_parquet()).size() == 5);
  }
  fs::rename(dir / "set/data/train-00000-of-00001-a1.parquet", dir / "set/data/train-00000-of-00002-a1.parquet");
  for (const fs::path& path : {dir / "set", pattern}) {
    CHECK_THAT(refusal_of([&] { etude::Corpus(path, with_parquet()); }),
               ContainsSubstring("lacks train-00001-of-00002.parquet"));
  }
  CHECK(etude::Corpus(dir / "set/data/train-{00000..00000}*.parquet", with_parquet()).size() == 5);
  // The new shard repeats the first shard's rows, in compressed pages.
  dir.write("set/data/train-00001-of-00002-b2.parquet", parquet_fixture("snappy"));
  for (const fs::path& path : {dir / "set", pattern}) {
    CHECK(etude::needs_index(path));
    const etude::Corpus corpus(path, with_parquet());
    REQUIRE(corpus.size() == 149);
    check_parquet_row(corpus[100]);
  }
  dir.write("set/data/test-00000-of-00001.parquet", parquet_fixture("plain"));
  CHECK_THAT(refusal_of([&] { etude::Corpus(dir / "set", with_parquet()); }), ContainsSubstring("several splits"));
  CHECK(etude::Corpus(pattern, with_parquet()).size() == 149);
  CHECK_THAT(refusal_of([&] { etude::Corpus(dir / "set/data/dev-*.parquet", with_parquet()); }),
             ContainsSubstring("No such file"));
}

TEST_CASE("a Parquet file that is missing, cut short or damaged is unreadable") {
  const TempDir dir;
  std::string bytes = parquet_fixture("snappy");
  dir.write("0.parquet", bytes.substr(0, bytes.size() / 2));
  dir.write("1.parquet", "");
  bytes[200] = static_cast<char>(~bytes[200]);
  dir.write("3.parquet", bytes);
  const etude::Corpus corpus(dir / "{0..3}.parquet", with_parquet());
  CHECK(corpus.size() == 10);
  CHECK(corpus.unreadable().size() == 4);
  CHECK_THAT(faults_of(corpus), ContainsSubstring("2.parquet: it is missing") && ContainsSubstring("row group 0"));
}

TEST_CASE("a Parquet file that is lost while it is being read is an error, and no signal") {
  const TempDir dir;
  const fs::path path = dir.write("train.parquet", parquet_fixture("snappy"));
  const auto table = etude::parquet_reader()->open(path);
  const auto lose = [&](const etude::detail::ParquetRow& /*row*/) { fs::resize_file(path, 0); };
  CHECK_THAT(refusal_of([&] { table->read(0, lose); }), ContainsSubstring("cut short"));
}

TEST_CASE("text_columns chooses the transcript of a Parquet file, and of a data set's table") {
  const TempDir dir;
  etude::CorpusOptions options = with_parquet();
  options.text_columns = {"language"};
  CHECK(etude::Corpus(dir.write("train.parquet", parquet_fixture("plain")), options)[1].target == "de");
  dir.write("a.wav", wav_bytes(20));
  const fs::path table = dir.write("metadata.csv", "file_name,language\na.wav,de\n");
  CHECK_NOTHROW(etude::SpeechDataset(table, std::make_shared<SecondOfFrames>(), {.data = {.corpus = options}}));
  CHECK_THAT(output_of({(ETUDE_PROGRAM_DIR "/etude-asr"), "index", "--text-column", "language", table}),
             ContainsSubstring("1 utterances"));
}

TEST_CASE("etude-asr and SpeechDataset read compressed Parquet files") {
  const TempDir dir;
  const fs::path path = dir.write("train.parquet", parquet_fixture("snappy"));
  CHECK_THAT(output_of({(ETUDE_PROGRAM_DIR "/etude-asr"), "index", path}), ContainsSubstring("149 utterances"));
  const auto check_all = [&](const etude::CorpusOptions& options) {
    return etude::SpeechDataset(path, std::make_shared<SecondOfFrames>(), {.data = {.corpus = options}});
  };
  CHECK_THAT(refusal_of([&] { check_all(all_readers()); }), ContainsSubstring("etude/data/parquet.hpp"));
  CHECK_NOTHROW(check_all(with_parquet()));
}

#ifdef ETUDE_WITH_FFMPEG
TEST_CASE("data sets that `datasets` wrote give the utterances of plain manifests", "[.][published]") {
  const char* file = std::getenv("ETUDE_PUBLISHED_PAIRS");
  INFO("scripts/published_data.py runs this test");
  REQUIRE(file != nullptr);
  etude::use_ffmpeg();
  const nlohmann::json pairs = nlohmann::json::parse(read_file(file));
  for (const auto& pair : pairs.items()) {
    const etude::Corpus published(pair.key(), with_parquet(/*cache_mb=*/4));
    const etude::Corpus plain(pair.value().get<std::string>(), all_readers());
    CAPTURE(pair.key(), faults_of(published), faults_of(plain));
    REQUIRE(published.unreadable().size() + plain.unreadable().size() == 0);
    REQUIRE(published.size() == plain.size());
    for (std::size_t i = 0; i < plain.size(); ++i) {
      CHECK(published[i].target == plain[i].target);
      CHECK(published[i].source_len == plain[i].source_len);
      CHECK(published[i].target_len == plain[i].target_len);
      CHECK(published[i].extras() == plain[i].extras());
      CHECK((etude::read_audio(published[i], 16000) == etude::read_audio(plain[i], 16000)));
    }
  }
}
#endif

}  // namespace
}  // namespace testing
