// FunASR's other optimizers and schedulers, several optimizers, and gradient noise: exact resumes, and ranks.
#include "support/ranks.hpp"

namespace testing {
namespace {

const json kRecipes = json::parse(R"([
  {"optim": "fairseq_adam", "optim_conf": {"amsgrad": true}, "scheduler": "onecyclelr", "scheduler_conf": {"max_lr": 0.02, "total_steps": 12}},
  {"optim": "adadelta", "scheduler": "steplr", "scheduler_conf": {"step_size": 1, "gamma": 0.5}},
  {"optim": "adagrad", "optim_conf": {"lr_decay": 0.1}, "scheduler": "ReduceLROnPlateau", "scheduler_conf": {"patience": 0, "mode": "max"}},
  {"optim": "adamax", "scheduler": "CosineAnnealingWarmRestarts", "scheduler_conf": {"T_0": 3}},
  {"optim": "asgd", "optim_conf": {"lambd": 0.1, "t0": 2}, "scheduler_conf": {"warmup_steps": 3}},
  {"optim": "rmsprop", "optim_conf": {"centered": true}, "scheduler": "cycliclr", "scheduler_conf": {"base_lr": 1e-4, "max_lr": 1e-3, "step_size_up": 2}},
  {"optim": "rprop", "scheduler": "constant"},
  {"optim": "lbfgs", "optim_conf": {"lr": 0.05, "max_iter": 2, "history_size": 2}, "scheduler": "constant"},
  {"optimizers": [{"match": "first", "optim": "adamw", "scheduler_conf": {"warmup_steps": 3}},
                  {"match": "*", "optim": "sgd", "optim_conf": {"momentum": 0.5}, "scheduler": "ReduceLROnPlateau",
                   "scheduler_conf": {"patience": 0, "mode": "max"}}]}])");

/// With two optimizers, the first gets one update in three.
struct Alternating : Net {
  explicit Alternating(bool two, const NetOptions& options = {}) : Net(options) {
    tamper = [this, two](const Batch&, etude::StepOutput& output) {
      output.optim_idx = two && updates % 3 != 0 ? 1 : 0;
    };
  }
  void set_num_updates(std::int64_t count) { updates = count; }
  std::int64_t updates = -1;
};

json train_recipe(SavingRig rig, const json& recipe, std::int64_t accum_grad, std::int64_t stop = -1) {
  etude::Section config({recipe});
  rig.optimizer = etude::detail::optimizer_from(config);
  rig.scheduler = etude::detail::scheduler_from(config);
  rig.after = preempt_at(stop);
  const auto net = std::make_shared<Alternating>(recipe.contains("optimizers"), NetOptions{.dropout = 0.1});
  rig.fit(net, {.max_epoch = 3, .accum_grad = accum_grad, .grad_noise = {.scale = 0.01, .interval = 2}},
          noisy_loader(20), noisy_loader(6));
  return weights_of(net);
}

TEST_CASE("each optimizer, scheduler and list of them resumes exactly, with gradient noise") {
  for (const json& recipe : kRecipes) {
    CAPTURE(recipe);
    const TempDir straight;
    const TempDir broken;
    const json truth = train_recipe({.saving = {.dir = straight.path()}}, recipe, 2);
    CHECK(distance(train_recipe({.saving = {.dir = broken.path()}}, recipe, 2, 5), truth) > 0);
    train_recipe({.saving = {.dir = broken.path()}}, recipe, 2, 10);
    CHECK(distance(train_recipe({.saving = {.dir = broken.path()}}, recipe, 2), truth) == 0);
  }
}

const RankProgram kRecipesOnRanks(
    "recipes", RankProgram::for_each_policy([](const Rank& rank, const std::string& name) {
      json results;
      for (const json& recipe : kRecipes) {
        const std::string folder = name + std::to_string(results.size());
        try {
          train_recipe(rank.rig(name, json::object(), folder), recipe, 2 / rank.world.size(), 5);
          results.push_back(train_recipe(rank.rig(name, json::object(), folder), recipe, 2 / rank.world.size()));
        } catch (const etude::InputError& error) {
          results.push_back(error.what());
        }
      }
      return results;
    }));

TEST_CASE("they give one process's result on two ranks, across a resume; sharding refuses L-BFGS", "[ranks]") {
  const json truth = kRecipesOnRanks.alone();
  const std::vector<json> ranks = kRecipesOnRanks.run(2);
  for (const std::string& policy : kPolicies) {
    for (std::size_t i = 0; i < kRecipes.size(); ++i) {
      CAPTURE(policy, kRecipes[i]);
      const json& result = ranks[0][policy][i];
      if (kRecipes[i].value("optim", "") == "lbfgs" && policy != "ddp") {
        CHECK_THAT(result, ContainsSubstring("must be element-wise"));
      } else {
        CHECK(distance(result, truth[i]) < 1e-5);
        CHECK(result == ranks[1][policy][i]);
      }
    }
  }
}

TEST_CASE("optim_idx steps one optimizer, whose scheduler counts its own updates") {
  const std::vector<Batch> batches = make_batches({3, 5, 4, 6, 2, 7, 4});
  const auto net = std::make_shared<Alternating>(true);
  const auto by_count = [](std::int64_t done) { return static_cast<double>(done + 1); };
  Rig{.optimizer = etude::Optimizers({{"first"}, etude::Sgd{{.lr = 0.1}}},
                                     etude::OptimizerFor{{"second"}, etude::Sgd{{.lr = 0.01}}}),
      .scheduler = etude::Schedulers(etude::ConstantLr{}, etude::LambdaLr(by_count, etude::Cadence::update))}
      .fit(net, {.max_epoch = 1, .grad_clip = 0.3}, batches);

  const auto truth = make_net();
  double second_steps = 0;
  for (std::size_t update = 0; update < batches.size(); ++update) {
    truth->zero_grad();
    truth->forward(batches[update]).loss.backward();
    const std::vector<Tensor> own = (update % 3 == 0 ? truth->first : truth->second)->parameters();
    torch::nn::utils::clip_grad_norm_(own, 0.3);
    torch::optim::SGD(own, update % 3 == 0 ? 0.1 : 0.01 * ++second_steps).step();
  }
  CHECK(gap(snapshot(net), snapshot(truth)) < 1e-6);
}

TEST_CASE("a wrong use of several optimizers is refused") {
  const auto failure = [](const std::string& second, const std::function<std::int64_t(const Batch&)>& choice) {
    const auto net = make_net();
    net->tamper = [&](const Batch& batch, etude::StepOutput& output) { output.optim_idx = choice(batch); };
    Rig rig{.optimizer = etude::Optimizers({{"first"}, etude::Sgd{}}, etude::OptimizerFor{{second}, etude::Sgd{}})};
    return error_of([&] { rig.fit(net, {.max_epoch = 1, .accum_grad = 2}, make_batches({2, 3})); });
  };
  CHECK_THAT(failure("second.bias", [](const Batch&) { return 0; }),
             ContainsSubstring("no optimizer matches 'second.weight'"));
  CHECK_THAT(failure("*", [](const Batch&) { return 2; }), ContainsSubstring("count from 0 to 1"));
  CHECK_THAT(failure("*", [](const Batch& batch) { return batch.size() % 2; }),
             ContainsSubstring("different optim_idx"));
  Rig rig{.optimizer = etude::Adagrad{}, .scheduler = etude::OneCycleLr{{.max_lr = 1, .total_steps = 9}}};
  CHECK_THAT(refusal_of([&] { rig.fit(make_net(), {}, make_batches({2})); }),
             ContainsSubstring("turn cycle_momentum off"));
}

TEST_CASE("gradient noise has its formula's size, whatever the weight and the loss scale") {
  const torch::nn::Linear wide(torch::nn::LinearOptions(100, 100).bias(false));
  Tensor before = wide->weight.detach().clone();
  std::vector<double> sizes;
  const AfterUpdate measure{[&](etude::Run&) {
    sizes.push_back((std::exchange(before, wide->weight.detach().clone()) - wide->weight).std().item<double>());
  }};
  const auto flat = [](const torch::nn::Linear& layer, const Tensor&) {
    return etude::StepOutput{layer->weight.sum() * 0, 37};
  };
  etude::Trainer{etude::with_loss(wide, flat),
                 etude::Sgd{{.lr = 1}},
                 etude::ConstantLr{},
                 on_cpu(),
                 etude::AmpPolicy{{.dtype = torch::kHalf}},
                 measure}
      .fit(std::vector(6, torch::ones({1})),
           {.max_epoch = 1, .grad_clip = 0, .grad_noise = {.scale = 0.3, .interval = 3}});
  for (int update = 1; update <= 6; ++update) {
    CHECK(sizes.at(update - 1) == Approx(0.3 / std::pow((update / 3) + 1, 0.55)).epsilon(0.03));
  }
}

}  // namespace
}  // namespace testing
