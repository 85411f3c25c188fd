// The index: what it holds, where it lives, and when it is made again.
#include <sys/stat.h>

#include "etude/data/detail/forms/brace_pattern.hpp"
#include "support/child.hpp"
#include "support/corpora.hpp"

namespace testing {
namespace {

ino_t inode_of(const fs::path& path) {
  struct stat facts{};
  REQUIRE(::stat(path.c_str(), &facts) == 0);
  return facts.st_ino;
}

auto fields_of_utterance(const etude::Utterance& u) {
  return std::tuple(u.key, u.source, u.target, u.source_len, u.target_len, u.where(), u.start, u.duration, u.channel,
                    u.extra_text, u.has_key, u.beside_manifest_first, u.rounded_duration);
}

TEST_CASE("an index gives what read_manifest gives, with any number of workers") {
  const TempDir dir;
  etude::Rng rng(5);
  dir.write("é.wav", wav_bytes(30));
  std::string rows;
  for (int i = 0; i < 5000; ++i) {
    const std::string audio = c10::str(std::string(rng.integer(0, 200), 'd'), "/", i, ".wav");
    const std::array<nlohmann::json, 4> forms{
        nlohmann::json{
            {"key", i}, {"source", audio}, {"source_len", rng.integer(1, 100000)}, {"target", "語 a"}, {"lang", i}},
        {{"audio_filepath", audio}, {"duration", rng.uniform(0.1, 30)}, {"text", ""}},
        {{"key", i}, {"wav", audio}, {"txt", "x"}, {"start", rng.uniform()}, {"end", 2.5}},
        {{"key", i}, {"source", "é.wav"}, {"target", "measured"}}};
    rows += forms.at(rng.integer(0, 3)).dump() + (i % 7 == 0 ? "\r\n\r\n" : "\n");
  }
  dir.write("kaldi/wav.scp", "r ../é.wav\n");
  dir.write("kaldi/segments", "ka r 0 0.1 0\nkb r 0.1 -1\n");
  dir.write("kaldi/text", "ka A\nkb B\nkc C\n");
  const fs::path list = dir.write("all.list", dir.write("rows.jsonl", rows).string() + "\nkaldi\n");
  const etude::Manifest truth = etude::read_manifest(list);
  const etude::Corpus alone(list, {.index_dir = dir / "0", .num_workers = 0});
  const etude::Corpus corpus(list, {.index_dir = dir / "3", .num_workers = 3});
  CHECK((read_file(alone.index_path()) == read_file(corpus.index_path())));
  REQUIRE(corpus.size() == truth.size());
  std::size_t place = 0;
  std::size_t equal = 0;
  corpus.for_each([&](const etude::Utterance& utterance) {
    equal += fields_of_utterance(utterance) == fields_of_utterance(truth[place]) &&
                     fields_of_utterance(corpus[place]) == fields_of_utterance(truth[place])
                 ? 1
                 : 0;
    ++place;
  });
  CHECK(equal == truth.size());
  CHECK(corpus.rejects().at(0).key == "kc");
}

TEST_CASE("an index is used again, until a file behind it changes or it is damaged") {
  const TempDir dir;
  dir.write("a.wav", wav_bytes(30));
  dir.write("kaldi/wav.scp", "a ../a.wav\nb ../b.wav\n");
  dir.write("kaldi/text", "a ONE\nb TWO\n");
  const etude::Corpus first(dir / "kaldi");
  CHECK(first.index_path().parent_path() == dir / ".etude-index");
  CHECK_THAT(faults_of(first), ContainsSubstring("b: ") && ContainsSubstring("wav.scp:2"));
  const ino_t inode = inode_of(first.index_path());
  CHECK(inode_of(etude::Corpus(dir / "kaldi/.").index_path()) == inode);

  dir.write("b.wav", wav_bytes(20));
  CHECK(etude::Corpus(dir / "kaldi").size() == 2);
  dir.write("kaldi/text", "a THREE\nb TWO\n");
  CHECK(etude::Corpus(dir / "kaldi")[0].target == "THREE");
  dir.write("kaldi/utt2dur", "a 0.25\n");
  CHECK(etude::Corpus(dir / "kaldi")[0].source_len == 25);
  CHECK(first[0].target == "ONE");

  const std::string whole = read_file(first.index_path());
  for (const std::size_t back : {1, 12, 40, 100}) {
    std::string damaged = whole;
    ++damaged[damaged.size() - back];
    std::ofstream(first.index_path(), std::ios::binary) << damaged;
    CHECK(etude::Corpus(dir / "kaldi")[1].target == "TWO");
    CHECK((read_file(first.index_path()) == whole));
  }
  std::ofstream(first.index_path(), std::ios::binary) << std::string(whole).replace(whole.find("TWO"), 3, "TOO");
  CHECK_THAT(refusal_of([&] { etude::Corpus(dir / "kaldi")[1]; }),
             ContainsSubstring("the index is damaged: remove it"));
}

const ChildProgram kIndexer("indexer", [](const nlohmann::json& path) {
  bool made = false;
  const auto watch = [&](const etude::TaskProgress& progress) { made = made || progress.task.starts_with("indexing"); };
  const etude::Corpus corpus(path.get<std::string>(), {.on_progress = watch});
  return nlohmann::json{{"made", made}, {"size", corpus.size()}, {"index", corpus.index_path()}};
});

TEST_CASE("of several processes that want an index at once, one makes it") {
  const TempDir dir;
  const fs::path path = write_lengths(dir, "u", 30000);
  std::deque<support::Process> processes;
  for (int i = 0; i < 3; ++i) {
    processes.emplace_back(kIndexer.command(path));
  }
  int makers = 0;
  for (support::Process& process : processes) {
    const nlohmann::json result = ChildProgram::outcome(process)["result"];
    CHECK(result["size"] == 30000);
    makers += result["made"] == true ? 1 : 0;
  }
  CHECK(makers == 1);
  CHECK(std::distance(fs::directory_iterator(dir / ".etude-index"), {}) == 2);  // with its lock
}

TEST_CASE("the index of a corpus that cannot be written beside goes into the user's cache") {
  const TempDir dir;
  const fs::path path = write_lengths(dir, "u", 3);
  dir.write(".etude-index", "a file, since permissions do not stop root");
  support::Process process(kIndexer.command(path), {"XDG_CACHE_HOME=" + (dir / "cache").string()});
  CHECK(ChildProgram::outcome(process)["result"]["index"].get<fs::path>().parent_path() == dir / "cache/etude");
  CHECK_THAT(refusal_of([&] { etude::Corpus(path, {.index_dir = dir / ".etude-index"}); }),
             ContainsSubstring("set index_dir"));
}

TEST_CASE("a manifest that an index refuses is named by its line, and leaves nothing behind") {
  const TempDir dir;
  const std::string rows = read_file(write_lengths(dir, "u", 5000));
  const auto refusal = [&](const std::string& last) {
    return refusal_of([&] { etude::Corpus(dir.write("bad.jsonl", rows + last)); });
  };
  CHECK_THAT(refusal("{"), ContainsSubstring("bad.jsonl:5001: not valid JSON"));
  CHECK_THAT(refusal(R"({"key": "u1", "source": "b.wav", "target": "", "source_len": 5})"),
             ContainsSubstring("bad.jsonl:5001: the key 'u1' is also at") && ContainsSubstring("bad.jsonl:2"));
  CHECK_THAT(refusal(R"({"source": "f.ark:3[0:4,1:2]", "target": ""})"), ContainsSubstring("a range of rows"));
  CHECK(std::distance(fs::directory_iterator(dir / ".etude-index"), {}) == 1);  // the lock
}

TEST_CASE("filters name the first thousand, count the rest, and can keep their result") {
  const TempDir dir;
  etude::Corpus corpus(write_lengths(dir, "u", 3000));
  etude::Manifest truth = etude::read_manifest(corpus.path());
  corpus.limit_lengths({.max_source_length = 200});
  truth.limit_lengths({.max_source_length = 200});
  REQUIRE(corpus.rejects().size() == 1000);
  CHECK(999 + corpus.rejects().back().count == std::ssize(truth.rejects));
  CHECK(keys_in(corpus).size() == truth.size());

  std::atomic<int> calls = 0;
  for (int run = 0; run < 2; ++run) {
    etude::Corpus again(corpus.path());
    again.reject_if("odd", [&](const etude::Utterance& u) { return ++calls > 0 && u.line % 2 == 0; }, "odd ones");
    CHECK(keys_in(again).size() == 1500);
    CHECK(keys_in(again).back() == "u2998");
  }
  CHECK(calls == 3000);
  CHECK(corpus.cached("size", [] { return "old"; }) == "old");
  CHECK(corpus.cached("size", [] { return "new"; }) == "old");
  CHECK(etude::Corpus(write_lengths(dir, "u", 5)).cached("size", [] { return "new"; }) == "new");
}

TEST_CASE("brace patterns expand as in WebDataset and NeMo") {
  using Names = std::vector<std::string>;
  const auto expand = etude::detail::expand_pattern;
  CHECK(expand("a-{08..10}.tar") == Names{"a-08.tar", "a-09.tar", "a-10.tar"});
  CHECK(expand("{x,y}/{9..10}") == Names{"x/9", "x/10", "y/9", "y/10"});
  CHECK(expand("audio__OP_0..1_CL_.tar::b_[2..3]") == Names{"audio_0.tar", "audio_1.tar", "b_2", "b_3"});
  CHECK(expand("take (2)/{a}.tar") == Names{"take (2)/{a}.tar"});
  CHECK_THAT(refusal_of([&] { expand("{0..99999}{0..99999}"); }), ContainsSubstring("more than 1000000 names"));
}

TEST_CASE("a progress bar writes lines into a file") {
  std::ostringstream out;
  etude::ProgressTask(etude::ProgressBar({.stream = &out, .line_interval = 0}), "indexing a").advance(5, 20);
  CHECK(out.str() == "indexing a [####............] 25% 5 utterances, 0:00 left\n");
}

}  // namespace
}  // namespace testing
