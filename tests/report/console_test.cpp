// The console, in a real pseudo-terminal and in a file.
#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <regex>

#include "etude/report/detail/lines.hpp"
#include "etude/testing/ranks.hpp"
#include "support/child.hpp"
#include "support/testing.hpp"

namespace testing {
namespace {

/// Dial, with many figures of very different sizes, and a validation loss that is best in the second epoch.
struct TalkativeDial : Dial {
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): on purpose
  etude::StepOutput forward(const Reading& reading) const {
    etude::StepOutput output = Dial::forward(reading);
    output.stats = {{"a_stat_with_a_long_name", reading.loss / 7}, {"acc", 0.5}, {"tiny", 1e-9}, {"語", 12345678}};
    return output;
  }

  etude::StepOutput validation_step(const Reading& /*reading*/) const {
    // A slow validation is the thing under test: the bar appears only after half a second.
    std::this_thread::sleep_for(std::chrono::milliseconds(++validations == 2 ? pause : 0));
    return {.loss = torch::tensor(std::abs(value() + 0.4) + 1)};
  }

  int pause = 0;
  mutable int validations = 0;
};

/// Three epochs of three updates, the second of which is skipped. Its output goes to "terminal", if that is given.
const ChildProgram kConsoleRun("console run", [](const nlohmann::json& job) {
  const int pipe = ::dup(STDOUT_FILENO);
  if (job.contains("terminal")) {
    ::dup2(::open(job["terminal"].get<std::string>().c_str(), O_WRONLY | O_NOCTTY), STDOUT_FILENO);
  }
  const AfterUpdate warn{[](etude::Run& run) {
    if (run.epoch() == 1 && run.progress().batches == 1) {
      run.tell({.kind = etude::NoticeKind::warning,
                .message = "the key \033[2J" + std::string(150, 'k') +
                           " 語語語語語語語語語語語語語語語語語語語語語語語語語語語語語語 is odd"});
    }
  }};
  const auto model = std::make_shared<TalkativeDial>();
  model->pause = job.value("pause", 0);
  const std::vector<Reading> data{{.loss = 40000}, {.grad = kNan}, {.loss = 0.002}};
  const auto command_for = [](const fs::path& weights) { return std::vector<std::string>{"printf", "%s", weights}; };
  etude::Trainer{model,
                 etude::Sgd{{.lr = 0.1}},
                 etude::ConstantLr{},
                 on_cpu(),
                 warn,
                 etude::CheckpointPolicy{{.dir = job["dir"].get<std::string>()}},
                 etude::ConsoleReporter{{.phase_times = job.value("phases", false), .command_for = command_for}}}
      .fit(data, data, {.max_epoch = job.value("epochs", 3), .log_interval = 1});
  ::dup2(pipe, STDOUT_FILENO);
  return nlohmann::json();
});

/// All that the run writes to a terminal of this width.
std::string written_to_terminal(std::uint16_t columns, nlohmann::json job, const std::string& no_color = "") {
  const int terminal = ::posix_openpt(O_RDWR | O_NOCTTY);
  const winsize window{.ws_row = 24, .ws_col = columns, .ws_xpixel = 0, .ws_ypixel = 0};
  REQUIRE((::unlockpt(terminal) == 0 && ::ioctl(terminal, TIOCSWINSZ, &window) == 0));
  job["terminal"] = ::ptsname(terminal);
  support::Process process(kConsoleRun.command(job), {"TERM=xterm", "NO_COLOR=" + no_color});
  std::string text;
  std::array<char, 4096> block{};
  pollfd ready{.fd = terminal, .events = POLLIN, .revents = 0};
  for (ssize_t count = 0; ::poll(&ready, 1, 60000) > 0 && (count = ::read(terminal, block.data(), block.size())) > 0;) {
    text.append(block.data(), count);
  }
  ::close(terminal);
  REQUIRE(process.wait() == 0);
  return text;
}

/// The widest line or bar. The text's only characters beyond ASCII take three bytes and two columns.
std::size_t widest_line(const std::string& text) {
  std::size_t widest = 0;
  std::istringstream lines(
      std::regex_replace(std::regex_replace(text, std::regex("\033\\[[0-9]*[mK]"), ""), std::regex("\r"), "\n"));
  for (std::string line; std::getline(lines, line);) {
    widest = std::max(widest, std::regex_replace(line, std::regex("語"), "..").size());
  }
  return widest;
}

TEST_CASE("on a terminal, lines and bars fit, and warnings are in colour unless NO_COLOR is set") {
  const auto columns = GENERATE(as<std::uint16_t>{}, 40, 80, 120);
  const TempDir dir;
  const std::string text =
      written_to_terminal(columns, {{"dir", dir / std::string(130, 'd')}, {"pause", columns == 80 ? 700 : 0}});
  INFO(text);
  CHECK(widest_line(text) <= columns);
  CHECK(widest_line(text) >= columns - 2U);
  CHECK_THAT(text, ContainsSubstring("\r\033[Kepoch 1/3 [#...............] 11%") && !ContainsSubstring("\ntrain "));
  CHECK_THAT(text, ContainsSubstring("\033[33mwarning: skipped update 2") &&
                       ContainsSubstring("\033[33m4 warnings in all; see above"));
  CHECK_THAT(text, !ContainsSubstring("\033[2J"));
  if (columns == 80) {
    CHECK_THAT(text, ContainsSubstring("\r\033[Kvalidating [##########......] 66% 2 batches"));
    CHECK_THAT(written_to_terminal(columns, {{"dir", dir / "plain"}}, "1"),
               ContainsSubstring("warning: ") && !ContainsSubstring("\033[3"));
  }
}

TEST_CASE("a terminal of no width, as mpirun's are, gets plain lines") {
  const TempDir dir;
  CHECK_THAT(written_to_terminal(0, {{"dir", dir.path()}}),
             ContainsSubstring("\ntrain ") && !ContainsSubstring("\033"));
}

TEST_CASE("in a file, a run says what it will do, keeps its columns in place, and ends with the file to use") {
  const TempDir dir;
  const fs::path folder = dir / ("it's " + std::string(130, 'd'));
  const std::string text = kConsoleRun.run({{"dir", folder}})["output"];
  INFO(text);
  CHECK(widest_line(text) <= 100);
  CHECK(text.starts_with("model    TalkativeDial, with 1 parameter\ndata "));
  for (const char* part : {"\ndevices  1 x cpu; checkpoints in", "\nbatch    1 batch in an update\n",
                           "\nlength   about 9 updates, in at most 3 epochs of 3 updates\nstart    afresh\n",
                           "\n      epoch   update       loss        lr  grad_norm    utt/s      left\n",
                           "\ntrain     1        1      40000  1.00e-01          1 ",
                           "\ntrain     1        2      0.002  1.00e-01          1 ",
                           "\nvalid     1        2        1.2  * best loss so far\n",
                           "\nvalid     2        4          1  * best loss so far\n",
                           "\nvalid     3        6        1.2  (best loss 1)\n", "\n4 warnings in all; see above\n"}) {
    CHECK_THAT(text, ContainsSubstring(part));
  }
  CHECK_THAT(text, !ContainsSubstring("\033") && !ContainsSubstring("\r") && !ContainsSubstring("backward"));
  support::Process shell({"sh", dir.write("command", text.substr(text.rfind("  printf")))});
  CHECK(shell.wait() == 0);
  CHECK(shell.output() == folder / "model.pt.best");

  const std::string resumed = kConsoleRun.run({{"dir", folder}, {"epochs", 4}, {"phases", true}})["output"];
  CHECK_THAT(resumed, ContainsSubstring("\nstart    resuming from") && ContainsSubstring("1.4  (best loss 1)") &&
                          ContainsSubstring("backward"));
  CHECK(resumed.find("resuming from") == resumed.rfind("resuming from"));
  CHECK(widest_line(resumed) <= 100);
}

TEST_CASE("a run's plan has its data in hours and its effective batch") {
  etude::Manifest manifest;
  manifest.utterances.resize(120, {.source_len = 600});
  const etude::Loader loader(etude::BatchSampler(manifest, {.batch_size = 10}),
                             [](const etude::Indices&, etude::Rng&) { return Reading{}; });
  std::ostringstream out;
  etude::Trainer{std::make_shared<Dial>(), etude::Sgd{}, etude::ConstantLr{}, on_cpu(),
                 etude::ConsoleReporter{{.stream = &out}}}
      .fit(loader, {.accum_grad = 3, .max_update = 1});
  CHECK_THAT(out.str(), ContainsSubstring("data     12 minutes in 120 utterances; no validation\n") &&
                            ContainsSubstring(
                                "3 batches in an update (1 rank x accum_grad 3): about 30 utterances or 3 minutes\n"));
  CHECK(etude::detail::clock_time(3847) == "1:04:07");
}

TEST_CASE("a source's own data_size is used only if it gives a DataSize") {
  struct Counted : std::vector<Reading> {
    using vector::vector;
    static std::size_t data_size() { return 7; }
  };
  struct Described : std::vector<Reading> {
    using vector::vector;
    static etude::DataSize data_size() { return {.utterances = 7, .hours = 2}; }
  };
  const auto console_for = [](const auto& data) {
    std::ostringstream out;
    etude::Trainer{std::make_shared<Dial>(), etude::Sgd{}, etude::ConstantLr{}, on_cpu(),
                   etude::ConsoleReporter{{.stream = &out}}}
        .fit(data, {.max_epoch = 1});
    return out.str();
  };
  CHECK_THAT(console_for(Counted(2)), !ContainsSubstring("7 utterances"));
  CHECK_THAT(console_for(Described(2)), ContainsSubstring("2 hours in 7 utterances"));
}

TEST_CASE("a plan counts the data of all ranks where each has its own") {
  const auto plans = etude::testing::run_on_ranks(2, [](const etude::World& world) -> nlohmann::json {
    std::ostringstream out;
    const auto step = [](torch::nn::Linear& line, const torch::Tensor& x) { return etude::StepOutput{line(x).mean()}; };
    const std::vector data(3, torch::ones({5, 1}));
    etude::Trainer{etude::with_loss(torch::nn::Linear(1, 1), step), etude::Sgd{}, etude::ConstantLr{},
                   etude::DdpPolicy{world}, etude::ConsoleReporter{{.stream = &out}}}
        .fit(etude::per_rank(data), {.max_epoch = 1});
    return out.str();
  });
  CHECK_THAT(plans[0].get<std::string>(), ContainsSubstring("\ndata     30 utterances"));
}

TEST_CASE("an exception from on_progress leaves fit as it was thrown") {
  struct FullDisk {
    static void on_progress(const etude::TaskProgress& /*progress*/) { throw std::overflow_error("the disk is full"); }
  };
  const std::vector<Reading> data(2);
  etude::Trainer trainer{std::make_shared<Dial>(), etude::Sgd{}, etude::ConstantLr{}, on_cpu(), FullDisk{}};
  CHECK_THROWS_AS(trainer.fit(data, data, {.max_epoch = 1}), std::overflow_error);
}

TEST_CASE("the best so far is the best that the folder keeps, and a finished run says that it is") {
  const TempDir dir;
  const auto console_for = [](const etude::CheckpointOptions& saving, std::int64_t epochs) {
    std::ostringstream out;
    const std::vector<Reading> data(2);
    etude::Trainer{std::make_shared<TalkativeDial>(),
                   etude::Sgd{{.lr = 0.1}},
                   etude::ConstantLr{},
                   on_cpu(),
                   etude::CheckpointPolicy{saving},
                   etude::ConsoleReporter{{.stream = &out}}}
        .fit(data, data, {.max_epoch = epochs});
    return out.str();
  };
  CHECK_THAT(console_for({.dir = dir / "a"}, 3),
             ContainsSubstring("1.2  (best loss 1)") && !ContainsSubstring("already"));
  CHECK_THAT(console_for({.dir = dir / "a"}, 3), ContainsSubstring("has reached its end already"));
  CHECK_THAT(console_for({.dir = dir / "b", .resume_from = dir / "a"}, 5),
             ContainsSubstring("1.4  * best loss so far") && ContainsSubstring("1.6  (best loss 1.4)"));
  console_for({.dir = dir / "none", .keep_best = 0}, 3);
  CHECK_THAT(console_for({.dir = dir / "none", .keep_best = 0}, 4), ContainsSubstring("1.4  (best loss 1)"));
}

TEST_CASE("a run that has skipped every update recommends no weights") {
  const TempDir dir;
  std::ostringstream out;
  etude::Trainer trainer{std::make_shared<Dial>(),
                         etude::Sgd{},
                         etude::ConstantLr{},
                         on_cpu(),
                         etude::CheckpointPolicy{{.dir = dir.path()}},
                         etude::ConsoleReporter{{.stream = &out}}};
  CHECK_THROWS_AS(trainer.fit(std::vector<Reading>{{.grad = kNan}}, {.max_epoch = 2}), etude::Error);
  CHECK_THAT(out.str(), ContainsSubstring("2 skipped so far") && !ContainsSubstring("the weights to use") &&
                            !ContainsSubstring("finished"));
}

TEST_CASE("a row with the parts of a loss takes one line, and a length of speech has three digits") {
  const etude::detail::ReportTable table{.width = 100, .has_time_left = true, .phase_times = false};
  etude::Report report{.span = etude::Span::epoch, .epoch = 1, .metrics = {{"loss", 3}, {"loss_ctc", 2}}, .frames = 8};
  CHECK_THAT(table.lines_of(report, "").at(0), ContainsSubstring("loss_ctc"));
  report.metrics.insert({{"acc", 0.5}, {"loss_att", 1}, {"loss_pre", 1}, {"pre_loss_att", 1}});
  report.padded_frames = 10;
  REQUIRE(table.lines_of(report, "").size() == 1);
  CHECK_THAT(table.lines_of(report, "")[0], ContainsSubstring("acc     0.5  padding 20%"));
  CHECK(etude::detail::duration_in_words(0.2279) == "13.7 minutes");
  CHECK(etude::detail::duration_in_words(1 / 3600.0) == "1 second");
  CHECK(etude::detail::duration_in_words(12345.6) == "12346 hours");
}

TEST_CASE("the closing command gives a shell a path with control characters, and sends the terminal none") {
  const std::string path = "a\033[2J it's \u009b" + std::string(40, '\a');
  std::string script;
  for (const std::string& line : etude::detail::command_lines({"printf", "%s", path, "\u009b"}, 40)) {
    CHECK(etude::printable(line) == line);
    CHECK(line.size() <= 40);
    script += line + "\n";
  }
  support::Process shell({"sh", "-c", script});
  CHECK(shell.wait() == 0);
  CHECK(shell.output() == path + "\u009b");
}

TEST_CASE("wide symbols fit a line, and no control character reaches it") {
  CHECK(etude::detail::wrapped("", "✅✅✅", 0, 4) == std::vector<std::string>{"✅✅", "✅"});
  CHECK(etude::detail::wrapped("", "a\u009b2J\a§é", 0, 80) == std::vector<std::string>{"a?2J?§é"});
}

}  // namespace
}  // namespace testing
