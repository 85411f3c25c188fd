// A loss with a term per token and a term per utterance, against plain autograd on the joined batch.
#include "support/ranks.hpp"

namespace testing {
namespace {

/// A row's "tokens" are its positive inputs, and a batch of two rows has none.
Tensor token_mask(const Batch& batch) { return batch.x.gt(batch.size() == 2 ? kInf : 0); }

struct Hybrid : Net {
  Hybrid() : Net({}) { head = register_module("head", torch::nn::Linear(8, 4)); }

  static etude::TermWeights term_weights(const Batch& batch) {
    return {{"utterance", batch.size()}, {"token", token_mask(batch).sum().item<double>()}};
  }

  /// The sums of the two terms. Only the second reaches `head`.
  std::pair<Tensor, Tensor> sums(const Batch& batch) {
    return {(predict(batch.x).to(torch::kFloat) - batch.y).square().sum(),
            ((head(first(batch.x).tanh()).to(torch::kFloat) - batch.x).square() * token_mask(batch)).sum()};
  }

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): on purpose
  etude::StepOutput forward(const Batch& batch) {
    ++forwards;
    const auto [utterances, tokens] = sums(batch);
    etude::StepOutput output{.weight = batch.size(),
                             .terms = {{"utterance", {.loss = utterances / batch.size(), .scale = 0.3}},
                                       {"token", {.loss = tokens / token_mask(batch).sum(), .scale = 0.7}}}};
    tamper(batch, output);
    return output;
  }

