// Whatever the policy and the layout, the weights are those of one process.
#include <list>

#include "etude/checkpoint/detail/reader.hpp"
#include "etude/checkpoint/detail/recovery.hpp"
#include "support/ctc.hpp"
#include "support/ranks.hpp"

namespace testing {
namespace {

const RankProgram kConformer(
    "conformer", RankProgram::for_each_policy([](const Rank& rank, const std::string& policy) -> json {
      const auto model = make_ctc(0.1, /*seed=*/3 + rank.number(), rank.job.value("recompute", false));
      SavingRig rig = rank.rig(policy);
      rig.optimizer = etude::Sgd{{.lr = 0.02, .momentum = 0.9}};
      const auto train = speech_loader(32, 1);
      const etude::Summary summary = rig.fit(
          model, {.max_epoch = 2, .accum_grad = rank.job["window"].get<int>() / rank.world.size(), .grad_clip = 3},
          train, speech_loader(5));
      return {{"weights", weights_of(model)},
              {"batches", train.size()},
              {"utterances", summary.utterances},
              {"loss", summary.train.metrics.at("loss")},
              {"grad_norm", summary.train.grad_norm.value()},
              {"buffers", listed(etude::ModuleView(model).buffers())}};
    }));

void check_conformer(int ranks, const json& job) {
  const json truth = kConformer.alone({{"window", job["window"]}});
  CHECK(std::gcd(truth["batches"].get<int>(), 12) == 1);
  CHECK(distance(truth["weights"], weights_of(make_ctc())) > 0.01);
  CHECK(truth["grad_norm"] > 3);
  for_each_result(kConformer.run(ranks, job), [&](const json& result) {
    CHECK(distance(result["weights"], truth["weights"]) < 1e-5);
    CHECK(result["utterances"] == 64);
    CHECK(result["loss"] == Approx(truth["loss"].get<double>()));
    CHECK(result["grad_norm"] == Approx(truth["grad_norm"].get<double>()));
  });
}

TEST_CASE("the Conformer, with dropout and augmentation, trains alike as 1 x 4, 2 x 2 and 4 x 1", "[ranks]") {
  check_conformer(2, {{"window", 4}, {"policies", {"ddp"}}});
  check_conformer(4, {{"window", 4}, {"policies", {"ddp", "hybrid"}}, {"unit", 1500}});
}

TEST_CASE("the Conformer trains alike under every stage and strategy, with and without recompute", "[ranks]") {
  const std::vector<std::string> all{"ddp", "zero1", "zero2", "zero3", "fsdp", "grad_op"};
  check_conformer(2, {{"window", 4}, {"policies", all}, {"unit", 1500}, {"recompute", true}});
  check_conformer(3, {{"window", 6}, {"policies", all}, {"unit", 300}});
}

const RankProgram kRandomLayouts("random layouts",
                                 RankProgram::for_each_policy([](const Rank& rank, const std::string& policy) {
                                   json all = json::array();
                                   for (std::uint64_t seed = 0; seed < 6; ++seed) {
                                     etude::Rng rng(seed + (100 * rank.job["ranks"].get<int>()));
                                     std::vector<std::int64_t> sizes(rng.integer(1, 14));
                                     std::ranges::generate(sizes, [&] { return rng.integer(1, 9); });
                                     const auto net = make_net({.dropout = 0.2});
                                     net->tamper = [](const Batch& batch, etude::StepOutput& output) {
                                       output.weight = batch.size() == 4 ? 0 : batch.size();
                                     };
                                     SavingRig rig = rank.rig(policy, {{"bucket_mb", rng.uniform(1e-5, 4e-4)}});
                                     const std::int64_t window = rng.integer(1, 3) * rank.job["ranks"].get<int>();
                                     rig.fit(net,
                                             {.max_epoch = 2,
                                              .accum_grad = window / rank.world.size(),
                                              .grad_clip = rng.uniform(0.1, 2),
                                              .grad_clip_type = std::array{1.0, 2.0, kInf}[seed % 3],
                                              .seed = seed},
                                             make_batches(sizes, seed));
                                     const json weights = weights_of(net);
                                     all.insert(all.end(), weights.begin(), weights.end());
                                   }
                                   return all;
                                 }));

TEST_CASE("random batch sizes, counts, windows and buckets give the weights of one process", "[ranks]") {
  const int ranks = GENERATE(2, 3, 5);
  const json truth = kRandomLayouts.alone({{"ranks", ranks}});
  for_each_result(kRandomLayouts.run(ranks, {{"ranks", ranks}}),
                  [&](const json& weights) { CHECK(distance(weights, truth) < 1e-5); });
}

const RankProgram kOwnSeeds("own seeds", RankProgram::for_each_policy([](const Rank& rank, const std::string& policy) {
                              const auto net = make_net({.seed = 7 + static_cast<std::uint64_t>(rank.number())});
                              rank.rig(policy).fit(net, {.max_epoch = 10, .grad_clip = 0}, make_batches({4, 4}));
                              return weights_of(net);
                            }));

TEST_CASE("ranks that were built from different seeds train as rank 0's model on the joined batch", "[ranks]") {
  const auto net = make_net();
  torch::optim::SGD optimizer(net->parameters(), 0.1);
  for (int step = 0; step < 10; ++step) {
    optimizer.zero_grad();
    net->forward(joined(make_batches({4, 4}))).loss.backward();
    optimizer.step();
  }
  for_each_result(kOwnSeeds.run(2), [&](const json& weights) { CHECK(distance(weights, weights_of(net)) < 1e-6); });
}

const RankProgram kAccumulation("accumulation", [](const Rank& rank) {
  const auto dial = std::make_shared<Dial>();
  std::vector<std::int64_t> reductions;
  SavingRig rig = rank.rig("ddp", rank.job);
  rig.after = {[&](etude::Run&) { reductions.push_back(etude::Communicator(rank.world).traffic().collectives); }};
  const double first = 1.0 + (4 * rank.number());
  const std::vector<Reading> own{{.grad = first}, {.grad = first + 2}, {.grad = 1.001}, {.grad = 1.001}};
  rig.fit(dial, {.max_epoch = 1, .accum_grad = 2}, etude::per_rank(own));
  // On a GPU, the window's weight and loss take one more.
  return json{dial->value(), reductions[1] - reductions[0] - (rank.world.device().is_cuda() ? 1 : 0)};
});

TEST_CASE("accumulated gradients are reduced once an update, in fp32 or in 16 bits", "[ranks]") {
  for (const json& result : kAccumulation.run(2)) {
    CHECK(result[0] == Approx(-0.1 * (4 + 1.001)));
    CHECK(result[1] == 1);
  }
  CHECK(kAccumulation.run(2, {{"reduce_dtype", "bf16"}})[1][0] == Approx(-0.1 * (4 + 1)));
  CHECK(kAccumulation.run(2, {{"reduce_dtype", "fp16"}})[1][0] == Approx(-0.1 * (4 + 1 + 0x1p-10)));
}

const RankProgram kUneven(
    "uneven", RankProgram::for_each_policy([](const Rank& rank, const std::string& policy) -> json {
      std::vector<Batch> own = make_batches(std::vector<std::int64_t>(13, 2), rank.number());
      own.resize(rank.job["counts"][rank.number()]);
      const auto net = make_net({.batch_norm = true});
      const etude::Summary summary =
          rank.rig(policy, {{"uneven", rank.job["uneven"]}})
              .fit(net, {.max_epoch = 1, .accum_grad = 4}, etude::per_rank(own), make_batches({3}));
      return {{"state", listed(snapshot(net))},
              {"tracked", net->norm->num_batches_tracked.item<int>()},
              {"counts", {summary.updates, summary.utterances, summary.dropped_utterances, summary.valid->utterances}}};
    }));

TEST_CASE("ranks with 10 and 13 batches, or 0 and 3, lose none, or count what they drop", "[ranks]") {
  const auto check = [](const json& counts, const char* uneven, const json& expected) {
    for_each_result(kUneven.run(2, {{"counts", counts}, {"uneven", uneven}}), [&](const json& result) {
      CHECK(result["counts"] == expected);
      CHECK(result["tracked"] > 0);
    });
  };
  check({10, 13}, "train_on_all", {4, 46, 0, 3});
  check({0, 3}, "train_on_all", {1, 6, 0, 3});
  check({10, 13}, "stop_with_shortest", {3, 40, 6, 3});
}

/// A batch of size n skips layer n, and every batch skips layer 3. One weight is tied, and one frozen.
struct Dropping : torch::nn::Module {
  Dropping() {
    torch::manual_seed(1);
    for (int i = 0; i < 5; ++i) {
      layers.emplace_back(register_module("layer" + std::to_string(i), torch::nn::Linear(4, 4)));
    }
    register_parameter("tied", layers[0]->weight);
    layers[4]->weight.requires_grad_(false);
  }

