// One objective: an update applies the gradient of sum(weight x loss) / sum(weight).
#include "support/testing.hpp"

namespace testing {
namespace {

/// The truth: plain LibTorch, one step on each window's joined batch.
etude::NamedTensors joined_training(const std::vector<Batch>& batches, const etude::FitOptions& options) {
  const auto net = make_net();
  torch::optim::SGD optimizer(net->parameters(), torch::optim::SGDOptions(0.1));
  for (std::int64_t epoch = 0; epoch < options.max_epoch; ++epoch) {
    for (std::int64_t start = 0; start < std::ssize(batches); start += options.accum_grad) {
      optimizer.zero_grad();
      const auto window = std::span(batches).subspan(start, std::min(options.accum_grad, std::ssize(batches) - start));
      net->forward(joined(window)).loss.backward();
      if (options.grad_clip > 0) {
        torch::nn::utils::clip_grad_norm_(net->parameters(), options.grad_clip, options.grad_clip_type);
      }
      optimizer.step();
    }
  }
  return snapshot(net);
}

TEST_CASE("1 token of loss 10 and 9 of loss 1 give 1.9") {
  const auto dial = std::make_shared<Dial>();
  const std::vector<Reading> data{{.loss = 10, .grad = 10, .weight = 1}, {.loss = 1, .grad = 1, .weight = 9}};
  const auto summary = Rig{.optimizer = etude::Sgd{{.lr = 1}}}.fit(dial, {.max_epoch = 1, .accum_grad = 2}, data, data);
  CHECK(dial->value() == Approx(-1.9));
  CHECK(summary.train.metrics.at("loss") == Approx(1.9));
  CHECK(summary.train.grad_norm.value() == Approx(1.9));
  CHECK(summary.valid.value().metrics.at("loss") == Approx(1.9));
  CHECK(summary.updates == 1);
}

TEST_CASE("any sizes, accumulation and clipping train as the joined batch does") {
  const auto seed = GENERATE(range(0, 30));
  etude::Rng rng(seed);
  std::vector<std::int64_t> sizes(rng.integer(1, 9));
  std::ranges::generate(sizes, [&] { return rng.integer(1, 40); });
  const etude::FitOptions options{.max_epoch = 2,
                                  .accum_grad = rng.integer(1, 5),
                                  .grad_clip = seed % 3 == 0 ? 0 : rng.uniform(0.05, 1),
                                  .grad_clip_type = std::array{2.0, 1.0, 3.5, kInf}[seed % 4]};
  CAPTURE(seed, sizes, options.accum_grad, options.grad_clip, options.grad_clip_type);
  const std::vector<Batch> batches = make_batches(sizes, seed);
  const auto net = make_net();
  const etude::Summary summary = Rig{}.fit(net, options, batches);
  CHECK(gap(snapshot(net), joined_training(batches, options)) < 1e-6);
  CHECK(summary.updates == 2 * ((std::ssize(sizes) + options.accum_grad - 1) / options.accum_grad));
  CHECK(summary.utterances == 2 * c10::sum_integers(sizes));
}

TEST_CASE("the unit of the weight does not matter, nor whether it is a tensor") {
  const std::vector<Batch> batches = make_batches({3, 17, 5, 1});
  const etude::FitOptions options{.max_epoch = 1, .accum_grad = 3};
  const double unit = GENERATE(1e-9, 1.0, 6000.0, 1e12);
  const auto net = make_net();
  net->tamper = [&](const Batch& batch, etude::StepOutput& output) {
    output.weight = torch::tensor({static_cast<double>(batch.size()) * unit}, torch::kDouble);
  };
  CHECK(Rig{}.fit(net, options, batches).utterances == 26);
  CHECK(gap(snapshot(net), joined_training(batches, options)) < 1e-6);
}

TEST_CASE("a batch of weight zero is left out, whatever its loss") {
  const auto dial = std::make_shared<Dial>();
  const Reading nothing{.loss = kNan, .grad = kNan, .weight = 0};
  Rig rig{.optimizer = etude::Sgd{{.lr = 1}}};
  const auto summary =
      rig.fit(dial, {.max_epoch = 1, .accum_grad = 2}, std::vector<Reading>{nothing, {3, 2, 5}, nothing, nothing});
  CHECK(dial->value() == Approx(-2));
  CHECK(summary.train.metrics.at("loss") == Approx(3));
  CHECK(summary.updates == 1);
  CHECK(summary.skipped_updates == 1);
  CHECK_THAT(rig.log.notices.at(0).message, ContainsSubstring("weight is zero"));
}

TEST_CASE("stats are weighted means, and a Ratio is summed in two parts") {
  const auto net = make_net();
  net->tamper = [](const Batch& batch, etude::StepOutput& output) {
    output.stats = {{"size", batch.size()},
                    {"tensor", torch::tensor({batch.size()})},
                    {"wer", etude::Ratio{1, torch::tensor(batch.size() * batch.size())}},
                    {"loss", 5},
                    {"some", batch.size() == 3 ? torch::tensor(8.0) : Tensor()}};
  };
  const std::vector<Batch> batches = make_batches({1, 3});
  const etude::Summary summary = Rig{}.fit(net, {.max_epoch = 1}, batches, batches);
  for (const etude::Metrics& metrics : {summary.train.metrics, summary.valid.value().metrics}) {
    CHECK(metrics.at("size") == Approx(2.5));
    CHECK(metrics.at("tensor") == Approx(2.5));
    CHECK(metrics.at("wer") == Approx(0.2));
    CHECK(metrics.at("some") == Approx(8));
    CHECK(metrics.at("stats/loss") == Approx(5));
  }
}

TEST_CASE("validation gives the joined batch's loss, over any number of batches") {
  std::vector<std::int64_t> sizes(GENERATE(6, 600));
  std::ranges::generate(sizes, [rng = etude::Rng(1)]() mutable { return rng.integer(1, 20); });
  const std::vector<Batch> batches = make_batches(sizes);
  const auto net = make_net({.batch_norm = true, .dropout = 0.5});
  const etude::Report report = etude::Trainer{net, etude::Sgd{}, etude::ConstantLr{}, on_cpu()}.validate(batches);
  CHECK(net->is_training());
  net->eval();
  CHECK(report.metrics.at("loss") == Approx(net->forward(joined(batches)).loss.item<double>()));
  CHECK(report.utterances == c10::sum_integers(sizes));
}

}  // namespace
}  // namespace testing
