#include <c10/util/ScopeExit.h>
#include <sys/ioctl.h>

#include "etude/report/detail/lines.hpp"
#include "support/process.hpp"
#include "support/testing.hpp"

namespace testing {
namespace {

/// Two epochs of three updates, the second of which is skipped.
template <class Reporter>
void report_a_run(const Reporter& reporter) {
  const std::vector<Reading> data{
      {.loss = 4, .grad = 3, .weight = 1}, {.grad = kNan}, {.loss = 2, .grad = 1, .weight = 3}};
  etude::Trainer{std::make_shared<Dial>(),
                 etude::Sgd{},
                 etude::ConstantLr{},
                 reporter,
                 on_cpu(),
                 etude::AmpPolicy{{.dtype = torch::kHalf}}}
      .fit(data, data, {.max_epoch = 2, .log_interval = 2});
}

TEST_CASE("metrics.jsonl and summary.json carry the run's figures") {
  const TempDir dir;
  report_a_run(etude::JsonReporter{{.dir = dir / "new/exp"}});
  const std::vector<nlohmann::json> rows = read_rows(dir / "new/exp/metrics.jsonl");
  std::string kinds;
  for (const nlohmann::json& row : rows) {
    kinds += row["kind"].get<std::string>() + " ";
  }
  CHECK(kinds == "skipped train epoch valid skipped train epoch valid ");
  const nlohmann::json& row = rows.at(5);
  const nlohmann::json expected = {{"epoch", 2},     {"updates", 4}, {"skipped_updates", 2}, {"loss", 2.5},
                                   {"grad_norm", 2}, {"lr", 0.1},    {"loss_scale", 16384},  {"utterances", 4}};
  for (const auto& [key, value] : expected.items()) {
    CHECK(row[key] == value);
  }
  double phases = 0;
  for (const std::string phase : {"data", "forward", "backward", "optimizer"}) {
    CHECK(row[phase + "_seconds"] > 0);
    phases += row[phase + "_seconds"].get<double>();
  }
  CHECK(phases <= row["seconds"]);
  CHECK(row["utterances_per_second"] == Approx(4 / row["seconds"].get<double>()));

  const auto summary = nlohmann::json::parse(read_file(dir / "new/exp/summary.json"));
  CHECK(summary["status"] == "finished");
  CHECK(summary["updates"] == 4);
  CHECK(summary["skipped_updates"] == 2);
  CHECK(summary["utterances"] == 8);
}

TEST_CASE("a new run in a used folder keeps the earlier log beside its own") {
  const TempDir dir;
  dir.write("metrics.jsonl", "earlier\n");
  report_a_run(etude::JsonReporter{{.dir = dir.path()}});
  CHECK(read_file(dir / "metrics.jsonl.1") == "earlier\n");
  CHECK(read_rows(dir / "metrics.jsonl").size() == 8);
  CHECK_THAT(error_of([&] { report_a_run(etude::JsonReporter{{.dir = dir / "metrics.jsonl/exp"}}); }),
             ContainsSubstring("cannot create"));
}

TEST_CASE("the README's program is the quickstart, and it learns") {
  CHECK_THAT(read_file(ETUDE_SOURCE_DIR "/README.md"),
             ContainsSubstring(read_file(ETUDE_SOURCE_DIR "/examples/quickstart/quickstart.cpp")));
  support::Process program({ETUDE_PROGRAM_DIR "/etude-quickstart"});
  CHECK(program.wait() == 0);
  CHECK_THAT(program.output(), Catch::Matchers::Matches(R"([\s\S]*\nepoch +3 +48 [^\n]* acc +0\.9[\s\S]*)"));
}

}  // namespace
}  // namespace testing