  etude::StepOutput forward(const Batch& batch) {
    Tensor x = batch.x;
    for (int i = 0; i < 5; ++i) {
      if (i != batch.size() && i != 3) {
        x = (i % 2 == 0 ? etude::recompute(layers[i], x) : layers[i](x)).tanh();
      }
    }
    return {torch::mse_loss(x.matmul(layers[0]->weight).sum(1, true), batch.y), batch.size()};
  }

  std::vector<torch::nn::Linear> layers;
};

const RankProgram kLayerDrop("layer drop",
                             RankProgram::for_each_policy([](const Rank& rank, const std::string& policy) -> json {
                               const auto model = std::make_shared<Dropping>();
                               SavingRig rig = rank.rig(policy);
                               rig.optimizer = etude::AdamW{{.lr = 0.01, .weight_decay = 0.5}};
                               rig.fit(model, {.max_epoch = 3, .accum_grad = 2 / rank.world.size()},
                                       make_batches({1, 2, 2, 1, 1, 1, 5}));
                               const etude::detail::CheckpointReader saved(etude::detail::newest_in(rig.saving.dir));
                               return {{"weights", weights_of(model)},
                                       {"third", weights_of(model->layers[3])},
                                       {"stepped", etude::detail::names_of(saved.shapes("optimizer"))}};
                             }));

TEST_CASE("layer drop that differs by rank, tied and frozen weights and recompute need no flag", "[ranks]") {
  const json truth = kLayerDrop.alone();
  CHECK(truth["third"] == weights_of(Dropping().layers[3]));
  CHECK_THAT(truth["stepped"].dump(), ContainsSubstring("layer2.bias/step") && !ContainsSubstring("layer3"));
  for_each_result(kLayerDrop.run(2, {{"unit", 20}}), [&](const json& result) {
    CHECK(distance(result["weights"], truth["weights"]) < 1e-6);
    CHECK(result["third"] == truth["third"]);
    CHECK(result["stepped"] == truth["stepped"]);
  });
}

const RankProgram kThaw("thaw", [](const Rank& rank) {
  const auto net = make_net();
  etude::freeze(net, {{"first"}});
  SavingRig rig = rank.rig("ddp");
  rig.after = {[&](etude::Run&) { net->first->weight.requires_grad_(true); }};
  rig.fit(net, {.max_epoch = 2, .accum_grad = 2 / rank.world.size()}, make_batches({3, 2, 4}));
  return weights_of(net);
});

TEST_CASE("a parameter that a callback thaws is trained under DdpPolicy", "[ranks]") {
  CHECK(distance(kThaw.run(2)[1], kThaw.alone()) < 1e-6);
}

const RankProgram kValidation(
    "validation", RankProgram::for_each_policy([](const Rank& rank, const std::string& policy) {
      std::vector<Reading> valid;
      for (int loss = 1; loss <= 5; ++loss) {
        valid.push_back({.loss = static_cast<double>(loss)});
      }
      const auto step = [](auto& dial, const Reading& reading) {
        etude::StepOutput output = dial->forward(reading);
        output.stats["wer"] = etude::Ratio{1, reading.loss};
        return output;
      };
      etude::Trainer trainer{etude::with_loss(std::make_shared<Dial>(), step), etude::Sgd{}, etude::ConstantLr{},
                             rank.policy(policy)};
      const std::list<Reading> walked(valid.begin(), valid.end());
      json figures;
      for (const etude::Report& report :
           {trainer.fit(valid, valid, {.max_epoch = 1}).valid.value(), trainer.validate(etude::strided(walked))}) {
        figures.push_back({report.metrics.at("loss"), report.utterances, report.metrics.at("wer")});
      }
      figures.push_back(refusal_of([&] { trainer.validate(walked); }).find("etude::per_rank(source)") !=
                        std::string::npos);
      return figures;
    }));

TEST_CASE("validation scores do not depend on the number of ranks", "[ranks]") {
  const int ranks = GENERATE(1, 2, 3, 6);
  const json figures{3, 5, 5.0 / 15};
  for_each_result(kValidation.run(ranks),
                  [&](const json& result) { CHECK(result == json{figures, figures, ranks > 1}); });
}

const RankProgram kOrders("orders", [](const Rank& rank) {
  json epochs(3, json::array());
  const auto net = make_net();
  SavingRig rig = rank.rig("ddp");
  net->tamper = [&](const Batch& batch, etude::StepOutput&) {
    epochs[rig.counter.epochs_begun - 1].push_back(batch.keys[0]);
  };
  rig.fit(net, {.max_epoch = 3}, noisy_loader(64, 1));
  return epochs;
});

TEST_CASE("the ranks' shares of each epoch are disjoint, complete and in a new order", "[ranks]") {
  const std::vector<json> ranks = kOrders.run(2);
  CHECK(ranks == kOrders.run(2));
  for (int epoch = 0; epoch < 3; ++epoch) {
    std::set<std::string> all = ranks[0][epoch];
    all.merge(ranks[1][epoch].get<std::set<std::string>>());
    CHECK(all.size() == 64);
    CHECK(ranks[0][epoch].size() + ranks[1][epoch].size() == 64);
    CHECK(ranks[0][epoch] != ranks[0][(epoch + 1) % 3]);
  }
}

const RankProgram kByTokens("by tokens", RankProgram::for_each_policy([](const Rank& rank, const std::string& policy) {
                              const auto dial = std::make_shared<Dial>();
                              const std::vector<Reading> data{{.loss = 10, .grad = 10, .weight = 1},
                                                              {.loss = 1, .grad = 1, .weight = 9}};
                              double told = 0;
                              SavingRig rig = rank.rig(policy);
                              rig.after = {[&](etude::Run& run) { told = run.last_update().loss; }};
                              return json{rig.fit(dial, {.max_epoch = 1}, data).train.metrics.at("loss"), told,
                                          -10 * dial->value()};
                            }));

const RankProgram kIdleStart(
    "idle start", RankProgram::for_each_policy([](const Rank& rank, const std::string& policy) {
      const auto dial = std::make_shared<Dial>();
      const std::vector<Reading> data{{.weight = 0}, {.grad = 1}, {.grad = 2}, {.grad = 6}};
      rank.rig(policy, {{"uneven", "stop_with_shortest"}}).fit(dial, {.max_epoch = 1, .accum_grad = 2}, data);
      return json(dial->value());
    }));

TEST_CASE("a rank whose very first batch has no weight stays in step", "[ranks]") {
  for_each_result(kIdleStart.run(2), [](const json& value) { CHECK(value == Approx(-0.3)); });
}

TEST_CASE("1 token with loss 10 on one rank and 9 with loss 1 on another give 1.9", "[ranks]") {
  for_each_result(kByTokens.run(2), [](const json& result) { CHECK(distance(result, {1.9, 1.9, 1.9}) < 1e-6); });
}

}  // namespace
}  // namespace testing
