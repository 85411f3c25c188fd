// The passes that put fused operators into a graph. fixtures/make_patterns.py has the graphs.
#include "etude/kernels/detail/gains.hpp"
#include "support/exported.hpp"
#include "support/operators.hpp"

namespace testing {
namespace {

using Counts = std::map<std::string, std::int64_t>;

/// The fused operators that have run in forward.
Counts called_kernels() {
  Counts counts;
  for (const std::string& name : CalledOperators::names) {
    if (name.starts_with("etude::") && !name.ends_with("_backward")) {
      ++counts[name.substr(7)];
    }
  }
  return counts;
}

TEST_CASE("each pass fuses its pattern, and leaves alone what only looks like it", "[rows]") {
  const EachProduct products;
  const std::tuple<std::string, Counts> row = GENERATE(table<std::string, Counts>(
      {{"eval",
        {{"subsampling", 1},
         {"feed_forward", 1},
         {"dropout_add_layer_norm", 2},
         {"attention", 1},
         {"linear", 1},
         {"depthwise_conv1d", 2},
         {"bias_activation", 1}}},
       {"latest_shift", {{"attention", 1}}},
       {"returned_weights", {}},
       {"soft_mask", {}},
       {"three_dimensions", {}},
       {"second_use", {}},
       {"in_place", {}},
       {"written_between", {}},
       {"written_before_norm", {{"dropout_add_layer_norm", 2}}},  // the sum, and the norm on its own
       {"broadcast", {{"dropout_add_layer_norm", 1}}},            // only the norm
       {"strided", {}},
       {"written_after_scope", {}},
       {"written_through_view", {}}}));
  const std::string& graph = std::get<0>(row);
  CAPTURE(graph);
  etude::ExportedModule model = etude::load_exported(exported_fixture("patterns.pt2"));
  for (const FlatBatch& batch : flat_batches({{3, 11}, {2, 5}})) {
    const Tensors inputs = graph == "eval" ? batch.inputs : Tensors{batch.inputs[0]};
    Tensors leaves = model->parameters();
    leaves.push_back(inputs[0].requires_grad_());
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
      const auto run = [&](bool enabled) {
        const etude::KernelScope scope(enabled);
        const etude::Autocast autocast(torch::kCPU, dtype);
        return model->run(graph, inputs);
      };
      const Tensors truth = with_gradients(run(false), leaves);
      const CalledOperators called;
      const Tensors found = with_gradients(run(true), leaves);
      Counts wanted = std::get<1>(row);
      if (dtype != at::kFloat && etude::detail::kernels::loses_narrow_products(torch::ones({1}, dtype))) {
        wanted.erase("attention");
      }
      CHECK(called_kernels() == wanted);
      CHECK(found[0].scalar_type() == truth[0].scalar_type());
      check_close(truth, found, dtype == at::kFloat ? 1e-5 : 0.1);
    }
  }
}

TEST_CASE("a fused graph drops what the plain graph would drop with the same masks, and updates its buffers") {
  const auto train = [&](bool fuses) {
    ExportedCopy copy(exported_fixture("patterns.pt2"));
    if (!fuses) {  // no pass touches a graph with an operator that reads strides
      json node = copy.node("aten.sym_size.int");
      node["target"] = "torch.ops.aten.sym_stride.int";
      node["outputs"] = json::array();
      copy.nodes().push_back(node);
    }
    const auto net = std::make_shared<HoldsExported>(copy.write());
    CHECK(net->model->fused_operators() == (fuses ? Counts{{"attention", 1},
                                                           {"batch_norm", 1},
                                                           {"bias_activation", 1},
                                                           {"conv1d", 1},
                                                           {"depthwise_conv1d", 2},
                                                           {"dropout_add", 1},
                                                           {"dropout_add_layer_norm", 1},
                                                           {"feed_forward", 1},
                                                           {"subsampling", 1}}
                                                  : Counts{}));
    // A mask follows the order of memory, which the fused FSMN block changes. So that block's dropout is turned off.
    for (json& node : copy.nodes()) {
      if (node["target"] == "torch.ops.aten.dropout.default" &&
          node["inputs"][0].dump().find("add_") != std::string::npos) {
        node["inputs"][1]["arg"]["as_float"] = 0.0;
      }
    }
    const auto edited = std::make_shared<HoldsExported>(copy.write());
    Rig{.optimizer = etude::Sgd{{.lr = 0.01}}, .kernels = {}}.fit(edited, {.max_epoch = 2},
                                                                  flat_batches({{3, 11}, {2, 6}}));
    return snapshot(edited);
  };
  CHECK(gap(train(true), train(false)) < 1e-6);
}

TEST_CASE("with dropout on the kernels, 1 x 4, 2 x 2 and 4 x 1 agree under each policy, and a resume is exact",
          "[ranks]") {
  const TempDir dir;
  const std::vector<FlatBatch> batches = flat_batches({{3, 8}, {2, 12}, {5, 10}, {2, 20}, {4, 8}, {2, 9}, {3, 7}});
  const auto train = [&](const etude::World& world, const std::string& policy, const std::string& run,
                         std::int64_t stop) {
    const auto net = std::make_shared<HoldsExported>(exported_fixture("patterns.pt2"));
    net->model->recompute(run == "recomputed" ? std::vector<std::string>{"block"} : std::vector<std::string>{});
    etude::freeze(net->model, {.freeze_param = {"block.second.weight"}});
    SavingRig rig =
        Rank{world, json::object(), dir.path()}.rig(policy, json::object(), c10::str(policy, world.size(), run));
    rig.optimizer = etude::Sgd{{.lr = 0.02}};
    rig.kernels = {};
    rig.after = preempt_at(stop);
    rig.fit(net, {.max_epoch = 2, .accum_grad = 4 / world.size()}, batches, std::vector{batches.front()});
    return weights_of(net);
  };
  const json alone = train(etude::World(torch::kCPU), "ddp", "unbroken", -1);
  CHECK(distance(alone, weights_of(etude::load_exported(exported_fixture("patterns.pt2")))) > 0.01);
  for (const int size : {2, 4}) {
    const auto ranks = etude::testing::run_on_ranks(
        size,
        [&](const etude::World& world) {
          json results;
          for (const std::string policy : {"ddp", "zero1", "zero2", "zero3", "fsdp", "hybrid"}) {
            results[policy]["unbroken"] = train(world, policy, "unbroken", -1);
            if (size == 2) {
              results[policy]["recomputed"] = train(world, policy, "recomputed", -1);
              train(world, policy, "resumed", 1);
              results[policy]["resumed"] = train(world, policy, "resumed", -1);
            }
          }
          return results;
        },
        240);
    for_each_result(ranks, [&](const json& result) {
      CHECK(distance(result["unbroken"], alone) < 1e-5);
      if (size == 2) {
        CHECK(distance(result["recomputed"], alone) < 1e-5);
        CHECK(distance(result["resumed"], result["unbroken"]) == 0);
      }
    });
  }
}

}  // namespace
}  // namespace testing
