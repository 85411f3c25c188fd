// A model or a callback changes the module's tensors during a run.
#include <torch/script.h>

#include "support/ranks.hpp"

namespace testing {
namespace {

/// Has a frozen weight beside the trained ones.
struct Editable : torch::nn::Module {
  Editable() {
    const torch::NoGradGuard no_grad;
    etude::Rng rng(3);
    for (const Tensor& weight : parameters()) {
      weight.uniform_(-0.7, 0.7, rng.generator());
    }
  }

  etude::StepOutput forward(const Batch& batch) const {
    in_forward(batch);
    return {torch::mse_loss((batch.x.mm(a).tanh().mm(b).tanh() * frozen).sum(1, true), batch.y), batch.size()};
  }

  Tensor a = register_parameter("a", torch::empty({4, 4}));
  Tensor b = register_parameter("b", torch::empty({4, 4}));
  Tensor frozen = register_parameter("frozen", torch::empty({4, 4}).sum(0), /*requires_grad=*/false);
  std::function<void(const Batch&)> in_forward = [](const Batch&) {};
};

using Edit = std::function<void(Editable&, Tensor&, const etude::World&)>;

const std::map<std::string, Edit> kEdits{
    {"in place", [](Editable&, Tensor& w, auto&) { w.detach().clamp_(-0.4, 0.4); }},
    {"set_data", [](Editable&, Tensor& w, auto&) { w.set_data(w.detach().clamp(-0.4, 0.4)); }},
    {"strides",
     [](Editable&, Tensor& w, auto&) { w.set_data(w.detach().t().clone(torch::MemoryFormat::Contiguous).t()); }},
    {"dtype", [](Editable&, Tensor& w,
                 auto&) { w.set_data(w.detach().to(w.requires_grad() ? torch::kDouble : torch::kFloat)); }},
    {"one rank",
     [](Editable&, Tensor& w, const etude::World& world) {
       if (world.rank() == 0) {
         w.detach().mul_(0.5);
       }
     }},
    {"by rank", [](Editable&, Tensor& w, const etude::World& world) { w.detach().add_(0.1 * (world.rank() + 1)); }},
    {"toggle", [](Editable&, Tensor& w, auto&) { w.requires_grad_(!w.requires_grad()); }},
    {"tie", [](Editable& net, Tensor&, auto&) { net.b.set_data(net.a.detach()); }},
    {"register", [](Editable& net, Tensor&, auto&) { net.register_parameter("late", torch::ones({1})); }},
    {"in forward", [](Editable& net, Tensor& w, auto&) {
       net.in_forward = [&w](const Batch& batch) { w.detach().mul_(1 - (0.01 * static_cast<double>(batch.size()))); };
     }}};

/// The weights after a run with this edit at one update, or its error. It is stopped and resumed if `stop` is positive.
json train_edited(const Rank& rank, const std::string& policy, const json& edit, std::int64_t stop) {
  const std::string folder = c10::str(policy, edit["number"].get<int>(), "-", stop, "-", rank.world.size());
  std::shared_ptr<Editable> net;
  const std::string error = error_of([&] {
    for (const std::int64_t limit : stop > 0 ? std::vector<std::int64_t>{stop, 6} : std::vector<std::int64_t>{6}) {
      net = std::make_shared<Editable>();
      SavingRig rig = rank.rig(policy, json::object(), folder);
      rig.optimizer = etude::Sgd{{.lr = 0.1, .momentum = 0.5}};
      rig.after = {[&](etude::Run& run) {
        if (run.updates() == edit["update"]) {
          kEdits.at(edit["kind"])(*net, edit["frozen"] ? net->frozen : net->a, rank.world);
        }
      }};
      rig.fit(net,
              {.accum_grad = 2 / rank.world.size(), .max_update = limit, .running_average = {.ema_decay = edit["ema"]}},
              make_batches({7, 1, 3, 9, 2, 5, 4}), make_batches({2}));
    }
  });
  return error == "(no error)" ? weights_of(net) : json(error);
}

/// Each rank's results for these edits, by policy.
std::vector<json> train_all_edited(int ranks, const std::vector<std::string>& policies, const json& edits) {
  const TempDir dir;
  const auto train = [&](const etude::World& world) {
    json results;
    for (const std::string& policy : policies) {
      for (const json& edit : edits) {
        // A function that was put into the model is no state, so no resume could bring it back.
        const std::int64_t stop = ranks > 1 && edit["kind"] != "in forward" ? 4 : 0;
        results[policy].push_back(train_edited({world, json::object(), dir.path()}, policy, edit, stop));
      }
    }
    return results;
  };
  return etude::testing::run_on_ranks(ranks, train, 200);
}

/// The tensor that a refusal of this edit has to name.
std::string subject_of(const json& edit) {
  if (edit["kind"] == "tie" || edit["kind"] == "register") {
    return edit["kind"] == "tie" ? "'b'" : "'late'";
  }
  return edit["frozen"] ? "'frozen'" : "'a'";
}

TEST_CASE("a random edit of the model gives one process's result under each policy, or is refused by name", "[ranks]") {
  etude::Rng rng(1);
  json edits;
  for (const auto& [kind, edit] : kEdits) {
    for (const bool frozen : {false, true}) {
      edits.push_back({{"kind", kind},
                       {"frozen", frozen},
                       {"update", rng.integer(1, 3)},
                       {"ema", 0.5 * static_cast<double>(rng.integer(0, 1))},
                       {"number", edits.size()}});
    }
  }
  const json truth = train_all_edited(1, {"ddp"}, edits)[0]["ddp"];
  std::map<std::string, std::set<std::string>> trained;
  for (const json& rank : train_all_edited(2, kPolicies, edits)) {
    for (const auto& item : rank.items()) {
      for (std::size_t i = 0; i < edits.size(); ++i) {
        const json& result = item.value()[i];
        CAPTURE(item.key(), edits[i], result, truth[i]);
        if (result.is_string()) {
          CHECK_THAT(result, ContainsSubstring(subject_of(edits[i])));
        } else {
          CHECK(distance(result, truth[i]) < 1e-5);
          trained[item.key()].insert(edits[i]["frozen"] ? "frozen" : edits[i]["kind"]);
        }
      }
    }
  }
  // Refusing everything would not do.
  CHECK(trained["ddp"] == std::set<std::string>{"frozen", "in place", "set_data", "strides", "toggle"});
  CHECK(trained["zero2"] == std::set<std::string>{"frozen", "in place", "toggle"});
  CHECK(trained["zero3"].contains("toggle"));
}

struct Embedder : torch::nn::Module {
  torch::nn::Embedding table =
      register_module("table", torch::nn::Embedding(torch::nn::EmbeddingOptions(4, 3).max_norm(0.5)));
  etude::StepOutput forward(const Tensor& ids) { return {table(ids).sum()}; }
};

TEST_CASE("max_norm, a write past the version counter, shared memory and a lost edit are refused by name", "[ranks]") {
  const TempDir dir;
  const auto refusals = RankProgram::for_each_policy([](const Rank& rank, const std::string& policy) {
    const auto error_with = [&](const std::shared_ptr<Editable>& net, SavingRig rig) {
      return error_of([&] { rig.fit(net, {.max_epoch = 1}, make_batches({7, 1, 3, 9})); });
    };
    json errors;
    errors["max_norm"] = error_of([&] {
      rank.rig(policy).fit(std::make_shared<Embedder>(), {.max_epoch = 1},
                           std::vector{torch::tensor({0}), torch::tensor({1})});
    });
    const auto tied = std::make_shared<Editable>();
    tied->b.set_data(tied->a.detach());
    errors["tied"] = error_with(tied, rank.rig(policy));
    for (const bool hidden : {false, true}) {
      const auto net = std::make_shared<Editable>();
      SavingRig rig = rank.rig(policy, {{"working_dtype", hidden && policy == "ddp" ? "fp32" : "bf16"}});
      rig.amp.dtype = torch::kBFloat16;
      rig.after = {[&](etude::Run&) { (hidden ? net->a.data() : net->a.detach()).mul_(0.5 + rank.number()); }};
      errors[hidden ? "hidden" : "lost"] = error_with(net, std::move(rig));
    }
    return errors;
  });
  for (const json& rank : etude::testing::run_on_ranks(
           2, [&](const etude::World& world) { return refusals({world, json::object(), dir.path()}); })) {
    for (const auto& item : rank.items()) {
      CAPTURE(item.key());
      CHECK_THAT(item.value()["max_norm"], ContainsSubstring("'table.weight'"));
      CHECK_THAT(item.value()["tied"], ContainsSubstring(item.key() == "ddp" ? "(no error)" : "'a' and 'b' share"));
      CHECK_THAT(item.value()["hidden"], ContainsSubstring("'a'"));
      CHECK_THAT(item.value()["lost"], ContainsSubstring("'a'"));
    }
  }
}

TEST_CASE("a replaced module is refused, and a trainable parameter without a gradient is named once") {
  const auto net = make_net();
  Rig rig{.after = {[&](etude::Run&) { net->second = net->replace_module("second", torch::nn::Linear(8, 1)); }}};
  CHECK_THAT(error_of([&] { rig.fit(net, {}, make_batches({2})); }),
             ContainsSubstring("'second.weight' has been replaced"));

  const auto bypassed = make_net();
  bypassed->second->weight = bypassed->first->bias.view({1, 8});
  Rig plain;
  plain.fit(bypassed, {.max_epoch = 3}, make_batches({2}));
  REQUIRE(plain.log.notices.size() == 1);
  CHECK_THAT(plain.log.text(),
             ContainsSubstring("warning: ") && ContainsSubstring("no gradient in this epoch: second.weight."));
}

TEST_CASE("a parameter that has been used may miss a few updates without a warning, as under layer drop") {
  for (const std::int64_t epochs : {4, 30}) {
    const auto net = make_net();
    Rig rig{.after = {[&](etude::Run&) { net->second->weight = torch::ones({1, 8}); }}};
    rig.fit(net, {.max_epoch = epochs}, make_batches({2}));
    CHECK(rig.log.notices.size() == (epochs == 4 ? 0 : 1));
  }
}

/// It has no state. Each epoch starts with a weight halved and frozen, which its first update thaws.
struct HalveInEpochHook {
  bool at_fit_begin = false;

