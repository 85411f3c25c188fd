#include <c10/util/ScopeExit.h>
#include <sys/ioctl.h>

#include "etude/detail/report/lines.hpp"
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

TEST_CASE("the console gets plain lines in a file, and a bar on a terminal") {
  std::ostringstream file;
  report_a_run(etude::ConsoleReporter{{.stream = &file}});
  CHECK_THAT(file.str(), ContainsSubstring("train epoch 1 update 2 | loss 2.5 | lr 0.1 grad_norm 2 loss_scale 32768") &&
                             ContainsSubstring("warning: skipped update 2") && ContainsSubstring("4 updates applied") &&
                             !ContainsSubstring("\r"));
  std::ostringstream terminal;
  report_a_run(etude::ConsoleReporter{{.stream = &terminal, .progress_bar = true}});
  CHECK_THAT(terminal.str(), ContainsSubstring("\r\033[Kepoch 1/2 [##..............] 16% lr 0.1") &&
                                 ContainsSubstring("\r\033[Kwarning") && !ContainsSubstring("train epoch"));
  CHECK(etude::detail::clock_time(3847) == "1:04:07");
}

/// What the console shows when standard error is a terminal this wide.
std::string shown_on_terminal(std::uint16_t columns) {
  const int terminal = ::posix_openpt(O_RDWR | O_NOCTTY);
  const winsize window{.ws_row = 24, .ws_col = columns, .ws_xpixel = 0, .ws_ypixel = 0};
  REQUIRE(::ioctl(terminal, TIOCSWINSZ, &window) == 0);
  ::setenv("TERM", "xterm", 1);
  std::stringbuf shown;
  std::streambuf* buffer = std::cerr.rdbuf(&shown);
  const int errors = ::dup(STDERR_FILENO);
  ::dup2(terminal, STDERR_FILENO);
  const auto put_back = c10::make_scope_exit([&] {
    std::cerr.rdbuf(buffer);
    ::dup2(errors, STDERR_FILENO);
    ::close(errors);
    ::close(terminal);
  });
  report_a_run(etude::ConsoleReporter{{.stream = &std::cerr}});
  return shown.str();
}

TEST_CASE("the bar fits its terminal, and one of no width, as mpirun's are, gets plain lines") {
  CHECK_THAT(shown_on_terminal(15), ContainsSubstring("\r\033[Kepoch 1/2 [##.\r"));
  CHECK_THAT(shown_on_terminal(0), ContainsSubstring("train epoch 1 update 2") && !ContainsSubstring("\r"));
}

TEST_CASE("the README's program is the quickstart, and it learns") {
  CHECK_THAT(read_file(ETUDE_SOURCE_DIR "/README.md"),
             ContainsSubstring(read_file(ETUDE_SOURCE_DIR "/examples/quickstart/quickstart.cpp")));
  support::Process program({ETUDE_PROGRAM_DIR "/etude-quickstart"});
  CHECK(program.wait() == 0);
  CHECK_THAT(program.output(), ContainsSubstring("epoch 3 update 48 | acc 0.9"));
}

}  // namespace
}  // namespace testing
