// An exported model is an ordinary module to the rest of etude.
#include "support/exported.hpp"
#include "support/tape.hpp"

namespace testing {
namespace {

std::shared_ptr<HoldsExported> exported_sampler() { return std::make_shared<HoldsExported>(exported_fixture()); }

TEST_CASE("an exported model trains as in one process under each policy, with a unit for each layer", "[ranks]") {
  const TempDir dir;
  const std::vector<FlatBatch> batches = flat_batches({{3, 8}, {1, 12}, {5, 10}, {2, 20}, {4, 8}});
  const auto train = [&](const etude::World& world, const std::string& policy, bool recomputed) {
    const auto net = exported_sampler();
    if (recomputed) {
      net->model->recompute({"layers.*"});
    }
    const json options = policy == "fsdp" ? json{{"units", {{"types", {"Block"}}}}} : json::object();
    Rank{world, json::object(), dir.path()}
        .rig(policy, options, c10::str(policy, world.size(), recomputed))
        .fit(net, {.max_epoch = 2, .accum_grad = 2 / world.size(), .running_average = {.ema_decay = 0.5}}, batches);
    return weights_of(net);
  };
  const auto ranks = etude::testing::run_on_ranks(2, [&](const etude::World& world) {
    json results;
    for (const std::string policy : {"ddp", "zero2", "zero3", "fsdp"}) {
      results[policy] = train(world, policy, /*recomputed=*/false);
      results[policy + ", recomputed"] = train(world, policy, /*recomputed=*/true);
    }
    return results;
  });
  const json alone = train(etude::World(torch::kCPU), "ddp", /*recomputed=*/false);
  CHECK(distance(alone, weights_of(exported_sampler())) > 0.01);
  for_each_result(ranks, [&](const json& result) { CHECK(distance(result, alone) < 1e-5); });
}

TEST_CASE("an exported model resumes exactly under autocast, with groups and freezing by name") {
  const TempDir dir;
  const auto train = [&](const std::string& folder, std::int64_t updates) {
    etude::ExportedModule model = etude::load_exported(exported_fixture());
    etude::freeze(model, {.freeze_param = {"layers.1.linear"}});
    const auto step = [](etude::ExportedModule& module, const FlatBatch& batch) -> etude::StepOutput {
      return {module->forward(batch.inputs).front()};
    };
    etude::Trainer{etude::with_loss(model, step),
                   etude::AnyOptimizer(etude::AdamW{{.lr = 0.01, .groups = {{.match = {"head"}, .lr = 0}}}}),
                   etude::ConstantLr{},
                   on_cpu(),
                   etude::AmpPolicy{{.dtype = torch::kBFloat16}},
                   etude::CheckpointPolicy{{.dir = dir / folder}}}
        .fit(flat_batches({{3, 8}, {2, 12}, {5, 10}}), {.max_epoch = 2, .max_update = updates});
    return model;
  };
  train("broken", 2);
  const etude::ExportedModule trained = train("unbroken", 0);
  CHECK(gap(snapshot(train("broken", 0)), snapshot(trained)) == 0);
  CHECK(gap(weights_in(dir / "broken/model.pt"), by_name(snapshot(trained))) == 0);
  const auto before = etude::load_exported(exported_fixture())->named_parameters();
  for (const std::string name : {"layers.0.linear.weight", "layers.1.linear.weight", "embedding.weight"}) {
    CHECK(trained->named_parameters()[name].equal(before[name]) == !name.starts_with("layers.0"));
  }
}

TEST_CASE("a frozen BatchNorm in an exported model trains as a graph that has it in evaluation mode") {
  const bool with_kernels = GENERATE(false, true);
  const auto train = [&](const fs::path& path) {
    const auto net = std::make_shared<HoldsExported>(path);
    etude::freeze(net->model, {.freeze_param = {"layers"}});
    Rig rig{.optimizer = etude::Sgd{{.lr = 0.01}}};
    if (with_kernels) {
      rig.kernels = {};
    }
    rig.fit(net, {.max_epoch = 1}, flat_batches({{3, 8}, {2, 12}}));
    return snapshot(net);
  };
  ExportedCopy evaluating;
  for (json& node : evaluating.nodes()) {
    for (json& input : node["inputs"]) {
      input["arg"] = input["name"] == "training" ? json{{"as_bool", false}} : input["arg"];
    }
  }
  CHECK(gap(train(exported_fixture()), train(evaluating.write())) == 0);
}

TEST_CASE("an exported model's recomputed and graphed layers give the same weights and buffers", "[graphs]") {
  const torch::Device device = each_device();
  const auto tapes = TapePool::install();
  const auto train = [&](const std::vector<std::string>& recomputed, const std::vector<std::string>& graphed) {
    const auto net = exported_sampler();
    net->model->recompute(recomputed);
    net->model->graphed(graphed);
    // A graph rounds a little differently, and at a rate of 0.1 this model multiplies that by a hundred.
    Rig{.optimizer = etude::Sgd{{.lr = 0.01}}, .device = device}.fit(net, {.max_epoch = 3},
                                                                     flat_batches({{3, 8}, {2, 12}, {3, 8}}));
    return snapshot(net);
  };
  const etude::NamedTensors plain = train({}, {});
  CHECK(gap(train({"layers.*", "head"}, {}), plain) < 1e-6);
  CHECK(gap(train({}, {"layers.*"}), plain) < 1e-6);
  CHECK(gap(train({"layers.1"}, {"layers.0"}), plain) < 1e-6);
  CHECK_THAT(refusal_of([&] { train({"layers.1"}, {"layers.*.norm"}); }),
             ContainsSubstring("cannot be inside each other"));
  CHECK_THAT(refusal_of([&] { train({"layers"}, {}); }), ContainsSubstring("as in 'layers.*'"));
  CHECK_THAT(refusal_of([&] { train({}, {"layer.0"}); }), ContainsSubstring("layers.0"));
}

TEST_CASE("each call of an exported model's recomputed layer is one node for autograd") {
  const auto segments = [](const std::vector<std::string>& names) {
    etude::ExportedModule model = etude::load_exported(exported_fixture());
    model->recompute(names);
    std::vector open{model->forward(flat_batches({{2, 8}}).front().inputs).front().grad_fn()};
    std::map<const void*, std::string> seen;
    while (!open.empty()) {
      const auto node = open.back();
      open.pop_back();
      if (node && seen.emplace(node.get(), node->name()).second) {
        std::ranges::transform(node->next_edges(), std::back_inserter(open), &torch::autograd::Edge::function);
      }
    }
    return std::ranges::count_if(seen, [](auto& entry) { return entry.second.find("Segment") != std::string::npos; });
  };
  CHECK(segments({}) == 0);
  CHECK(segments({"layers.*"}) == 3);
}

}  // namespace
}  // namespace testing