  static Tensor weight_of(const etude::Run& run) { return run.module().parameters().front().second; }
  void on_fit_begin(const etude::Run& run) const {
    if (at_fit_begin) {
      weight_of(run).detach().mul_(0.5);
    }
  }
  static void on_epoch_begin(const etude::Run& run) {
    weight_of(run).requires_grad_(false).detach().mul_(0.5);
    run.module().buffers().front().second.mul_(0.5);
  }
  static void on_update_end(const etude::Run& run) { weight_of(run).requires_grad_(true); }
};

TEST_CASE("a resume does not repeat what on_epoch_begin did to the model, and warns of what on_fit_begin does") {
  const TempDir dir;
  Recorder log;
  const auto train = [&](const std::string& folder, std::int64_t updates, bool at_fit_begin = false) {
    const auto net = make_net({.batch_norm = true});
    etude::Trainer{net,
                   etude::Sgd{{.lr = 0.1}},
                   etude::ConstantLr{},
                   on_cpu(),
                   etude::CheckpointPolicy{{.dir = dir / folder}},
                   HalveInEpochHook{at_fit_begin},
                   std::ref(log)}
        .fit(make_batches({3, 4, 2, 5, 3}), {.max_update = updates});
    return snapshot(net);
  };
  train("broken", 3);
  CHECK(gap(train("broken", 8), train("unbroken", 8)) == 0);
  train("fresh", 1, /*at_fit_begin=*/true);
  CHECK_THAT(log.text(), !ContainsSubstring("on_fit_begin"));
  train("broken", 9, /*at_fit_begin=*/true);
  CHECK_THAT(log.text(), ContainsSubstring("warning: a callback's on_fit_begin has edited 'first.weight'"));
}

struct TiedHead : torch::nn::Module {
  explicit TiedHead(const Tensor& shared) : weight(register_parameter("weight", shared)) {}
  Tensor weight;
};

struct Tied : torch::nn::Module {
  std::shared_ptr<TiedHead> emb = register_module("emb", std::make_shared<TiedHead>(torch::zeros({1})));
  std::shared_ptr<TiedHead> head = register_module("head", std::make_shared<TiedHead>(emb->weight));
  etude::StepOutput forward(const Reading& /*batch*/) const { return {head->weight.sum()}; }
};

TEST_CASE("a tied weight takes no two values from a file, and options know it by each of its names") {
  const TempDir dir;
  const auto model = std::make_shared<Tied>();
  etude::save_pt(dir / "untied.pt", {{"emb.weight", torch::ones({1})}, {"head.weight", torch::full({1}, 2.0)}});
  CHECK_THAT(refusal_of([&] { etude::load_pretrained(model, {.path = dir / "untied.pt"}); }),
             ContainsSubstring("different values for emb.weight and head.weight"));
  CHECK(model->emb->weight.item<double>() == 0);
  etude::load_pretrained(model, {.path = dir / "untied.pt", .file_excludes = {"head"}});
  CHECK_THAT(refusal_of([&] { etude::load_pretrained(model, {.path = dir / "untied.pt", .excludes = {"head"}}); }),
             ContainsSubstring("nothing in"));
  const etude::Sgd grouped{{.lr = 1, .groups = {{.match = {"head"}, .lr = 0.25}}}};
  Rig{.optimizer = grouped}.fit(model, {.max_epoch = 1}, std::vector<Reading>(1));
  Rig{.optimizer = etude::Optimizers{etude::OptimizerFor{{"head"}, grouped}}}.fit(model, {.max_epoch = 1},
                                                                                  std::vector<Reading>(1));
  CHECK(model->emb->weight.item<double>() == 0.5);
}

/// Each update adds 1 to the weights that are trainable, and to the buffer.
struct Climber : torch::nn::Module {
  Tensor head = register_parameter("head", torch::zeros({1}));
  Tensor encoder = register_parameter("encoder", torch::zeros({1}), /*requires_grad=*/false);
  Tensor count = register_buffer("count", torch::tensor({0.0F, -INFINITY}));

