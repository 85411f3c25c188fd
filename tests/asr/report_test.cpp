// etude-asr report.
#include "support/tones.hpp"

namespace testing {
namespace {

TEST_CASE("a report has several runs' curves, checkpoints and warnings, and their text stays text") {
  const TempDir dir;
  const std::string program = ETUDE_PROGRAM_DIR "/etude-asr";
  CHECK_THAT(output_of(tone_training(dir, {"++train_conf.max_epoch=2"})),
             ContainsSubstring("etude-asr decode --model-dir " + (dir / "exp").string()) &&
                 ContainsSubstring("model.pt.avg2"));
  std::string rows = R"({"kind": "skipped", "message": "<script>alert(1)</script>", "keys": ["<img src=x>", "語"]}
{"kind": "valid", "set": "'><b>", "updates": 5, "loss": null, "cer": 12.5}
)";
  for (int update = 1; update <= 20000; ++update) {
    rows += c10::str(R"({"kind": "train", "updates": )", update, R"(, "loss": )", 100.0 / update, "}\n");
  }
  const fs::path live = dir.write("<live>/metrics.jsonl", rows + R"({"kind": "tra)").parent_path();
  output_of({program, "report", dir / "exp", live, "-o", dir / "page.html"});
  const std::string page = read_file(dir / "page.html");
  for (const char* part :
       {"Training loss", "Validation cer", "Validation wer", "Learning rate", "Utterances per second",
        "<td>finished</td>", "<td>running or killed</td><td>none</td><td>20000</td>", "12.5 at update 5",
        "<td>000002-update-", "&#60;script&#62;alert(1)", "&#60;img src=x&#62;<br>語",
        "&#60;live&#62;, &#39;&#62;&#60;b&#62;"}) {
    CHECK_THAT(page, ContainsSubstring(part));
  }
  for (const char* part : {"<script", "<img", "<live", "//", "nan", "inf "}) {
    CHECK_THAT(page, !ContainsSubstring(part));
  }
  CHECK(page.size() < 40000);

  CHECK_THAT(output_of({program, "report", dir / "audio"}, 2), ContainsSubstring("has no metrics.jsonl"));
  dir.write("<live>/metrics.jsonl", "\n[1]\n");
  CHECK_THAT(output_of({program, "report", live}, 2), ContainsSubstring("metrics.jsonl:2: "));
}

TEST_CASE("a report has the weights to use, the settings that differ, sample transcripts, and a failure") {
  const TempDir dir;
  output_of(tone_training(dir, {"++train_conf.max_epoch=1", "++train_conf.avg_nbest_model=0"}));
  output_of(tone_training(dir, {"++optim_conf.lr=1e30", "++output_dir=" + (dir / "wild").string()}), 1);
  const fs::path old = dir.write("old/metrics.jsonl", "").parent_path();
  dir.write("old/summary.json", R"({"status": "finished", "valid": {"loss": null}})");
  output_of({(ETUDE_PROGRAM_DIR "/etude-asr"), "report", dir / "exp", dir / "wild", old, "-o", dir / "page.html"});
  const std::string page = read_file(dir / "page.html");
  const std::string reference = read_rows(dir / "dev.jsonl").at(0).at("target");
  for (const std::string& part : std::vector<std::string>{
           "<td>finished</td><td>model.pt.best</td>", "<td>failed</td><td>none</td>", "<td>diverged</td>",
           "<td>optim_conf.lr</td><td><div class=text>0.01</div>", "<td>dev0</td><td>" + reference + "</td>"}) {
    CHECK_THAT(page, ContainsSubstring(part));
  }
  CHECK_THAT(page, !ContainsSubstring("<td>output_dir"));
}

TEST_CASE("a dry run's lines fit, and neither they nor an error pass on a manifest's control characters") {
  const TempDir dir;
  const std::string odd =
      "++train_data_set_list=" +
      dir.write("odd.jsonl", R"({"key": "a\u001b[2J", "source": "b\u001b[2J.wav", "target": "a"})").string();
  CHECK_THAT(output_of(tone_training(dir, {odd}), 2), ContainsSubstring("b?[2J.wav") && !ContainsSubstring("\033"));
  const std::string more =
      "++valid_data_set_list=" +
      dir.write("more.jsonl", read_file(dir / "odd.jsonl") + "\n" + read_file(dir / "dev.jsonl")).string();
  support::Process dry(tone_training(dir, {more, "--dry-run"}));
  CHECK(dry.wait() == 2);
  CHECK_THAT(dry.output(), ContainsSubstring("a?[2J is unreadable") && !ContainsSubstring("\033"));
  for (const std::string& line : etude::detail::split(dry.output(), '\n')) {
    CHECK(line.size() <= 100);
  }
}

TEST_CASE("a run whose weights-only files lack a part gives a command that decodes all the same") {
  const TempDir dir;
  const std::string output =
      output_of(tone_training(dir, {"++train_conf.max_epoch=1", "++train_conf.effective_save_name_excludes=head"}));
  CHECK_THAT(output, !ContainsSubstring("--weights model.pt") && ContainsSubstring("--weights"));
  output_of({(ETUDE_PROGRAM_DIR "/etude-asr"), "decode", "--model-dir", dir / "exp", "--weights", dir / "exp",
             dir / "dev.jsonl"});
}

TEST_CASE("listing checkpoints reads no tensors") {
  const TempDir dir;
  output_of(tone_training(dir, {"++train_conf.max_epoch=1"}));
  const fs::path file = etude::list_checkpoints(dir / "exp").at(0).path / "model.0.safetensors";
  std::fstream(file, std::ios::in | std::ios::out).seekp(-4, std::ios::end) << "oops";
  CHECK(etude::list_checkpoints(dir / "exp").at(0).problem.empty());
  CHECK(!etude::inspect_checkpoints(dir / "exp").at(0).problem.empty());
}

}  // namespace
}  // namespace testing
