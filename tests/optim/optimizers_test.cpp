// The fused optimizers, against LibTorch's own.
#include "etude/loop/update/grad_norm.hpp"
#include "support/testing.hpp"

namespace testing {
namespace {

/// Many small weights, each pulled to a target. Step `i` leaves out those whose number divides by `i`.
struct Many : torch::nn::Module {
  explicit Many(int count) {
    torch::manual_seed(1);
    for (int i = 0; i < count; ++i) {
      weights.push_back(register_parameter("w" + std::to_string(i), torch::randn({1 + (i % 5), 3})));
    }
  }

  etude::StepOutput forward(int step) {
    Tensor loss = torch::zeros({});
    for (std::size_t i = 0; i < weights.size(); ++i) {
      loss = step > 1 && i % step == 0 ? loss : loss + (weights[i] - step).square().sum();
    }
    return {.loss = loss / 10};
  }

  std::vector<Tensor> weights;
};

template <class Stock, class Options>
void check_against(etude::AnyOptimizer fused, const Options& options, int count, const std::vector<int>& steps) {
  const auto truth = std::make_shared<Many>(count);
  Stock optimizer(truth->parameters(), options);
  for (const int step : steps) {
    optimizer.zero_grad();
    truth->forward(step).loss.backward();
    optimizer.step();
  }
  for (etude::AnyOptimizer& ours : std::array<etude::AnyOptimizer, 2>{std::move(fused), etude::stock<Stock>(options)}) {
    const auto model = std::make_shared<Many>(count);
    Rig{.optimizer = std::move(ours)}.fit(model, {.max_epoch = 1, .grad_clip = 0}, steps);
    CHECK(gap(snapshot(model), snapshot(truth)) < 1e-6);
  }
}

TEST_CASE("500 tensors under 20 AdamW steps equal the stock optimizer") {
  check_against<torch::optim::AdamW>(etude::AdamW{}, torch::optim::AdamWOptions(), 500, std::vector(20, 1));
}

TEST_CASE("an unused parameter gets no decay, no moment and no step") {
  using namespace torch::optim;
  const std::vector steps{2, 3, 3, 1, 2, 5};
  check_against<AdamW>(etude::AdamW{{.lr = 0.01, .weight_decay = 0.5}}, AdamWOptions(0.01).weight_decay(0.5), 7, steps);
  check_against<Adam>(etude::Adam{{.lr = 0.01, .weight_decay = 0.5, .amsgrad = true}},
                      AdamOptions(0.01).weight_decay(0.5).amsgrad(true), 7, steps);
  check_against<SGD>(etude::Sgd{{.lr = 0.01, .momentum = 0.9, .dampening = 0.3, .weight_decay = 0.5}},
                     SGDOptions(0.01).momentum(0.9).dampening(0.3).weight_decay(0.5), 7, steps);
  check_against<SGD>(etude::Sgd{{.lr = 0.01, .momentum = 0.9, .nesterov = true}},
                     SGDOptions(0.01).momentum(0.9).nesterov(true), 7, steps);
}

struct Awkward : torch::nn::Module {
  Awkward() {
    torch::manual_seed(1);
    turned = register_parameter("turned", torch::randn({3, 5}).t());
    register_parameter("tied", turned);
    wide = register_parameter("wide", torch::randn({4}, torch::kDouble));
    frozen = register_parameter("frozen", torch::ones({2}), /*requires_grad=*/false);
    table = register_parameter("table", torch::randn({4, 3}));
  }

  etude::StepOutput forward(bool sparse) const {
    const Tensor rows = torch::embedding(table, torch::tensor({1, 1, 3}), -1, false, sparse);
    return {.loss = (turned * torch::arange(15).view({5, 3})).sin().sum() + wide.square().sum() + frozen.sum() +
                    rows.square().sum()};
  }

