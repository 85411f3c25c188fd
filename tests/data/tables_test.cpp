// Common Voice's tables, and Hugging Face's audio folders.
#include "etude/data/corpus.hpp"
#include "etude/data/read_manifest.hpp"
#include "support/working_folder.hpp"

namespace testing {
namespace {

using TableCells = std::vector<std::string>;

etude::Manifest unmeasured(const fs::path& path) { return etude::read_manifest(path, {.seconds_of = nullptr}); }

TableCells column_of(const etude::Manifest& manifest, std::string etude::Utterance::* field) {
  TableCells cells;
  for (const etude::Utterance& utterance : manifest.utterances) {
    cells.push_back(utterance.*field);
  }
  return cells;
}

TEST_CASE("Common Voice's quotes are text, its locale is the language, and its durations are the lengths") {
  const TempDir dir;
  const fs::path table = dir.write("de/train.tsv",
                                   "client_id\tpath\tsentence\tage\tlocale\tsegment\n"
                                   "c1\ta.mp3\t\"Nein, sagte er\t\tde\t\n"
                                   "c2\tb\t\"\"Ja\"\"\tteens\tde\t\r\n"
                                   "c3\tc.mp3\t\t\tde\t\n");
  const fs::path durations = dir.write("de/clip_durations.tsv", "clip\tduration[ms]\nb.mp3\t2016\na.mp3\t5544\n");
  const etude::Manifest manifest = etude::read_manifest(table);
  REQUIRE(column_of(manifest, &etude::Utterance::target) == TableCells{"\"Nein, sagte er", R"(""Ja"")"});
  CHECK(manifest[1].audio_path() == dir / "de/clips/b.mp3");
  CHECK(manifest[0].source_len == 554);
  CHECK(manifest[0].extras() == nlohmann::json{{"client_id", "c1"}, {"locale", "de"}, {"language", "de"}});
  REQUIRE(manifest.rejects.size() == 1);
  CHECK(manifest.rejects[0].key == "c.mp3");

  const fs::path saved = dir.write("de/dev.tsv", "path\tsentence\na\t\"So \"\"ja\"\"\"\nb\t\"Ja\"\nc\t\"A\" \"B\"\n");
  CHECK(column_of(unmeasured(saved), &etude::Utterance::target) == TableCells{R"(So "ja")", R"("Ja")", R"("A" "B")"});

  CHECK_FALSE(etude::needs_index(table));
  CHECK(etude::Corpus(table)[1].source_len == 201);
  dir.write("de/clip_durations.tsv", "clip\tduration[ms]\nb.mp3\t30000\na.mp3\t5544\n");
  CHECK(etude::Corpus(table)[1].source_len == 3000);
  dir.write("de/clip_durations.tsv", "clip\tduration[ms]\nb.mp3\t2.016\n");
  CHECK_THAT(refusal_of([&] { unmeasured(table); }), ContainsSubstring(durations.string() + ":2"));
  CHECK_THAT(refusal_of([&] { unmeasured(dir / "de"); }), ContainsSubstring("train.tsv"));
}

TEST_CASE("an audio folder's metadata gives its cells as they were written, and its own recordings") {
  const TempDir dir;
  dir.write("a.wav", "in the working folder");
  const WorkingFolder working(dir.path());
  dir.write("csv/metadata.csv",
            "\xef\xbb\xbf,\"file_name\",transcription,source\r\n"
            "0,a.wav,\"He said \"\"no\"\", and\r\n\r\nleft\",radio\r\n\r\n"
            "1,sub\\b.wav,007,\r\n"
            "2,./c.wav,None,\"\"\r\n,,,\r\n");
  dir.write("jsonl/metadata.jsonl",
            R"({"file_name": "a.wav", "transcription": "He said \"no\", and\n\nleft", "source": "radio"})"
            "\n"
            R"({"audio_file_name": "sub/b.wav", "transcription": "007", "source": null})"
            "\n"
            R"({"file_name": "c.wav", "transcription": "None"})");
  for (const std::string folder : {"csv", "jsonl"}) {
    const etude::Manifest manifest = unmeasured(folder);
    REQUIRE(column_of(manifest, &etude::Utterance::target) == TableCells{"He said \"no\", and\n\nleft", "007", "None"});
    CHECK(column_of(manifest, &etude::Utterance::key) == TableCells{"a.wav", "sub/b.wav", "c.wav"});
    CHECK(manifest[0].audio_path() == fs::current_path() / folder / "a.wav");
    CHECK(manifest[0].extras() == nlohmann::json{{"source", "radio"}});
    CHECK(manifest[1].extra_text.empty());
    CHECK(manifest[1].line == (folder == "csv" ? 6 : 2));
    CHECK_FALSE(etude::needs_index(folder));
  }
  const fs::path funasr = dir.write("metadata.jsonl", R"({"source": "x.wav", "target": "A", "file_name": "y.wav"})");
  CHECK(unmeasured(funasr)[0].source == "x.wav");
}

