// Updates that are not finite, or that run out of memory, leave no trace.
#include "etude/loop/update/buffer_snapshot.hpp"
#include "support/testing.hpp"

namespace testing {
namespace {

TEST_CASE("3 of 10 updates with NaN gradients are skipped and counted") {
  std::vector<Reading> data(10);
  data[1].grad = data[4].grad = data[9].grad = kNan;
  const auto dial = std::make_shared<Dial>();
  Rig rig;
  const etude::Summary summary = rig.fit(dial, {.max_epoch = 1, .grad_clip = GENERATE(0.0, 5.0)}, data);
  CHECK(summary.updates == 7);
  CHECK(summary.skipped_updates == 3);
  CHECK(summary.utterances == 7);
  CHECK(dial->value() == Approx(-0.7));
  REQUIRE(rig.log.notices.size() == 3);
  CHECK_THAT(rig.log.notices[1].message, ContainsSubstring("'w' is not finite") && ContainsSubstring("batch 5"));
}

TEST_CASE("the skip that reaches the limit in a row stops the run") {
  const std::int64_t limit = GENERATE(1, 2, 5);
  std::vector<Reading> data(20, {.grad = kNan});
  data[limit - 1].grad = 1;
  std::int64_t batches = 0;
  Rig rig{.after = {[&](etude::Run& run) { batches = run.progress().batches; }}};
  CHECK_THAT(error_of([&] { rig.fit(std::make_shared<Dial>(), {.max_skipped_in_a_row = limit}, data); }),
             ContainsSubstring(std::to_string(limit) + " updates in a row") && ContainsSubstring("'w'"));
  CHECK(batches == (2 * limit) - 1);
}

TEST_CASE("a loss that is not finite is skipped even if its gradient is finite") {
  const auto dial = std::make_shared<Dial>();
  Rig rig;
  const auto summary = rig.fit(dial, {.max_epoch = 1}, std::vector<Reading>{{.loss = kInf}, {.loss = 2}});
  CHECK(dial->value() == Approx(-0.1));
  CHECK(summary.train.metrics.at("loss") == 2);
  CHECK_THAT(rig.log.notices.at(0).message, ContainsSubstring("the loss is inf"));
}

TEST_CASE("the schedule does not move on a skipped update") {
  const std::vector<Reading> data{{.grad = kInf}, {.grad = kInf}, {}, {}, {}};
  const auto dial = std::make_shared<Dial>();
  std::vector<double> rates;
  Rig rig{.optimizer = etude::Sgd{{.lr = 1}},
          .scheduler = etude::WarmupLr{{.warmup_steps = 10}},
          .after = {[&](etude::Run& run) { rates.push_back(run.rate()); }}};
  CHECK(rig.fit(dial, {.max_epoch = 1}, data).updates == 3);
  CHECK_THAT(rates, Catch::Matchers::Approx(std::vector{0.1, 0.1, 0.1, 0.2, 0.3}));
  CHECK(dial->value() == Approx(-0.6));
}

etude::AnyOptimizer optimizer_number(int number) {
  if (number == 0) {
    return etude::AdamW{{.lr = 0.01}};
  }
  if (number == 1) {
    return etude::Sgd{{.lr = 0.01, .momentum = 0.9, .dampening = 0.5}};
  }
  return etude::stock<torch::optim::RMSprop>(torch::optim::RMSpropOptions(0.01));
}

TEST_CASE("a run with a bad window ends identical to one without it") {
  const int optimizer = GENERATE(0, 1, 2);
  const std::string fault = GENERATE("NaN", "out of memory in forward", "out of memory in backward", "bad_alloc");
  const std::size_t window = GENERATE(0, 1, 2);
  CAPTURE(optimizer, fault, window);
  const auto train = [&](const std::shared_ptr<Net>& net, const std::vector<Batch>& batches) {
    Rig rig{.optimizer = optimizer_number(optimizer), .scheduler = etude::WarmupLr{{.warmup_steps = 4}}};
    const etude::Summary summary = rig.fit(net, {.max_epoch = 1, .accum_grad = 3}, batches);
    return std::pair(summary, rig.log.notices);
  };
  std::vector<Batch> batches = make_batches({4, 5, 6, 3, 2, 7, 4, 4, 5});
  std::vector<Batch> good = batches;
  good.erase(good.begin() + static_cast<int>(3 * window), good.begin() + static_cast<int>(3 * (window + 1)));
  const auto truth = make_net({.batch_norm = true});
  const etude::Summary expected = train(truth, good).first;

  const auto net = make_net({.batch_norm = true});
  Batch& bad = batches[(3 * window) + 1];
  bad.x = fault == "NaN" ? bad.x * kNan : bad.x;
  net->tamper = [&](const Batch& batch, etude::StepOutput& output) {
    if (batch.keys == bad.keys && fault == "out of memory in forward") {
      torch::empty({std::int64_t{1} << 60U});
    } else if (batch.keys == bad.keys && fault == "out of memory in backward") {
      output.loss.register_hook([](const Tensor&) { TORCH_CHECK_WITH(OutOfMemoryError, false, "no room"); });
    } else if (batch.keys == bad.keys && fault == "bad_alloc") {
      throw std::bad_alloc();
    }
  };
  const auto [summary, notices] = train(net, batches);
  CHECK(gap(snapshot(net), snapshot(truth)) == 0);
  CHECK(summary.skipped_updates == 1);
  CHECK(summary.utterances == expected.utterances);
  CHECK(summary.train.metrics == expected.train.metrics);
  REQUIRE(notices.size() == 1);
  CHECK_THAT(notices[0].message,
             ContainsSubstring(bad.keys[0]) && ContainsSubstring(fault == "NaN" ? "nan" : "memory"));
  CHECK(!std::ranges::search(notices[0].keys, bad.keys).empty());
}

TEST_CASE("buffers are rolled back by selection, as on a GPU") {
  const etude::NamedTensors buffers{{"a", torch::ones({2, 3}).t()}, {"n", torch::tensor(4)}, {"b", torch::zeros({2})}};
  etude::detail::BufferSnapshot before(buffers);
  for (const float skip : {1.0F, 0.0F}) {
    before.take();
    for (const auto& [name, buffer] : buffers) {
      buffer.add_(1);
    }
    before.select_on_device(torch::tensor(skip));
    CHECK(buffers[0].second.sum().item<float>() == 6 * (2 - skip));
    CHECK(buffers[1].second.item<float>() == 5 - skip);
  }
}

TEST_CASE("a stat that is not finite is left out of training means, and stays in validation's") {
  const auto net = make_net();
  net->tamper = [](const Batch& batch, etude::StepOutput& output) {
    output.stats["acc"] = batch.size() == 2 ? kNan : 1;
  };
  const std::vector<Batch> batches = make_batches({3, 2, 2});
  Rig rig;
  const etude::Summary summary = rig.fit(net, {.max_epoch = 1}, batches, batches);
  CHECK(summary.train.metrics.at("acc") == 1);
  CHECK(std::isnan(summary.valid.value().metrics.at("acc")));
  REQUIRE(rig.log.notices.size() == 2);
  CHECK_THAT(rig.log.notices[1].message, ContainsSubstring("validation's 'acc'") && ContainsSubstring("u3"));
}

}  // namespace
}  // namespace testing
