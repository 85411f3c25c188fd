// Files from plain `torch.export.save`: what they give, and what is refused.
#include "etude/exported/detail/control_flow.hpp"
#include "etude/exported/detail/input_checker.hpp"
#include "etude/exported/detail/size_operators.hpp"
#include "support/exported.hpp"

namespace testing {
namespace {

TEST_CASE("an exported model gives Python's outputs, gradients and buffers on other shapes", "[device]") {
  const torch::Device device = each_device();
  const etude::WeightsFile truth(exported_fixture("sampler.safetensors"));
  etude::ExportedModule model = etude::load_exported(exported_fixture());
  model->to(device);
  for (const std::string batch : {"0.", "1."}) {
    const auto check_close = [&](const std::string& name, const Tensor& own) {
      INFO(batch << name);
      CHECK(own.cpu().allclose(truth.read(batch + name), 1e-4, 1e-5));
    };
    model->zero_grad();
    const std::vector<Tensor> outputs = model->forward({truth.read(batch + "x"), truth.read(batch + "lengths")});
    REQUIRE(outputs.size() == 5);
    outputs[0].backward();
    check_close("loss", outputs[0]);
    check_close("exact", outputs[1]);
    check_close("size", outputs[3]);
    CHECK(!outputs[4].defined());
    for (const auto& [name, weight] : etude::ModuleView(model).parameters()) {
      REQUIRE(weight.grad().defined() == truth.shapes().contains(etude::detail::concat(batch, "grad.", name)));
      if (weight.grad().defined()) {
        check_close("grad." + name, weight.grad());
      }
    }
    for (const auto& [name, buffer] : etude::ModuleView(model).buffers()) {
      check_close("buffer." + name, buffer);
    }
  }
}

TEST_CASE("a decomposed file has lost its no_grad scopes, so it runs only without gradients") {
  const etude::WeightsFile truth(exported_fixture("sampler.safetensors"));
  etude::ExportedModule model = etude::load_exported(exported_fixture("functional.pt2"));
  const std::vector<Tensor> inputs{truth.read("0.x"), truth.read("0.lengths")};
  CHECK_THAT(refusal_of([&] { model->forward(inputs); }), ContainsSubstring("run_decompositions"));
  const torch::NoGradGuard no_grad;
  CHECK(model->forward(inputs)[0].allclose(truth.read("0.loss"), 1e-4, 1e-5));
  for (const auto& [name, buffer] : etude::ModuleView(model).buffers()) {
    CHECK(buffer.allclose(truth.read("0.buffer." + name), 1e-4, 1e-5));
  }
}

TEST_CASE("an exported model has Python's names and types, and its tied, frozen and unsaved tensors") {
  const c10::InferenceMode as_in_a_decoder;
  const etude::ExportedModule model = etude::load_exported(exported_fixture());
  const auto weights = model->named_parameters();
  CHECK(weights.keys().front() == "embedding.weight");
  CHECK(weights["head.weight"].is_same(weights["embedding.weight"]));
  CHECK((!weights["frozen.bias"].requires_grad() && weights["unused.bias"].requires_grad()));
  CHECK(!weights["unused.bias"].is_inference());
  const etude::ModuleView view(model);
  CHECK(view.module_types().at("layers.1") == "Block");
  CHECK(view.module_types().at("layers.1.norm") == "BatchNorm1d");
  CHECK(model->named_modules().contains("layers.0.linear"));
  CHECK(model->named_buffers().contains("layers.0.table"));
  CHECK(view.state_dict().size() == 20);  // as Python's, which has neither the tables nor the constants
}

TEST_CASE("an exported model follows the run's autocast, apart from the scopes that turn it off") {
  etude::ExportedModule model = etude::load_exported(exported_fixture());
  const std::vector<Tensor> inputs = flat_batches({{4, 10}}).front().inputs;
  const auto exact = model->forward(inputs)[0].item<double>();
  const etude::Autocast autocast(torch::kCPU, torch::kBFloat16);
  const std::vector<Tensor> outputs = model->forward(inputs);
  CHECK(outputs[0].item<double>() == Approx(exact).epsilon(0.05));
  CHECK(outputs[1].scalar_type() == torch::kFloat);
  CHECK(outputs[2].scalar_type() == torch::kBFloat16);
}

TEST_CASE("an input outside an exported model's ranges is refused with its dimension and the range") {
  etude::ExportedModule model = etude::load_exported(exported_fixture());
  const auto refusal = [&](at::IntArrayRef shape, std::int64_t lengths, at::ScalarType dtype = torch::kLong) {
    return refusal_of([&] { model->forward({torch::ones(shape), torch::ones({lengths}, dtype)}); });
  };
  CHECK(refusal({1, 8, 4}, 1) == "(no error)");
  CHECK(refusal({16, 40, 4}, 16) == "(no error)");
  CHECK_THAT(refusal({17, 8, 4}, 17),
             ContainsSubstring("dimension 0 of the exported model's input 'x' is 17") && ContainsSubstring(" to 16"));
  for (const std::int64_t length : {6, 9, 42}) {
    CHECK_THAT(refusal({2, length, 4}, 2),
               ContainsSubstring("dimension 1") && ContainsSubstring("allows 8 to 40, in steps of 2"));
  }
  CHECK_THAT(refusal({2, 8, 5}, 2), ContainsSubstring("dimension 2") && ContainsSubstring("allows only 4"));
  CHECK_THAT(refusal({2, 8, 4}, 3),
             ContainsSubstring("'lengths' is 3, and the file allows only 2, since it ties that to dimension 0 of 'x'"));
  CHECK_THAT(refusal({2, 8}, 2), ContainsSubstring("must have 3 dimensions"));
  CHECK_THAT(refusal({2, 8, 4}, 2, torch::kFloat), ContainsSubstring("convert it to Long"));
  CHECK_THAT(refusal_of([&] { model->forward({torch::ones({1})}); }), ContainsSubstring("pass x, lengths"));
}

TEST_CASE("a number is held to its range, and a size that is twice another is never let down to 2") {
  etude::detail::pt2::InputChecker checker(json::parse(R"({"s0": {"min_val": 2, "max_val": 9}})"), 0,
                                           /*allow_size_one=*/true);
  const auto size = [](const char* text) { return json{{"as_expr", {{"expr_str", text}}}}; };
  checker.add_tensor("x", {{"dtype", 7}, {"sizes", json::array({size("Mul(Integer(2), Symbol('s0'))")})}});
  checker.add_number("half", size("Symbol('s0')"));
  const auto refusal = [&](std::int64_t length, std::int64_t half) {
    return refusal_of([&] { checker.check({torch::ones({length}), torch::tensor(half)}); });
  };
  CHECK(refusal(6, 3) == "(no error)");
  CHECK_THAT(refusal(2, 1), ContainsSubstring("'x' is 2, and the file allows 4 to 18"));
  CHECK_THAT(refusal(6, 10), ContainsSubstring("the value of the exported model's input 'half' is 10"));
  CHECK_THAT(refusal(6, 4), ContainsSubstring("allows only 3, since it ties that to dimension 0 of 'x'"));
}

TEST_CASE("a mode that an exported file lacks is refused, and never taken for the other") {
  const std::vector<Tensor> inputs = flat_batches({{2, 8}}).front().inputs;
  etude::ExportedModule model = etude::load_exported(exported_fixture());
  model->eval();
  CHECK_THAT(refusal_of([&] { model->forward(inputs); }),
             ContainsSubstring("no graph for evaluation") && ContainsSubstring("'layers.0.norm'"));
  model->train();
  model->named_modules()["layers.1.norm"]->eval();
  CHECK_THAT(refusal_of([&] { model->forward(inputs); }), ContainsSubstring("'layers.1.norm' is in another mode"));

  ExportedCopy evaluating;
  for (json& node : evaluating.nodes()) {
    for (json& input : node["inputs"]) {
      input["arg"] = input["name"] == "training" ? json{{"as_bool", false}} : input["arg"];
    }
  }
  model = etude::load_exported(evaluating.write());
  model->eval();
  CHECK(model->forward(inputs)[0].equal(model->forward(inputs)[0]));

  evaluating.node("zeros_like")["target"] = "torch.ops.aten.rand_like.default";  // as stochastic depth draws
  model = etude::load_exported(evaluating.write());
  model->eval();
  CHECK_THAT(refusal_of([&] { model->forward(inputs); }), ContainsSubstring("rand_like"));
}

TEST_CASE("a cast of a weight inside an exported no_grad scope does not take its gradient away afterwards") {
  namespace pt2 = etude::detail::pt2;
  const Tensor weight = torch::ones({2, 2}, torch::requires_grad());
  const pt2::Node inner{.kernel = [&](const pt2::Node&, pt2::Values&, at::Device) {
    CHECK(!at::autocast::is_autocast_cache_enabled());
    torch::mm(weight, weight);
  }};
  const pt2::Node scope{.target = "wrap_with_set_grad_enabled",
                        .operands = {{}},
                        .graphs = {std::make_shared<pt2::Graph>(pt2::Graph{.nodes = {inner}})}};
  const etude::Autocast autocast(torch::kCPU, torch::kBFloat16);
  pt2::Values stack{false};
  pt2::control_flow_kernel(scope, {})(scope, stack, {torch::kCPU});
  CHECK(torch::mm(weight, weight).requires_grad());
}

TEST_CASE("an exported file with something unknown or unsafe in it is refused by name") {
  using Change = std::function<void(ExportedCopy&)>;
  const auto calls = [](const char* target) -> Change {
    return [target](ExportedCopy& copy) { copy.node("softmax")["target"] = target; };
  };
  const std::vector<std::pair<Change, std::string>> cases{
      {calls("torch.ops.aten.future.default"), "torch.ops.aten.future.default, which this program lacks"},
      {calls("torch.ops.aten.from_file.default"), "from_file.default, which reaches outside tensors"},
      {calls("torch.ops.aten._print.default"), "_print.default, which reaches outside tensors"},
      {calls("torch.ops.c10d.allreduce_.default"), "\"c10d::allreduce_\" in custom_operators"},
      {calls("torch.ops.higher_order.while_loop"), "higher_order.while_loop, which etude lacks"},
      {calls("torch.ops.etude.future.default"), "upgrade etude"},
      {calls("os.system"), "os.system, which etude lacks"},
      {[](auto& copy) { copy.program()["schema_version"]["major"] = 9; }, "schema version 9."},
      {[](auto& copy) {
         copy.node("softmax")["inputs"].push_back(json::parse(R"({"name": "new", "arg": {"as_int": 1}})"));
       },
       "the argument 'new'"},
      {[](auto& copy) { copy.weights()["unused.bias"]["use_pickle"] = true; }, "'unused.bias' in a pickle"},
      {[](auto& copy) { copy.weights()["unused.bias"]["tensor_meta"]["sizes"][0]["as_int"] = 1LL << 40U; },
       "'unused.bias' does not fit"},
      {[](auto& copy) { copy.nodes().erase(0); }, "is used before it is computed"},
      {[](auto& copy) { copy.program().erase("graph_module"); }, "it is damaged"},
      {[](auto& copy) { copy.parsed.erase("models/model.json"); }, "it has no models/model.json"},
      {[](auto& copy) { copy.raw["models/eval.json"] = std::string(100, '['); }, "nested more than 64 deep"},
      {[](auto& copy) { copy.nodes()[0]["metadata"]["nn_module_stack"] = std::string(2'000'000, ';'); }, "1 MiB"},
      {[](auto& copy) {
         for (int i = 0; i < 2000; ++i) {
           copy.weights()[c10::str(i, ".", c10::Join(".", std::vector(60, 'a')))] = copy.weights()["unused.bias"];
         }
       },
       "more than 100000 modules"},
      {[](auto& copy) { copy.raw["extra/files/../up"] = ""; }, "leads out of its folder"},
      {[](auto& copy) { copy.parsed["extra/etude.json"] = {{"version", 2}}; }, "version 2 of etude-export's format"}};
  for (const auto& [change, words] : cases) {
    ExportedCopy copy;
    change(copy);
    CHECK_THAT(refusal_of([&] { etude::load_exported(copy.write()); }),
               ContainsSubstring(words) && ContainsSubstring("model.pt2"));
  }
  const TempDir dir;
  etude::save_pt(dir / "weights.pt", {{"w", torch::ones({1})}});
  CHECK_THAT(refusal_of([&] { etude::load_exported(dir / "weights.pt"); }), ContainsSubstring("not from torch.export"));
  CHECK_THAT(
      refusal_of([&] { etude::load_exported(dir.write("cut.pt2", read_file(exported_fixture()).substr(0, 5000))); }),
      ContainsSubstring("cut short"));
}

TEST_CASE("any one value in an exported graph may be wrong, and the file is then loaded or refused") {
  ExportedCopy copy;
  const std::vector<std::string> places =
      etude::detail::names_of(copy.program().flatten().get<std::map<std::string, json>>());
  const std::vector<json> wrong{nullptr, -1, 1e300, "", json::array(), json::object(), true};
  etude::Rng rng(1);
  int refused = 0;
  for (int turn = 0; turn < 60; ++turn) {
    const json::json_pointer place(places[rng.integer(0, std::ssize(places) - 1)]);
    json& value = copy.program()[turn % 2 == 0 ? place : place.parent_pointer()];
    const json before = std::exchange(value, wrong[turn % wrong.size()]);
    refused += refusal_of([&] { etude::load_exported(copy.write()); }) == "(no error)" ? 0 : 1;
    value = before;
  }
  CHECK(refused > 5);
}

TEST_CASE("an operator of the user's own runs once it is listed, and a value is freed after its last use") {
  static c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> last(Tensor().getIntrusivePtr());
  static int freed = 0;
  torch::Library library(torch::Library::DEF, "own", std::nullopt, __FILE__, __LINE__);
  library.def("softmax(Tensor self, int dim) -> Tensor", [](const Tensor& self, std::int64_t dim) {
    freed += last.expired() ? 1 : 0;
    Tensor result = self.softmax(dim);
    last = decltype(last)(result.getIntrusivePtr());
    return result;
  });
  ExportedCopy copy;
  for (int call = 0; call < 3; ++call) {
    copy.node("aten.softmax")["target"] = "torch.ops.own.softmax.default";
  }
  const std::vector<Tensor> inputs = flat_batches({{2, 8}}).front().inputs;
  const torch::NoGradGuard no_grad;
  CHECK(etude::load_exported(copy.write(), {.custom_operators = {"own::softmax"}})
            ->forward(inputs)[0]
            .equal(etude::load_exported(exported_fixture())->forward(inputs)[0]));
  CHECK(freed == 3);
}

TEST_CASE("an exported CTC loss refuses a label that is no class, but not in the padding") {
  const auto refusal = [](std::int64_t label, std::int64_t length) {
    std::vector<c10::IValue> stack{torch::zeros({5, 1, 3}),
                                   torch::tensor({{std::int64_t{1}, label}}),
                                   torch::tensor({5}),
                                   torch::tensor({length}),
                                   0,
                                   false};
    return refusal_of(
        [&] { etude::detail::pt2::own_operator("etude::ctc_loss", "").kernel({}, stack, {torch::kCPU}); });
  };
  CHECK(refusal(2, 2) == "(no error)");
  CHECK(refusal(-100, 1) == "(no error)");
  CHECK_THAT(refusal(3, 2), ContainsSubstring("the label 3") && ContainsSubstring("0 to 2"));
  CHECK_THAT(refusal(-100, 2), ContainsSubstring("the label -100"));
}

TEST_CASE("an exported file may take a batch of one in evaluation only") {
  ExportedCopy copy;
  for (auto& range : copy.program()["range_constraints"]) {
    range["min_val"] = range["min_val"] == 2 ? json(1) : range["min_val"];
  }
  for (const char* name :
       {"models/model.json", "data/weights/model_weights_config.json", "data/constants/model_constants_config.json"}) {
    std::string other = name;
    copy.parsed[other.replace(other.rfind("model"), 5, "eval")] = copy.parsed.at(name);
  }
  copy.parsed["extra/etude.json"] = json::parse(
      R"({"version": 1, "outputs": [], "loss": null, "weight": null, "stats": [], "min_batch": 2, "min_eval_batch": 1})");
  etude::ExportedModule model = etude::load_exported(copy.write());
  const auto refusal = [&] { return refusal_of([&] { model->forward(flat_batches({{1, 8}}).front().inputs); }); };
  CHECK_THAT(refusal(), ContainsSubstring("allows 2 to 16") && ContainsSubstring("a batch of this size"));
  model->eval();
  CHECK(refusal() == "(no error)");
}

TEST_CASE("an exported graph computes its sizes as Python does") {
  const auto python = [](const char* target, std::vector<c10::IValue> stack) {
    etude::detail::pt2::size_kernel(target, stack.size())({}, stack, {torch::kCPU});
    return c10::str(stack.front());
  };
  CHECK(python("_operator.floordiv", {-7, 2}) == "-4");
  CHECK(python("_operator.floordiv", {-7.5, 2}) == "-4.");
  CHECK(python("_operator.floordiv", {1, 0.1}) == "9.");
  CHECK(python("_operator.mod", {7, -3}) == "-2");
  CHECK(python("_operator.mod", {-7.5, 2}) == "0.5");
  CHECK(python("_operator.truediv", {6, 3}) == "2.");
  CHECK(python("_operator.pow", {3, 2}) == "9");
  CHECK(python("_operator.pow", {2, -1}) == "0.5");
  CHECK(python("_operator.rshift", {-5, 1}) == "-3");
  CHECK(python("_operator.and_", {true, false}) == "False");
  CHECK(python("math.trunc", {-2.5}) == "-2");
  CHECK(python("builtins.round", {2.5}) == "2");
  CHECK(python("torch.sym_ite", {false, 1, 2}) == "2");
  CHECK(python("_operator.add", {(std::int64_t{1} << 60U), 1}) == "1152921504606846977");
  CHECK_THROWS_WITH(python("_operator.mul", {(std::int64_t{1} << 60U), 16}), ContainsSubstring("overflowed"));
  CHECK_THROWS_WITH(python("_operator.mod", {1, 0}), ContainsSubstring("divided by zero"));
}

}  // namespace
}  // namespace testing
