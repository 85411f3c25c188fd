#include "support/ctc.hpp"

namespace testing {
namespace {

TEST_CASE("the loss scale backs off and grows, and an overflow changes no weight or moment") {
  const auto dial = std::make_shared<Dial>();
  etude::AmpPolicy amp{{.dtype = torch::kHalf, .scaler = {.init_scale = 1024, .growth_interval = 2}}};
  etude::Trainer trainer{dial, etude::AdamW{}, etude::ConstantLr{}, std::ref(amp), AfterUpdate{}, on_cpu()};
  std::vector<double> scales;
  std::vector<etude::NamedTensors> states;
  trainer.policy<AfterUpdate>().action = [&](etude::Run&) {
    scales.push_back(amp.loss_scale().item<double>());
    states.push_back(snapshot(trainer.optimizer().save_state()));
    states.back().push_back(snapshot(dial).at(0));
  };
  trainer.fit(std::vector<Reading>{{}, {.grad = kInf}, {}, {}}, {.max_epoch = 1});
  CHECK(scales == std::vector<double>{1024, 512, 512, 1024});
  CHECK(states[0].size() == 4);
  CHECK(gap(states[0], states[1]) == 0);
  CHECK(gap(states[1], states[2]) > 0);
}

TEST_CASE("gradients that overflow down to the floor stop the run, naming the parameter") {
  const auto dial = std::make_shared<Dial>();
  Rig rig{.amp = {.dtype = torch::kHalf, .scaler = {.init_scale = 1024, .min_scale = 1}}};
  CHECK_THAT(error_of([&] { rig.fit(dial, {}, std::vector<Reading>(50, {.grad = kInf})); }),
             ContainsSubstring("11 updates in a row") && ContainsSubstring("floor") && ContainsSubstring("'w'"));
  CHECK(dial->value() == 0);
}

TEST_CASE("a lone bad batch at the floor is only skipped") {
  Rig rig{.amp = {.dtype = torch::kHalf, .scaler = {.init_scale = 2, .min_scale = 1}}};
  const auto summary = rig.fit(std::make_shared<Dial>(), {.max_epoch = 5}, std::vector<Reading>{{.grad = kInf}, {}});
  CHECK(summary.updates == 5);
  CHECK(summary.train.loss_scale == 1);
}

TEST_CASE("gradients are unscaled before they are clipped") {
  const auto dial = std::make_shared<Dial>();
  Rig rig{.optimizer = etude::Sgd{{.lr = 1}}, .amp = {.dtype = torch::kHalf}};
  const auto summary = rig.fit(dial, {.max_epoch = 1, .grad_clip = 5}, std::vector<Reading>{{.grad = 3}, {.grad = 8}});
  CHECK(dial->value() == Approx(-8));
  CHECK(summary.train.grad_norm.value() == Approx(5.5));
}

TEST_CASE("mixed precision runs in training and validation, and stays near fp32 whatever the weight") {
  const at::ScalarType dtype = GENERATE(torch::kBFloat16, torch::kHalf);
  const std::vector<Batch> batches = make_batches({8, 3, 12, 5});
  const auto truth = make_net();
  Rig{}.fit(truth, {.max_epoch = 3, .accum_grad = 2}, batches);

  const auto net = make_net();
  net->tamper = [&](const Batch& batch, etude::StepOutput& output) {
    CHECK(net->first(batch.x).scalar_type() == dtype);
    output.weight = 6000 * batch.size();
  };
  Rig rig{.amp = {.dtype = dtype, .scaler = {.init_scale = 1024}}};
  CHECK(rig.fit(net, {.max_epoch = 3, .accum_grad = 2}, batches, batches).updates == 6);
  CHECK(gap(snapshot(net), snapshot(truth)) < (dtype == torch::kHalf ? 1e-3 : 1e-2));
  CHECK(gap(snapshot(net), snapshot(truth)) > 0);
  CHECK(net->first(batches[0].x).scalar_type() == torch::kFloat);
}

TEST_CASE("CTC over 1000 frames with logits up to 60 stays finite and within 2% of fp32") {
  etude::Rng rng(1);
  const std::vector batches{speech_of({0, 1}, rng, 1000)};
  const auto loss_under = [&](at::ScalarType dtype) {
    const auto model = make_ctc(0);
    const Tensor head = model->named_parameters()["head.weight"];
    // The head's input is normalised, of length 4, so with rows of length 2 a bias of 52 gives logits up to 60.
    head.data().mul_(2 / head.data().norm(2, 1, /*keepdim=*/true));
    model->named_parameters()["head.bias"].data()[1] = 52;
    const auto summary =
        Rig{.amp = {.dtype = dtype, .scaler = {.init_scale = 1}}}.fit(model, {.max_epoch = 1}, batches);
    const etude::Autocast autocast(torch::kCPU, dtype);
    CHECK(model->forward(batches[0]).loss.scalar_type() == torch::kFloat);
    CHECK(summary.updates == 1);
    return summary.train.metrics.at("loss");
  };
  const double truth = loss_under(torch::kFloat);
  CHECK(truth > 1000);
  CHECK(loss_under(torch::kHalf) == Approx(truth).epsilon(0.02));
  CHECK(loss_under(torch::kBFloat16) == Approx(truth).epsilon(0.02));
}

}  // namespace
}  // namespace testing