  Tensor turned, wide, frozen, table;
};

TEST_CASE("transposed, tied, frozen, double and sparse parameters are stepped rightly") {
  const auto truth = std::make_shared<Awkward>();
  torch::optim::AdamW optimizer({truth->turned, truth->wide, truth->table}, torch::optim::AdamWOptions(0.01));
  for (int i = 0; i < 5; ++i) {
    optimizer.zero_grad();
    truth->forward(false).loss.backward();
    optimizer.step();
  }
  const auto model = std::make_shared<Awkward>();
  Rig{.optimizer = etude::AdamW{{.lr = 0.01}}}.fit(model, {.max_epoch = 5, .grad_clip = 0}, std::array{true});
  CHECK(gap(snapshot(model), snapshot(truth)) < 1e-6);
}

TEST_CASE("a parameter that a callback unfreezes starts to train") {
  const auto net = make_net();
  const Tensor before = net->first->weight.requires_grad_(false).clone();
  Rig rig{.optimizer = etude::AdamW{}, .after = {[&](etude::Run& run) {
                                         CHECK(net->first->weight.equal(before) == (run.updates() <= 2));
                                         net->first->weight.requires_grad_(run.updates() >= 2);
                                       }}};
  CHECK(rig.fit(net, {.max_epoch = 4}, make_batches({4})).updates == 4);
}

TEST_CASE("groups are chosen by name, the first match winning") {
  const std::vector<Batch> batches = make_batches({4});
  const auto truth = make_net();
  truth->forward(batches[0]).loss.backward();
  const auto step = [](const Tensor& w, double lr, double decay) { w.data().sub_(w.grad() + decay * w.data(), lr); };
  step(truth->first->bias, 0.1, 0);
  step(truth->second->bias, 0.1, 0);
  step(truth->first->weight, 0.5, 0.2);
  step(truth->second->weight, 0.1, 0.2);

  const auto net = make_net();
  Rig rig{.optimizer =
              etude::Sgd{{.weight_decay = 0.2,
                          .groups = {{.match = {"*.bias"}, .weight_decay = 0}, {.match = {"first"}, .lr = 0.5}}}}};
  CHECK(rig.fit(net, {.max_epoch = 1}, batches).train.rates == std::vector{0.1, 0.1, 0.5});
  CHECK(gap(snapshot(net), snapshot(truth)) < 1e-6);
  CHECK_THAT(refusal_of([&] { Rig{.optimizer = etude::Sgd{{.groups = {{{"firs"}}}}}}.fit(net, {}, batches); }),
             ContainsSubstring("'firs' matches no parameter") && ContainsSubstring("first.weight"));
}

TEST_CASE("the norm of a large gradient is exact") {
  const Tensor values = torch::rand({5000017}, etude::Rng(1).generator());
  const double p = GENERATE(1.0, 2.0, kInf);
  for (const Tensor& tensor : {values, values.narrow(0, 3, 1003)}) {
    CHECK(etude::detail::norms_of({tensor}, p).item<double>() ==
          Approx(at::linalg_vector_norm(tensor.to(torch::kDouble), p).item<double>()).epsilon(2e-6));
  }
  values[70000] = kNan;
  CHECK(std::isnan(etude::detail::norms_of({values}, p).item<double>()));
}

TEST_CASE("the schedules follow their formulas") {
  const etude::WarmupLr warmup{{.warmup_steps = 100}};
  CHECK(warmup.rate(1e-3, 1) == Approx(1e-5));
  CHECK(warmup.rate(1e-3, 100) == Approx(1e-3));
  CHECK(warmup.rate(1e-3, 400) == Approx(5e-4));
  const etude::LinearLr linear{{.warmup_steps = 10, .total_steps = 110, .min_lr_ratio = 0.1}};
  CHECK(linear.rate(2, 1) == Approx(0.2));
  CHECK(linear.rate(2, 10) == Approx(2));
  CHECK(linear.rate(2, 60) == Approx(1));
  CHECK(linear.rate(2, 500) == Approx(0.2));
  CHECK_THAT(refusal_of([] { etude::LinearLr{{.warmup_steps = 9, .total_steps = 9}}; }),
             ContainsSubstring("total_steps"));
}

}  // namespace
}  // namespace testing
