#include "support/python.hpp"
#include "support/ranks.hpp"

namespace testing {
namespace {

/// A tall matrix and a wide one of the same shape, a square one that only some batches use, and an output layer.
struct Matrices : torch::nn::Module {
  Matrices() {
    torch::manual_seed(1);
    tall = register_module("tall", torch::nn::Linear(4, 9));
    wide = register_module("wide", torch::nn::Linear(9, 4));
    square = register_module("square", torch::nn::Linear(4, 4));
    head = register_module("head", torch::nn::Linear(4, 1));
  }

  etude::StepOutput forward(const Batch& batch) {
    const Tensor x = wide(tall(batch.x).tanh());
    return {.loss = torch::mse_loss(head(batch.size() % 2 == 0 ? square(x) : x), batch.y), .weight = batch.size()};
  }

  torch::nn::Linear tall{nullptr}, wide{nullptr}, square{nullptr}, head{nullptr};
};

const std::vector<std::int64_t> kMuonSizes{9, 12, 30, 7, 15, 8, 22, 11, 10, 13};

etude::Muon exact_muon() { return etude::Muon{{.lr = 0.02, .ns_dtype = torch::kFloat, .exclude = {"head"}}}; }

TEST_CASE("Muon makes PyTorch's 20 updates, with AdamW for the rest", "[peer]") {
  const json recipes = json::parse(R"([
    {"lr": 0.02}, {"lr": 0.02, "adjust_lr_fn": "match_rms_adamw", "weight_decay": 0.5, "ns_steps": 3},
    {"lr": 0.02, "nesterov": false, "momentum": 0.5, "ns_coefficients": [3, -3.2, 1.2], "adjust_lr_fn": "spectral_unclamped"},
    {"lr": 0.02, "ns_dtype": "float32"}])");
  const std::vector<Batch> batches = make_batches(kMuonSizes);
  const TempDir dir;
  etude::save_pt(dir / "data.pt",
                 {{"x", joined(batches).x}, {"y", joined(batches).y}, {"sizes", torch::tensor(kMuonSizes)}});
  etude::save_pt(dir / "start.pt", snapshot(std::make_shared<Matrices>()));
  for (std::size_t i = 0; i < recipes.size(); ++i) {
    json options = recipes[i];
    options.update({{"exclude", {"head"}}, {"adamw", {{"lr", 0.005}}}});
    etude::Section config({json{{"optim", "muon"}, {"optim_conf", options}}});
    const auto model = std::make_shared<Matrices>();
    Rig{.optimizer = etude::detail::optimizer_from(config)}.fit(model, {.max_epoch = 2, .grad_clip = 0.4}, batches);
    etude::save_pt(dir / ("end" + std::to_string(i) + ".pt"), snapshot(model));
  }
  const json results = run_peer("muon.py", "torch", {dir.path(), recipes.dump()});
  REQUIRE(results.size() == recipes.size());
  for (const json& result : results) {
    CAPTURE(result);
    // One rounding that falls the other way in bf16 changes an update by some percent, in PyTorch too.
    CHECK(result["gap"] < std::max(1e-5, 3 * result["own_gap"].get<double>()));
    CHECK(result["moved"] > 0.05);
  }
}

TEST_CASE("Muon's update has the gradient's singular vectors, and singular values near 1", "[device]") {
  const torch::Device device = each_device();
  const auto model = std::make_shared<Matrices>();
  const std::vector<Batch> batch = make_batches({40});
  const Tensor grad = torch::autograd::grad({model->forward(batch[0]).loss}, {model->tall->weight})[0];
  const Tensor before = model->tall->weight.detach().clone();
  Rig{.optimizer = etude::Muon{{.lr = 0.1, .weight_decay = 0, .ns_dtype = torch::kFloat}}, .device = device}.fit(
      model, {.max_epoch = 1}, batch);
  auto [u, s, v] = torch::svd(grad.to(torch::kDouble));
  s = s / s.norm();
  for (int i = 0; i < 5; ++i) {
    s = (3.4445 * s) - (4.775 * s.pow(3)) + (2.0315 * s.pow(5));
  }
  const Tensor expected = before - (0.1 * std::sqrt(9.0 / 4) * (u * s).mm(v.t()));
  CHECK((model->tall->weight.cpu() - expected).abs().max().item<double>() < 1e-5);
}

TEST_CASE("a skipped update changes nothing of Muon's, and the host does not wait to learn of it", "[device]") {
  const torch::Device device = each_device();
  const auto model = std::make_shared<Matrices>();
  model->to(device);
  etude::Muon muon;
  muon.bind(etude::ModuleView(model).parameters());
  const auto step = [&](double value, double skip) {
    std::vector<Tensor> grads;
    for (const Tensor& weight : model->parameters()) {
      grads.push_back(torch::randn_like(weight) * value);
    }
    const Tensor scale = torch::full({}, skip == 0 ? 1 : kNan, device);
    const Tensor flag = torch::full({}, skip, device);
    const WaitCheck waits(device);
    waits.forbid(true);
    muon.step({grads, muon.base_rates(), scale, flag});
    CHECK(WaitCheck::found.empty());
  };
  step(1, 0);
  const etude::NamedTensors weights = snapshot(model);
  const etude::NamedTensors state = snapshot(muon.save_state());
  step(kInf, 1);
  CHECK(gap(snapshot(model), weights) == 0);
  CHECK(gap(snapshot(muon.save_state()), state) == 0);
}

TEST_CASE("a run under Muon resumes bit for bit, and not with other matrices") {
  const TempDir dir;
  const auto run = [&](const std::string& folder, std::int64_t stop, const std::vector<std::string>& exclude) {
    const auto model = std::make_shared<Matrices>();
    SavingRig{.saving = {.dir = dir / folder},
              .optimizer = etude::Muon{{.lr = 0.02, .exclude = exclude}},
              .after = preempt_at(stop)}
        .fit(model, {.max_epoch = 1}, make_batches(kMuonSizes));
    return snapshot(model);
  };
  run("broken", 4, {"head"});
  CHECK_THAT(refusal_of([&] { run("broken", -1, {}); }), ContainsSubstring("head.weight/momentum_buffer"));
  CHECK(gap(run("broken", -1, {"head"}), run("whole", -1, {"head"})) == 0);
}

TEST_CASE("Muon's groups and AdamW's have their own rates, and a slip in either is refused") {
  const auto fit = [](const etude::MuonOptions& options) {
    const auto model = std::make_shared<Matrices>();
    Rig{.optimizer = etude::Muon{options}}.fit(model, {.max_epoch = 1}, make_batches({8}));
    return model;
  };
  const Matrices start;
  const auto model =
      fit({.groups = {{.match = {"tall"}, .lr = 0}}, .adamw = {.groups = {{.match = {"wide"}, .lr = 0}}}});
  CHECK(model->tall->weight.equal(start.tall->weight));
  CHECK(model->wide->bias.equal(start.wide->bias));
  CHECK(!model->tall->bias.equal(start.tall->bias));
  CHECK(!model->wide->weight.equal(start.wide->weight));

  CHECK_THAT(refusal_of([&] { fit({.groups = {{.match = {"*.bias"}}}}); }), ContainsSubstring("adamw.groups"));
  CHECK_THAT(refusal_of([&] { fit({.exclude = {"haed"}}); }), ContainsSubstring("exclude has 'haed'"));
  CHECK_THAT(refusal_of([&] { fit({.exclude = {"*"}}); }), ContainsSubstring("no matrix"));
  CHECK_THAT(refusal_of([&] { fit({.ns_dtype = torch::kHalf}); }), ContainsSubstring("ns_dtype"));
}

const RankProgram kMuon("muon", RankProgram::for_each_policy([](const Rank& rank, const std::string& policy) -> json {
                          const auto model = std::make_shared<Matrices>();
                          SavingRig rig = rank.rig(policy);
                          rig.optimizer = exact_muon();
                          const std::string refusal = refusal_of([&] {
                            rig.fit(model, {.max_epoch = 1, .accum_grad = 2 / rank.world.size()},
                                    make_batches(kMuonSizes));
                          });
                          return {{"refusal", refusal}, {"weights", weights_of(model)}};
                        }));

TEST_CASE("Muon on two ranks makes one process's updates, and is refused where it would get slices", "[ranks]") {
  const json truth = kMuon.alone();
  const TempDir dir;
  SavingRig narrow{.saving = {.dir = dir.path()},
                   .optimizer = exact_muon(),
                   .amp = {},
                   .parallel = etude::DdpPolicy{etude::World(torch::kCPU), {.working_dtype = torch::kBFloat16}}};
  CHECK_THAT(refusal_of([&] { narrow.fit(std::make_shared<Matrices>(), {}, make_batches({4})); }),
             ContainsSubstring("without a working_dtype"));
  const json results = kMuon.run(2, {{"policies", {"ddp", "zero1", "zero2", "zero3", "fsdp", "grad_op"}}})[1];
  CHECK(distance(truth["weights"], weights_of(std::make_shared<Matrices>())) > 0.02);
  for (const auto& item : results.items()) {
    INFO(item.key());
    if (item.key() == "ddp") {
      CHECK(distance(item.value()["weights"], truth["weights"]) < 1e-5);
    } else {
      CHECK_THAT(item.value()["refusal"].get<std::string>(),
                 ContainsSubstring("Muon") && ContainsSubstring("use DdpPolicy"));
    }
  }
}

}  // namespace
}  // namespace testing