  etude::StepOutput forward(const Reading& reading) const {
    count.add_(1);
    return {-(head + encoder).sum() * reading.grad};
  }

  etude::StepOutput validation_step(const Reading& /*batch*/) const {
    throw std::runtime_error(c10::str("validating at ", head.item<double>()));
  }
};

TEST_CASE("the running average takes in thawed weights, edits and buffers, whenever the steps are read", "[device]") {
  const torch::Device device = each_device();
  const bool queued = GENERATE(false, true);
  const std::int64_t log_interval = GENERATE(0, 1);
  const etude::detail::ScopedValue on_a_gpu(etude::detail::cpu_is_asynchronous, queued);
  std::vector<Reading> data(5);
  data[1].grad = kNan;
  const auto model = std::make_shared<Climber>();
  Rig{.optimizer = etude::Sgd{{.lr = 1}}, .device = device, .after = {[&](etude::Run& run) {
                                                              model->head.detach().clamp_max_(2);
                                                              model->encoder.requires_grad_(run.progress().batches >=
                                                                                            3);
                                                            }}}
      .fit(model,
           {.max_epoch = 1, .log_interval = log_interval, .running_average = {.ema_decay = 0.5, .buffers = true}},
           data);
  CHECK(model->head.item<double>() == 1.875);    // of 1, 2, 2, 2
  CHECK(model->encoder.item<double>() == 1.25);  // of 0, 0, 1, 2
  CHECK(model->count.cpu().equal(torch::tensor({3.125F, -INFINITY})));
}

TEST_CASE("when validation throws, the raw weights come back") {
  const auto model = std::make_shared<Climber>();
  const std::vector<Reading> data(2);
  CHECK(error_of<std::runtime_error>([&] {
          Rig{.optimizer = etude::Sgd{{.lr = 1}}}.fit(model, {.running_average = {.ema_decay = 0.5}}, data, data);
        }) == "validating at 1.5");
  CHECK(model->head.item<double>() == 2);
}

TEST_CASE("averaged buffers are exported, and resume exactly on two ranks", "[ranks]") {
  const TempDir dir;
  const auto results = etude::testing::run_on_ranks(2, [&](const etude::World& world) {
    json means;
    for (const auto& [folder, stop] : {std::pair{"unbroken", -1}, {"broken", 3}, {"broken", -1}, {"raw", -1}}) {
      SavingRig rig = Rank{world, json::object(), dir.path()}.rig("zero2", json::object(), folder);
      rig.after = preempt_at(stop);
      const auto net = make_net({.batch_norm = true});
      rig.fit(net, {.max_epoch = 2, .running_average = {.ema_decay = 0.5, .buffers = folder != std::string("raw")}},
              noisy_loader(12), noisy_loader(3));
      means[folder] = listed({{"", net->norm->running_mean}});
    }
    return means;
  });
  check_same_run(dir / "broken", dir / "unbroken");
  CHECK(results[0] == results[1]);
  CHECK(results[0]["unbroken"] ==
        listed({{"", etude::WeightsFile(dir / "unbroken/model.pt").read("norm.running_mean")}}));
  CHECK(distance(results[0]["unbroken"], results[0]["raw"]) > 1e-4);
}

struct KeepsNormFrozen : Net {
  KeepsNormFrozen() : Net({.batch_norm = true}) {}
  void train(bool on) override {
    Net::train(on);
    norm->eval();
  }
};

TEST_CASE("a module's own train() is called from the start, and what it leaves in evaluation mode is told") {
  const auto net = std::make_shared<KeepsNormFrozen>();
  Rig rig;
  rig.fit(std::shared_ptr<Net>(net), {.max_epoch = 2}, make_batches({3, 4}), make_batches({3}));
  CHECK(net->norm->num_batches_tracked.item<int>() == 0);
  CHECK_THAT(rig.log.text(), ContainsSubstring("trained in evaluation mode") && ContainsSubstring(": norm\n"));
}

TEST_CASE("a part that a callback has put in evaluation mode stays there after a resume") {
  const TempDir dir;
  for (const auto& [folder, stop] : {std::pair{"unbroken", -1}, {"broken", 3}, {"broken", 5}, {"broken", -1}}) {
    const auto net = make_net({.batch_norm = true});
    SavingRig rig{.saving = {.dir = dir / folder}};
    rig.after = {[&, preempt = preempt_at(stop)](etude::Run& run) {
      if (run.updates() == 2) {
        net->norm->eval();
      }
      preempt.action(run);
    }};
    rig.fit(net, {.max_epoch = 2}, noisy_loader(12), noisy_loader(3));
    if (stop == 5) {
      CHECK_THAT(rig.log.text(), ContainsSubstring("the run had put in evaluation mode") && ContainsSubstring("norm"));
    }
    CHECK(net->norm->num_batches_tracked.item<int>() == 2);
  }
  check_same_run(dir / "broken", dir / "unbroken");
}

struct ClampsAtEpochEnd {
  static void on_epoch_end(etude::Run& run) { run.module().parameters().front().second.detach().clamp_(-0.1, 0.1); }
};

TEST_CASE("an edit between a validation and its save gets one warning") {
  const TempDir dir;
  Recorder log;
  etude::Trainer{make_net(),   etude::Sgd{{.lr = 0.1}}, etude::ConstantLr{},
                 on_cpu(),     ClampsAtEpochEnd{},      etude::CheckpointPolicy{{.dir = dir.path()}},
                 std::ref(log)}
      .fit(make_batches({3}), make_batches({3}), {.max_epoch = 2});
  CHECK_THAT(log.text(), ContainsSubstring("warning: a callback has edited 'first.weight' between a validation and"));
  CHECK(log.text().find("between a validation") == log.text().rfind("between a validation"));
}

TEST_CASE("a buffer that is not persistent is neither saved nor asked for, also if an older checkpoint has it") {
  const TempDir dir;
  const auto with_table = [](bool persistent) {
    auto net = make_net();
    net->register_buffer("table", persistent ? torch::ones({3}) : etude::non_persistent(torch::zeros({5})));
    return net;
  };
  SavingRig{.saving = {.dir = dir.path()}}.fit(with_table(true), {.max_epoch = 1}, make_batches({2}));
  const auto net = with_table(false);
  SavingRig rig{.saving = {.dir = dir.path()}};
  CHECK(rig.fit(net, {.max_epoch = 2}, make_batches({2})).updates == 2);
  CHECK(rig.warnings().empty());
  CHECK(net->named_buffers()["table"].equal(torch::zeros({5})));
  CHECK(weights_in(dir / "model.pt").size() == 4);
  CHECK(etude::load_pretrained(net, {.path = dir / "model.pt", .strict = true}).loaded.size() == 4);
}

/// Its gradient has other last bits once TorchScript has optimised it, and it assigns to its buffer.
torch::jit::Module scripted_chain() {
  torch::jit::Module script("Chain");
  script.register_parameter("w", torch::linspace(-1, 1, 4).requires_grad_(), /*is_buffer=*/false);
  script.register_buffer("last", torch::zeros({3, 4}));
  script.define(R"(def forward(self, x):
  self.last = x
  h = torch.tanh(x * self.w) * torch.sigmoid(x + self.w) / (self.w * self.w + 3)
  return (torch.softmax(torch.exp(h) * h - self.w, -1) * h).square().sum()
)");
  return script;
}

TEST_CASE("a TorchScript model resumes exactly, and a skipped update leaves no trace in a buffer that it assigns") {
  std::vector<Tensor> batches = torch::randn({12, 3, 4}, etude::Rng(1).generator()).unbind();
  batches.back().fill_(kNan);
  const TempDir dir;
  const auto train = [&](const std::string& run, std::int64_t updates) {
    const torch::jit::Module script = scripted_chain();
    const auto step = [](torch::jit::Module& module, const Tensor& x) {
      return etude::StepOutput{module({x}).toTensor()};
    };
    etude::Trainer{etude::with_loss(script, step), etude::Sgd{{.lr = 1}}, etude::ConstantLr{}, on_cpu(),
                   etude::CheckpointPolicy{{.dir = dir / run}}}
        .fit(batches, {.max_epoch = 1, .max_update = updates});
    return snapshot(script);
  };
  for (std::int64_t updates = 1; updates < 11; ++updates) {
    train("broken", updates);
  }
  const etude::NamedTensors unbroken = train("unbroken", 0);
  CHECK(gap(train("broken", 0), unbroken) == 0);
  CHECK(unbroken.at(1).second.equal(batches[10]));
  CHECK(batches.back().isnan().all().item<bool>());
}

}  // namespace
}  // namespace testing