TEST_CASE("a folder stands for all its metadata tables, unless they are of several splits") {
  const TempDir dir;
  dir.write("set/train/one/metadata.csv", "file_name,text\na.wav,A\n");
  dir.write("set/train/two/metadata.csv", "file_name,text\na.wav,B\n");
  CHECK(column_of(unmeasured(dir / "set"), &etude::Utterance::target) == TableCells{"A", "B"});
  dir.write("set/test/metadata.csv", "file_name,text\na.wav,C\n");
  CHECK_THAT(refusal_of([&] { unmeasured(dir / "set"); }), ContainsSubstring("several splits"));
  CHECK_THAT(refusal_of([&] { etude::needs_index(dir / "set"); }), ContainsSubstring("several splits"));
  CHECK(unmeasured(dir / "set/train").size() == 2);
}

TEST_CASE("a table may have semicolons or tabs, and its header any case and spaces") {
  const TempDir dir;
  for (const char* table :
       {"Text;AUDIO_FILE_NAME;Language\nYes, sir;a.wav;en\n", "\"File_Name\",SENTENCE,Locale\na.wav,\"Yes, sir\",en\n",
        "language\ttext\taudio_file_name\nen\tYes, sir\ta.wav\n", "PATH\tSentence\tLOCALE\na.wav\tYes, sir\ten\n",
        "text, file_name, locale\n\"Yes, sir\", a.wav,  en\n", "file_name, \"text\", locale\na.wav, \"Yes, sir\", en\n",
        "file_name ;text ;locale\na.wav;Yes, sir;en\nfile_name ;text ;locale\n",
        "path \tsentence \tlocale\na.wav\tYes, sir\ten\n",
        "locale , text , file_name \nen , \"Yes, sir\" , a.wav \nlocale , text , file_name \n",
        "file_name;\ttext;\tlocale\na.wav;\tYes, sir;\ten\n", "path\t sentence\t locale\na.wav\t Yes, sir \t en\n",
        R"({"FILE_NAME": "a.wav", "Text": "Yes, sir", "Lang": "en"})"}) {
    CAPTURE(table);
    const etude::Manifest manifest = unmeasured(dir.write("table", table));
    REQUIRE(column_of(manifest, &etude::Utterance::target) == TableCells{"Yes, sir"});
    CHECK(manifest[0].key == "a.wav");
    CHECK(manifest[0].extras().at("language") == "en");
  }
  const fs::path both = dir.write("all.csv", "file_name;Text;text\ntrain/a.wav;A;\"a;b\"\ntest/b.wav;C;c\n");
  CHECK(column_of(unmeasured(both), &etude::Utterance::target) == TableCells{"a;b", "c"});
  const fs::path plain = dir.write("plain.csv", "file_name,text,\"age, years\"\na.wav, \"Hi\" ,30\n");
  CHECK(column_of(unmeasured(plain), &etude::Utterance::target) == TableCells{" \"Hi\" "});
}

TEST_CASE("text_columns chooses a table's transcript, and each choice has its own index") {
  const TempDir dir;
  const fs::path table = dir.write("train.tsv", "path\tsentence\traw\na.mp3\tyes\tYes!\n");
  dir.write("clip_durations.tsv", "clip\tduration[ms]\na.mp3\t100\n");
  CHECK(etude::read_manifest(table, {.text_columns = {"other", "raw", "sentence"}})[0].target == "Yes!");
  CHECK(etude::Corpus(table)[0].target == "yes");
  CHECK(etude::Corpus(table, {.text_columns = {"raw"}})[0].target == "Yes!");
  CHECK_THAT(refusal_of([&] { etude::read_manifest(table, {.require_target = false, .text_columns = {"row"}}); }),
             ContainsSubstring("not row") && ContainsSubstring("'raw'"));
}

TEST_CASE("a table that would lose text is refused by its line") {
  const TempDir dir;
  for (const auto& [table, message] : std::vector<std::pair<std::string, std::string>>{
           {"file_name,text\na.wav,Yes, sir\n", ":2: the row has 3 cells"},
           {"file_name,text,\na.wav,Yes, sir\n", ":2: cell 3 is in a column without a name"},
           {"file_name,text,speaker\na.wav,Ye", ":2: the row has 2 cells"},
           {"file_name,text\na.wav,\"Yes\" he said\n", ":2: a cell goes on after its closing quote"},
           {"file_name,text\na.wav,\"Yes\nb.wav,No\n", ":2: a cell opens a quote"},
           {"file_name,text,text\na.wav,A,B\n", ":1: two columns are named 'text'"},
           {"file_name,label\na.wav,A\n", ":2: no column holds the transcript"},
           {"file_name,text\nsub/../../a.wav,A\n", ":2: 'sub/../../a.wav' is not inside"},
           {"a_file_name,b_file_name,text\na.wav,b.wav,A\n", ":2: one column must name the recording"},
           {"file_name|text\na.wav|A\n", ":1: 'file_name|text' is no header"},
           {"file_name;text\na.wav;Yes; sir\n", ":2: the row has 3 cells"},
           {"file_name,text\nd/train/a.wav,A\nb.wav,B\nd/test/c.wav,C\n", ":4: the table lists recordings of both"},
           {"path\tsentence\na.mp3\tA\tB\n", ":2: the row has 3 cells"},
           {"file_name,text\n", " has no utterances"}}) {
    const fs::path path = dir.write("metadata.csv", table);
    CHECK_THAT(refusal_of([&] { unmeasured(path); }), ContainsSubstring(path.string() + message));
  }
}

}  // namespace
}  // namespace testing
