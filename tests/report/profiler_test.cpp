// The profiler, and the warning about slow data.
#include "etude/loop/metrics/data_stall_detector.hpp"
#include "support/testing.hpp"

namespace testing {
namespace {

TEST_CASE("the profiler traces the chosen updates with the loop's phases, and lets go after a failure") {
  const TempDir dir;
  const auto net = make_net();
  etude::Trainer trainer{net, etude::Sgd{}, etude::ConstantLr{}, on_cpu(),
                         etude::Profiler{{.path = dir.path() / "new/trace.json", .first_update = 3, .updates = 2}}};
  const std::vector<Batch> batches = make_batches({2, 2, 2, 2, 2, 2});
  net->tamper = [](const Batch& batch, etude::StepOutput&) {
    if (batch.keys[0] == "u6") {
      throw etude::Error("on purpose");
    }
  };
  CHECK(error_of([&] { trainer.fit(batches, {.max_epoch = 1}); }) == "on purpose");
  net->tamper = [](const Batch& batch, etude::StepOutput&) {
    if (batch.keys[0] == "u4") {
      batch.x.erf();
    }
  };
  trainer.fit(batches, {.max_epoch = 1});

  std::map<std::string, int> counts;
  const nlohmann::json trace = nlohmann::json::parse(read_file(dir.path() / "new/trace.json"));
  for (const nlohmann::json& event : trace.at("traceEvents")) {
    ++counts[event.value("name", "")];
  }
  for (const char* name : {"etude::forward", "etude::optimizer", "etude::data", "etude::agreement", "aten::mse_loss"}) {
    CAPTURE(name);
    CHECK(counts[name] == 2);
  }
  CHECK(counts["etude::backward"] >= 2);
  CHECK(counts["aten::erf"] == 1);
}

TEST_CASE("a run that keeps waiting for its data is told so, once") {
  const auto warnings = [](const std::function<etude::Timing(int)>& timing_of, double seconds) {
    etude::detail::DataStallDetector stalls;
    std::string told;
    for (int update = 0; update < 400; ++update) {
      const etude::Timing timing = timing_of(update);
      told += stalls.observe(timing, seconds > 0 ? seconds : timing.data + timing.forward)
                  .value_or(etude::Notice{})
                  .message;
    }
    return told;
  };
  const std::string hungry = warnings([](int) { return etude::Timing{.data = 0.04, .forward = 0.06}; }, 0);
  CHECK(hungry.starts_with("training waits for its data 40% of the time"));
  CHECK(hungry.rfind("training waits") == 0);
  CHECK(warnings([](int update) { return etude::Timing{.data = update == 0 ? 60.0 : 0, .forward = 0.1}; }, 0).empty());
  CHECK(warnings([](int) { return etude::Timing{.data = 0.05, .forward = 0.1}; }, 0.1).empty());  // hidden by a GPU
}

}  // namespace
}  // namespace testing
