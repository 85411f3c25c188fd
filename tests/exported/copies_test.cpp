// An exported model loads from bytes, and its copies neither change nor disturb each other.
#include <atomic>
#include <thread>

#include "etude/loop/guard/module_snapshot.hpp"
#include "support/device.hpp"
#include "support/exported.hpp"
#include "support/tape.hpp"

namespace testing {
namespace {

/// The fixture, with one more layer frozen after loading.
etude::ExportedModule partly_frozen() {
  etude::ExportedModule model = etude::load_exported(exported_fixture());
  etude::freeze(model, {.freeze_param = {"layers.1"}});
  return model;
}

const std::set<std::string> kFrozenNames{"frozen.bias",          "frozen.weight",
                                         "layers.1.linear.bias", "layers.1.linear.weight",
                                         "layers.1.norm.bias",   "layers.1.norm.weight"};

std::set<std::string> shared_between(const etude::ExportedModule& a, const etude::ExportedModule& b) {
  std::set<std::string> names;
  const etude::NamedTensors theirs = etude::ModuleView(b).state_dict();
  const std::map<std::string, Tensor> by_name(theirs.begin(), theirs.end());
  for (const auto& [name, tensor] : etude::ModuleView(a).state_dict()) {
    if (tensor.storage().data() == by_name.at(name).storage().data()) {
      names.insert(name);
    }
  }
  return names;
}

etude::ExportedModule deep_copy(const etude::ExportedModule& model) {
  return {std::dynamic_pointer_cast<etude::ExportedModuleImpl>(model->clone())};
}

std::shared_ptr<HoldsExported> holding(const etude::ExportedModule& model) {
  return std::make_shared<HoldsExported>(model);
}

TEST_CASE("undoing a hook's edit leaves a copy's other frozen weights shared") {
  const etude::ExportedModule served = partly_frozen();
  const etude::ExportedModule copy = served->lazy_clone();
  const etude::NamedTensors weights = etude::ModuleView(copy).parameters();
  const etude::detail::ModuleSnapshot before(weights, {}, /*whole_weights=*/true);
  copy->named_parameters()["frozen.bias"].detach().add_(1);
  before.restore_values(weights);

  std::set<std::string> untouched = kFrozenNames;
  untouched.erase("frozen.bias");
  CHECK(shared_between(served, copy) == untouched);
  CHECK(gap(snapshot(served), snapshot(copy)) == 0);
}

TEST_CASE("an exported model loads from bytes as from its file, and is refused alike") {
  std::string bytes = read_file(exported_fixture());
  etude::ExportedModule model = etude::load_exported(std::as_bytes(std::span(bytes)));
  std::ranges::fill(bytes, 'x');
  etude::ExportedModule from_file = etude::load_exported(exported_fixture());
  const FlatBatch batch = flat_batches({{3, 8}}).front();
  CHECK(model->forward(batch.inputs).front().equal(from_file->forward(batch.inputs).front()));
  CHECK(gap(snapshot(model), snapshot(from_file)) == 0);

  ExportedCopy unsafe;
  unsafe.node("softmax")["target"] = "torch.ops.aten.from_file.default";
  const TempDir dir;
  for (const std::string& bad : {std::string(), bytes, read_file(exported_fixture()).substr(0, 90'000),
                                 read_file(exported_fixture()).substr(64), read_file(unsafe.write())}) {
    const fs::path path = dir.write("bad.pt2", bad);
    const std::string refusal = refusal_of([&] { etude::load_exported(std::as_bytes(std::span(bad)), {}, path); });
    CHECK_THAT(refusal, ContainsSubstring("bad.pt2"));
    CHECK(refusal == refusal_of([&] { etude::load_exported(path); }));
  }
}

TEST_CASE("an exported model's copy has its ties, marks and modes, and shares only frozen weights") {
  etude::ExportedModule model = partly_frozen();
  model->named_modules()["layers.0"]->eval();
  const bool lazy = GENERATE(true, false);
  const etude::ExportedModule copy = lazy ? model->lazy_clone() : deep_copy(model);
  CHECK(gap(snapshot(copy), snapshot(model)) == 0);
  CHECK(shared_between(copy, model) == (lazy ? kFrozenNames : std::set<std::string>{}));
  CHECK(etude::ModuleView(copy).modes() == etude::ModuleView(model).modes());
  CHECK(etude::ModuleView(copy).module_types() == etude::ModuleView(model).module_types());
  const auto weights = copy->named_parameters();
  CHECK(weights["head.weight"].is_same(weights["embedding.weight"]));
  for (const auto& weight : weights) {
    CHECK(weight->requires_grad() == !kFrozenNames.contains(weight.key()));
  }
  model->register_buffer("added", torch::ones(1));
  CHECK_THAT(error_of([&] { model->clone(); }), ContainsSubstring("other tensors or submodules"));
}

TEST_CASE("a module that holds an exported model can be cloned") {
  struct Parent : torch::nn::Cloneable<Parent> {
    void reset() override { model = register_module("model", etude::load_exported(exported_fixture())); }
    etude::ExportedModule model{nullptr};
  };
  const auto parent = std::make_shared<Parent>();
  (*parent).reset();
  parent->model->named_parameters()["frozen.bias"].add_(1);
  const auto copy = std::dynamic_pointer_cast<Parent>(parent->clone());
  const FlatBatch batch = flat_batches({{3, 8}}).front();
  CHECK(copy->model->forward(batch.inputs).front().equal(parent->model->forward(batch.inputs).front()));
  CHECK(gap(snapshot(copy), snapshot(parent)) == 0);
  CHECK(shared_between(copy->model, parent->model).empty());
}

TEST_CASE("a copy of an exported model trains as a model of its own, and goes on sharing", "[simulated]") {
  const torch::Device device = each_device();
  const auto tapes = TapePool::install();
  const std::string variant = GENERATE("plain", "kernels", "autocast", "recomputed", "graphed");
  CAPTURE(variant);
  const auto prepared = [&] {
    etude::ExportedModule model = partly_frozen();
    model->to(device);
    if (variant == "recomputed") {
      model->recompute({"layers.*"});
    } else if (variant == "graphed") {
      model->graphed({"layers.*"});
    }
    return model;
  };
  const auto train = [&](const etude::ExportedModule& model) {
    Rig rig{.amp = {.dtype = variant == "autocast" ? torch::kBFloat16 : torch::kFloat}, .device = device};
    if (variant == "kernels") {
      rig.kernels = {};
    }
    rig.fit(holding(model), {.max_epoch = 2, .running_average = {.ema_decay = 0.5}}, flat_batches({{3, 8}, {2, 12}}));
    return snapshot(model);
  };
  const etude::ExportedModule original = prepared();
  const etude::NamedTensors before = snapshot(original);
  const etude::ExportedModule copy = original->lazy_clone();
  CHECK(gap(train(copy), train(prepared())) == 0);
  CHECK(gap(snapshot(copy), before) > 0.01);
  CHECK(gap(snapshot(original), before) == 0);
  CHECK(shared_between(copy, original) == kFrozenNames);
  copy->named_parameters()["frozen.bias"].add_(1);
  CHECK(gap(snapshot(original), before) == 0);
}

TEST_CASE("no write to an exported model reaches its copy, or the model that it was copied from") {
  const TempDir dir;
  const etude::ExportedModule untouched = partly_frozen();
  const etude::NamedTensors other = snapshot(untouched);
  for (const auto& [name, tensor] : other) {
    tensor.add_(1);
  }
  etude::save_safetensors(dir / "other.safetensors", other);
  const std::vector<FlatBatch> batches = flat_batches({{3, 8}, {2, 12}});
  using Edit = std::function<void(etude::ExportedModule&)>;
  const auto frozen = [](etude::ExportedModule& model) { return model->named_parameters()["frozen.weight"]; };
  const std::map<std::string, Edit> edits{
      {"in place", [&](etude::ExportedModule& model) { frozen(model)[1].mul_(2); }},
      {"by pointer", [&](etude::ExportedModule& model) { *frozen(model).data_ptr<float>() = 3; }},
      {"transposed", [&](etude::ExportedModule& model) { frozen(model).t_(); }},
      {"cast",
       [](etude::ExportedModule& model) {
         model->to(torch::kBFloat16);
         model->to(torch::kFloat);
       }},
      {"pretrained",
       [&](etude::ExportedModule& model) { etude::load_pretrained(model, {{dir / "other.safetensors"}}); }},
      {"thawed", [&](etude::ExportedModule& model) {
         frozen(model).set_requires_grad(true);
         Rig{}.fit(holding(model), {.max_epoch = 1}, batches);
       }}};
  const auto result = [&](etude::ExportedModule model) { return model->forward(batches[0].inputs)[1]; };
  for (const auto& [name, edit] : edits) {
    for (const bool edits_copy : {true, false}) {
      CAPTURE(name, edits_copy);
      etude::ExportedModule alone = deep_copy(untouched);
      const etude::ExportedModule original = deep_copy(untouched);
      etude::ExportedModule edited = edits_copy ? original->lazy_clone() : original;
      const etude::ExportedModule kept = edits_copy ? original : original->lazy_clone();
      edit(alone);
      edit(edited);
      CHECK(gap(snapshot(kept), snapshot(untouched)) == 0);
      CHECK(result(kept).equal(result(deep_copy(untouched))));
      CHECK(result(edited->lazy_clone()).equal(result(alone->lazy_clone())));
      CHECK(result(edited).equal(result(alone)));
      CHECK(!result(edited).equal(result(kept)));
    }
  }
}

TEST_CASE("a frozen weight that an exported graph writes to or returns is safe in a copy") {
  ExportedCopy file;
  json& graph = file.program()["graph_module"]["graph"];
  const auto tensor = [](const char* name) { return json{{"as_tensor", {{"name", name}}}}; };
  graph["nodes"].push_back({{"target", "torch.ops.aten.neg_.default"},
                            {"inputs", json::array({{{"name", "self"}, {"arg", tensor("p_frozen_bias")}}})},
                            {"outputs", json::array({tensor("negated")})},
                            {"metadata", json::object()}});
  graph["outputs"][1] = tensor("p_frozen_weight");
  const etude::ExportedModule model = etude::load_exported(file.write());
  const etude::NamedTensors before = snapshot(model);
  etude::ExportedModule copy = model->lazy_clone();
  CHECK(shared_between(copy, model) == std::set<std::string>{"frozen.weight"});
  copy->forward(flat_batches({{3, 8}}).front().inputs)[1].zero_();
  CHECK(gap(snapshot(model), before) == 0);
  CHECK(copy->named_parameters()["frozen.bias"].equal(-model->named_parameters()["frozen.bias"]));
}

TEST_CASE("copies of an exported model train under each parallel policy, and resume, beside the original", "[ranks]") {
  const TempDir dir;
  const std::vector<FlatBatch> batches = flat_batches({{3, 8}, {1, 12}, {5, 10}, {2, 20}});
  const auto ranks = etude::testing::run_on_ranks(2, [&](const etude::World& world) {
    const etude::ExportedModule original = partly_frozen();
    json results;
    for (const std::string policy : {"ddp", "zero3"}) {
      const auto train = [&](const etude::ExportedModule& model, const std::string& folder, std::int64_t updates) {
        const auto net = holding(model);
        SavingRig rig = Rank{world, json::object(), dir.path()}.rig(policy, json::object(), policy + folder);
        rig.amp = {.dtype = torch::kBFloat16};
        rig.fit(net, {.max_epoch = 2, .max_update = updates, .running_average = {.ema_decay = 0.5}}, batches);
        return weights_of(net);
      };
      train(original->lazy_clone(), "copy", 2);
      results[policy] = distance(train(original->lazy_clone(), "copy", 0), train(partly_frozen(), "own", 0));
    }
    results["original"] = distance(weights_of(original), weights_of(partly_frozen()));
    return results;
  });
  for_each_result(ranks, [&](const json& result) { CHECK(result == 0); });
}

TEST_CASE("an exported model is copied and trained while threads serve it under InferenceMode", "[threads]") {
  const auto load = [] {
    etude::ExportedModule model = etude::load_exported(exported_fixture("wav2vec2.pt2"));
    etude::freeze(model, {.freeze_param = {"wav2vec2"}});
    return model;
  };
  const at::Generator generator = etude::Rng(1).generator();
  const std::vector<Tensor> speech{torch::randn({2, 4000, 1}, generator), torch::tensor({4000, 3000})};
  const std::vector<FlatBatch> batches{
      {{speech[0], speech[1], torch::tensor({{5, 6}, {7, 8}}), torch::tensor({2, 2})}}};
  const auto logits = [&](etude::ExportedModule model) {
    const c10::InferenceMode inference;
    return model->run("ctc", speech).front();
  };
  const auto train = [&](const etude::ExportedModule& model) {
    const etude::FitOptions options{.max_epoch = 3, .restore_best_weights = true, .ranking = etude::Criterion{"loss"}};
    Rig{.kernels = {}}.fit(holding(model), options, batches, batches);
    return logits(model);
  };
  const Tensor before = logits(load());
  const Tensor after = train(load());
  REQUIRE(!after.allclose(before));

  const etude::ExportedModule served = load();
  std::atomic<int> wrong = 0;
  std::atomic<int> requests = 0;
  std::vector<etude::ExportedModule> copies(2, nullptr);
  {
    const auto serve = [&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); ++requests) {
        wrong += logits(served).equal(before) ? 0 : 1;
      }
    };
    const auto adapt = [&](std::size_t job) {
      while (requests < 2) {
        std::this_thread::yield();
      }
      {
        const c10::InferenceMode inference;
        copies[job] = served->lazy_clone();
      }
      wrong += train(copies[job]).equal(after) ? 0 : 1;
    };
    const std::array threads{std::jthread(serve), std::jthread(serve), std::jthread(adapt, 0), std::jthread(adapt, 1)};
  }
  CHECK(wrong == 0);
  for (const etude::ExportedModule& copy : copies) {
    CHECK(shared_between(copy, served).size() == served->parameters().size() - 2);
  }
}

}  // namespace
}  // namespace testing