  torch::nn::Linear head{nullptr};
  int forwards = 0;
};

/// Whole ranks, and on one rank a whole window, are without tokens, and the last window is short.
const std::vector<std::int64_t> kHybridSizes{7, 2, 1, 2, 2, 2, 9, 3, 1, 5, 2, 8, 4};

struct HybridTruth {
  json weights;
  etude::Metrics means;
};

HybridTruth joined_hybrid(std::size_t window) {
  const auto net = std::make_shared<Hybrid>();
  torch::optim::SGD optimizer(net->parameters(), 0.1);
  const std::vector<Batch> batches = make_batches(kHybridSizes);
  Tensor epoch = torch::zeros({4});
  for (std::size_t begin = 0; begin < batches.size(); begin += window) {
    Tensor all = torch::zeros({4});
    for (std::size_t i = begin; i < std::min(begin + window, batches.size()); ++i) {
      const auto [utterances, tokens] = net->sums(batches[i]);
      all = all + torch::stack({utterances, torch::ones({}) * batches[i].size(), tokens,
                                token_mask(batches[i]).sum().to(torch::kFloat)});
    }
    optimizer.zero_grad();
    ((0.3 * all[0] / all[1]) + (0.7 * all[2] / all[3].clamp_min(1))).backward();
    optimizer.step();
    epoch += all.detach();
  }
  const auto utterance = (epoch[0] / epoch[1]).item<double>();
  const auto token = (epoch[2] / epoch[3]).item<double>();
  return {weights_of(net), {{"utterance", utterance}, {"token", token}, {"loss", (0.3 * utterance) + (0.7 * token)}}};
}

TEST_CASE("two loss terms equal the joined batch's, with accumulation and under every parallel policy", "[ranks]") {
  const int ranks = GENERATE(1, 2, 3);
  const TempDir dir;
  const auto train = RankProgram::for_each_policy([](const Rank& rank, const std::string& policy) -> json {
    const auto net = std::make_shared<Hybrid>();
    const etude::Summary summary =
        rank.rig(policy).fit(net, {.max_epoch = 1, .accum_grad = 2}, make_batches(kHybridSizes));
    return {{"weights", weights_of(net)},
            {"means", summary.train.metrics},
            {"forwards", etude::Communicator(rank.world).all_gather(torch::tensor(net->forwards)).sum().item<int>()}};
  });
  json job{{"policies", {"ddp", "zero1", "zero2", "zero3", "fsdp", "grad_op"}}};
  if (ranks == 2) {
    job["policies"].push_back("hybrid");
  }
  const auto results =
      etude::testing::run_on_ranks(ranks, [&](const etude::World& world) { return train({world, job, dir.path()}); });
  const json truth = etude::testing::run_on_ranks(1, [&](const etude::World&) {
    const HybridTruth found = joined_hybrid(2 * ranks);
    return json{{"weights", found.weights}, {"means", found.means}};
  })[0];
  for_each_result(results, [&](const json& result) {
    CHECK(distance(result["weights"], truth["weights"]) < 1e-5);
    CHECK(result["forwards"] == kHybridSizes.size());
    for (const char* name : {"utterance", "token", "loss"}) {
      CHECK(result["means"].at(name).get<double>() == Approx(truth["means"][name].get<double>()).epsilon(1e-5));
    }
  });
}

TEST_CASE("loss terms work under fp16, also after an overflow", "[ranks]") {
  const TempDir dir;
  const auto results = etude::testing::run_on_ranks(2, [&](const etude::World& world) {
    const auto net = std::make_shared<Hybrid>();
    std::vector<Batch> batches = make_batches(kHybridSizes);
    const std::vector<Batch> huge = make_batches({3, 3, 3, 3});
    batches.insert(batches.begin(), huge.begin(), huge.end());
    batches[1].y = batches[1].y + 1e4;
    SavingRig rig = Rank{world, json::object(), dir.path()}.rig("zero2");
    rig.amp = {torch::kHalf, {.init_scale = 1024}};
    const etude::Summary summary = rig.fit(net, {.max_epoch = 1, .accum_grad = 2}, batches);
    return json{weights_of(net), summary.skipped_updates, *summary.train.loss_scale};
  });
  CHECK(distance(results[0][0], joined_hybrid(4).weights) < 1e-3);
  CHECK(results[0][1] == 1);
  CHECK(results[0][2] == 512);
}

TEST_CASE("a window without a term trains on the others, validation reports each, and a resume keeps their means") {
  const auto net = std::make_shared<Hybrid>();
  const std::vector<Batch> batches = make_batches(kHybridSizes);
  const TempDir dir;
  const auto train = [&](const char* folder, const std::shared_ptr<Hybrid>& model, std::int64_t stop) {
    return SavingRig{.saving = {.dir = dir / folder},
                     .optimizer = etude::Sgd{{.lr = 0.1}},
                     .scheduler = etude::ConstantLr{},
                     .after = preempt_at(stop)}
        .fit(model, {.max_epoch = 1, .accum_grad = 2}, batches, batches);
  };
  const etude::Summary whole = train("whole", net, -1);
  CHECK(distance(weights_of(net), joined_hybrid(2).weights) < 1e-5);
  double errors = 0;
  double tokens = 0;
  for (const Batch& batch : batches) {
    errors += net->sums(batch).second.item<double>();
    tokens += Hybrid::term_weights(batch)["token"];
  }
  const etude::Metrics valid = whole.valid->metrics;
  CHECK(valid.at("token") == Approx(errors / tokens));
  CHECK(valid.at("loss") == Approx((0.3 * valid.at("utterance")) + (0.7 * valid.at("token"))));
  train("parts", std::make_shared<Hybrid>(), 3);
  CHECK(train("parts", std::make_shared<Hybrid>(), -1).train.metrics == whole.train.metrics);
}

TEST_CASE("terms that do not match their weights are refused by name") {
  const auto failure = [](const std::function<void(etude::StepOutput&)>& spoil) {
    const auto net = std::make_shared<Hybrid>();
    net->tamper = [&](const Batch&, etude::StepOutput& output) { spoil(output); };
    const TempDir dir;
    return error_of([&] { SavingRig{.saving = {.dir = dir.path()}}.fit(net, {.max_epoch = 1}, make_batches({5})); });
  };
  CHECK_THAT(failure([](auto& output) { output.terms.erase("token"); }), ContainsSubstring("gives 'token' the weight"));
  CHECK_THAT(failure([](auto& output) { output.terms["more"] = output.terms["token"]; }),
             ContainsSubstring("'more' has no weight"));
  CHECK_THAT(failure([](auto& output) { output.loss = output.terms["token"].loss; }),
             ContainsSubstring("make that loss one of the terms"));
  CHECK_THAT(failure([](auto& output) { output.terms["token"].loss = torch::ones({2}); }),
             ContainsSubstring("term 'token' for batch 1"));
  const auto plain = make_net();
  plain->tamper = [](const Batch&, etude::StepOutput& output) {
    output.terms["ctc"].loss = std::exchange(output.loss, {});
  };
  CHECK_THAT(error_of([&] { Rig{}.fit(plain, {.max_epoch = 1}, make_batches({5})); }),
             ContainsSubstring("term_weights(const Batch&)"));
}

}  // namespace
}  // namespace testing
