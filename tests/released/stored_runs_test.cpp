// Runs, exports and indexes that commit 544e3c4 has stored. make_runs.py writes the fixture.
#include "etude/data/detail/index/index_file.hpp"
#include "support/saving.hpp"
#include "support/tones.hpp"

namespace testing {
namespace {

void unpack_stored_runs(const TempDir& dir) {
  output_of({"tar", "-xf", (ETUDE_SOURCE_DIR "/tests/released/fixtures/runs-544e3c4.tar.xz"), "-C", dir.path()});
}

TEST_CASE("the runs of commit 544e3c4 resume with their own order of batches, and end with its weights") {
  const std::string name = GENERATE("indexed", "listed", "funasr", "wav2vec2");
  CAPTURE(name);
  const TempDir dir;
  unpack_stored_runs(dir);
  const etude::NamedTensors expected = weights_in(dir / (name + ".expected.pt"));
  REQUIRE(gap(weights_in(dir / name / "model.pt"), expected) > 1e-2);
  CHECK_THAT(
      output_of({"env", "-C", dir.path(), (ETUDE_PROGRAM_DIR "/etude-asr"), "train", "--config", name + ".run.yaml"}),
      ContainsSubstring("after 3 updates") && !ContainsSubstring("changed since"));
  CHECK(gap(weights_in(dir / name / "model.pt"), expected) < 1e-4);
}

TEST_CASE("a run of commit 544e3c4 is not held to the filters of a new run, and a dry run takes another front end") {
  const TempDir dir;
  unpack_stored_runs(dir);
  const auto train = [&](const std::vector<std::string>& more, int status) {
    std::vector<std::string> command{"env",   "-C",       dir.path(),         (ETUDE_PROGRAM_DIR "/etude-asr"),
                                     "train", "--config", "wav2vec2.run.yaml"};
    command.insert(command.end(), more.begin(), more.end());
    return output_of(command, status);
  };
  // Each transcript has at most 4 words, which is what the index counts, and more tokens than that but for a few.
  CHECK_THAT(train({"++dataset_conf.max_target_length=4", "++output_dir=new", "--dry-run"}, 0),
             ContainsSubstring("longer than max_target_length 4"));
  CHECK_THAT(train({"++dataset_conf.max_target_length=4", "--dry-run"}, 0),
             ContainsSubstring("training: 16 utterances"));
  output_of({"env", "-C", dir.path(), (ETUDE_PROGRAM_DIR "/etude-asr"), "train", "--config", "indexed.run.yaml",
             "--dry-run", "++frontend_conf.n_mels=16"});
}

TEST_CASE("the indexes of commit 544e3c4 open") {
  const TempDir dir;
  unpack_stored_runs(dir);
  std::map<std::size_t, std::string> last_keys;
  for (const auto& item : fs::directory_iterator(dir / ".etude-index")) {
    if (item.path().extension() == ".index") {
      const etude::detail::IndexFile index(item.path());
      last_keys[index.table().size()] = index.at(index.table().size() - 1).key;
    }
  }
  CHECK(last_keys == std::map<std::size_t, std::string>{{8, "u23"}, {16, "u15"}});
}

}  // namespace
}  // namespace testing
