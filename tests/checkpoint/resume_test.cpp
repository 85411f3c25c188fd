// A resumed run equals an unbroken one, or is refused.
#include "etude/checkpoint/detail/write_files.hpp"
#include "support/child.hpp"
#include "support/ctc.hpp"
#include "support/saving.hpp"

namespace testing {
namespace {

TEST_CASE("a run that is stopped at random updates equals an unbroken one, log and all") {
  const std::uint64_t seed = GENERATE(1, 2, 3, 4, 5, 6);
  etude::Rng rng(seed);
  const etude::FitOptions options{.max_epoch = 3,
                                  .accum_grad = rng.integer(1, 4),
                                  .seed = seed,
                                  .validate_interval = rng.integer(0, 3),
                                  .log_interval = rng.integer(1, 4),
                                  .running_average = {.ema_decay = seed % 3 == 0 ? 0.8 : 0}};
  const std::int64_t utterances = 3 * rng.integer(7, 11);
  const TempDir dir;
  const auto train = [&](const std::string& run, std::int64_t stop, Counter& counter) {
    const auto net = make_net({.batch_norm = true, .dropout = 0.3});
    net->tamper = [&](const Batch& batch, etude::StepOutput& output) {
      output.stats["mean"] = batch.x.mean();
      output.loss = batch.keys[0] == "u5" && net->is_training() ? output.loss * kNan : output.loss;
    };
    SavingRig rig{.saving = {.dir = dir / run}, .after = preempt_at(stop)};
    rig.amp = {.dtype = seed % 2 == 0 ? torch::kHalf : torch::kFloat,
               .scaler = {.init_scale = 64, .growth_interval = 3}};
    const etude::Summary summary = rig.fit(net, options, noisy_loader(utterances, 3, 2), noisy_loader(5));
    net->tamper = {};
    counter = rig.counter;
    return summary;
  };
  Counter unbroken;
  Counter broken;
  train("unbroken", -1, unbroken);
  int restarts = 0;
  for (etude::Summary last{.status = etude::Status::preempted}; last.status == etude::Status::preempted; ++restarts) {
    last = train("broken", last.updates + rng.integer(1, 3), broken);
  }
  CHECK(restarts >= 2);
  check_same_run(dir / "broken", dir / "unbroken");
  CHECK(broken.epochs_begun == 3);
  CHECK(broken.lowest == kInf);
  CHECK(broken.sum.equal(unbroken.sum));
}

TEST_CASE("raising max_update or max_epoch continues a finished run, and the same limit does nothing") {
  const TempDir dir;
  const auto train = [&](const std::string& run, std::int64_t max_epoch, std::int64_t max_update) {
    const auto model = make_ctc();
    const etude::Summary summary = SavingRig{.saving = {.dir = dir / run}}.fit(
        model, {.max_epoch = max_epoch, .accum_grad = 2, .max_update = max_update}, speech_loader(14, 2),
        speech_loader(4));
    CHECK(summary.status == etude::Status::finished);
    CHECK(gap(by_name(snapshot(model)), weights_in(dir / run / "model.pt")) == 0);
    return summary.utterances;
  };
  train("broken", 3, 1);
  train("broken", 3, 2);
  CHECK(train("broken", 2, 0) == 28);
  const std::string log = read_file(dir / "broken/metrics.jsonl");
  const std::vector<std::int64_t> saved = saved_updates(dir / "broken");
  fs::remove(dir / "broken/model.pt");
  CHECK(train("broken", 2, 0) == 28);
  CHECK(read_file(dir / "broken/metrics.jsonl") == log);
  CHECK(saved_updates(dir / "broken") == saved);
  CHECK(train("broken", 3, 0) == train("unbroken", 3, 0));
  CHECK(read_file(dir / "broken/metrics.jsonl").starts_with(log));
  CHECK(gap(weights_in(dir / "broken/model.pt"), weights_in(dir / "unbroken/model.pt")) == 0);
}

TEST_CASE("the warm-up's rates are the same after resuming at update 57") {
  const TempDir dir;
  std::map<std::int64_t, double> rates;
  for (const std::int64_t limit : {57, 400}) {
    SavingRig{.saving = {.dir = dir.path()},
              .optimizer = etude::Sgd{{.lr = 1e-3}},
              .scheduler = etude::WarmupLr{{.warmup_steps = 100}},
              .after = {[&](etude::Run& run) { CHECK(rates.emplace(run.updates(), run.rate()).second); }}}
        .fit(std::make_shared<Dial>(), {.max_update = limit}, std::vector<Reading>(500));
  }
  CHECK(rates.at(1) == Approx(1e-5));
  CHECK(rates.at(58) == Approx(5.8e-4));
  CHECK(rates.at(100) == Approx(1e-3));
  CHECK(rates.at(400) == Approx(5e-4));
}

/// Two weights of one shape, registered in either order.
struct Twins : torch::nn::Module {
  explicit Twins(bool swapped) {
    for (const char* name : {swapped ? "b" : "a", swapped ? "a" : "b"}) {
      register_parameter(name, torch::ones({2}));
    }
  }
  etude::StepOutput forward(const Reading& /*batch*/) const {
    return {(named_parameters()["a"].square() + 5 * named_parameters()["b"].pow(3)).sum()};
  }
};

etude::Summary train_twins(const fs::path& dir, bool swapped, etude::AnyOptimizer optimizer, std::int64_t updates) {
  return SavingRig{.saving = {.dir = dir}, .optimizer = std::move(optimizer), .scheduler = etude::ConstantLr{}}.fit(
      std::make_shared<Twins>(swapped), {.max_update = updates}, std::vector<Reading>(9));
}

const ChildProgram kSwappedTwins("swapped twins", [](const nlohmann::json& dir) {
  return train_twins(dir, true, etude::Adam{{.lr = 1e-3, .groups = {{.match = {"b"}, .lr = 1e-4}}}}, 6).train.rates;
});

TEST_CASE("in a new process, moments follow their parameters' names") {
  const TempDir dir;
  const etude::AdamOptions two_groups{.lr = 1e-3, .groups = {{.match = {"b"}, .lr = 1e-4}}};
  train_twins(dir / "unbroken", false, etude::Adam{two_groups}, 6);
  train_twins(dir / "broken", false, etude::Adam{two_groups}, 3);
  CHECK(kSwappedTwins.run(dir / "broken")["result"] == nlohmann::json{1e-3, 1e-4});
  CHECK(gap(weights_in(dir / "broken/model.pt"), weights_in(dir / "unbroken/model.pt")) == 0);
}

struct OwnAdam : torch::optim::Adam {
  using Adam::Adam;
};

TEST_CASE("LibTorch's own optimizers resume by name, and others through their save and load") {
  using namespace torch::optim;
  const auto check = [](const std::function<etude::AnyOptimizer()>& make, bool swapped) {
    const TempDir dir;
    train_twins(dir / "unbroken", false, make(), 6);
    train_twins(dir / "broken", false, make(), 3);
    train_twins(dir / "broken", swapped, make(), 6);
    CHECK(gap(weights_in(dir / "broken/model.pt"), weights_in(dir / "unbroken/model.pt")) == 0);
  };
  check([] { return etude::stock<SGD>(SGDOptions(0.01).momentum(0.9)); }, true);
  check([] { return etude::stock<AdamW>(AdamWOptions(0.1).amsgrad(true)); }, true);
  check([] { return etude::stock<RMSprop>(RMSpropOptions().momentum(0.5).centered(true)); }, true);
  check([] { return etude::stock<Adagrad>(AdagradOptions().lr_decay(0.1)); }, true);
  check([] { return etude::stock<OwnAdam>(AdamOptions(0.1)); }, false);
  CHECK_THAT(refusal_of([&] { check([] { return etude::stock<OwnAdam>(AdamOptions(0.1)); }, true); }),
             ContainsSubstring("by position"));
}

TEST_CASE("a changed model, optimizer, data set or batch setting is refused by name, and changes nothing") {
  const TempDir dir;
  const etude::CheckpointOptions saving{.dir = dir.path()};
  SavingRig{.saving = saving}.fit(make_net(), {.max_update = 4}, noisy_loader(18));
  const std::string log = read_file(dir / "metrics.jsonl");
  const auto refusal = [&](SavingRig rig, const NetOptions& shape, const etude::FitOptions& options, auto data) {
    const auto net = make_net(shape);
    std::string message = refusal_of([&] { rig.fit(net, options, data); });
    CHECK(gap(snapshot(net), snapshot(make_net(shape))) == 0);
    CHECK_THAT(message, ContainsSubstring("init_param"));
    return message;
  };
  CHECK_THAT(refusal({saving}, {.batch_norm = true}, {}, noisy_loader(18)),
             ContainsSubstring("'norm.bias' was absent and is Float[8]"));
  CHECK_THAT(refusal({saving, etude::Sgd{}}, {}, {}, noisy_loader(18)),
             ContainsSubstring("was \"AdamW\" and is \"Sgd\""));
  CHECK_THAT(refusal({saving}, {}, {}, noisy_loader(19)), ContainsSubstring("the training data's utterances was 18"));
  CHECK_THAT(refusal({saving}, {}, {}, noisy_loader(18, 2)), ContainsSubstring("batch_size was 3 and is 2"));
  CHECK_THAT(refusal({saving}, {}, {.accum_grad = 2}, noisy_loader(18)),
             ContainsSubstring("accum_grad was 1 and is 2"));
  CHECK_THAT(refusal({saving}, {}, {.seed = 9}, noisy_loader(18)), ContainsSubstring("the seed was 0 and is 9"));
  CHECK(read_file(dir / "metrics.jsonl") == log);

  SavingRig allowed{.saving = {.dir = dir.path(), .allow_changed_data = true}};
  CHECK(allowed.fit(make_net(), {.max_epoch = 1, .grad_clip = 1}, noisy_loader(18, 2)).updates == 4 + 9);
  CHECK_THAT(allowed.warnings(),
             ContainsSubstring("batch_size was 3") && ContainsSubstring("grad_clip was 10 and is 1"));

  SavingRig{.saving = {.dir = dir / "vector"}}.fit(make_net(), {.max_update = 1}, make_batches({2, 3}));
  CHECK_THAT(refusal({{.dir = dir / "vector"}}, {}, {}, make_batches({3, 2})),
             ContainsSubstring("data's batches was 2"));
}

TEST_CASE("early stopping counts on across a resume, saves its last epoch, and stays stopped") {
  const TempDir dir;
  const auto train = [&](std::int64_t stop, std::int64_t patience) {
    return SavingRig{.saving = {.dir = dir.path(), .keep_best = 0}, .after = preempt_at(stop)}.fit(
        std::make_shared<Dial>(), {.early_stopping = {.patience = patience}}, std::vector<Reading>(2),
        std::vector<Reading>(1));
  };
  CHECK(train(5, 3).status == etude::Status::preempted);
  CHECK(train(-1, 3).epochs == 4);
  CHECK(saved_updates(dir.path()) == std::vector<std::int64_t>{6, 8});
  CHECK(train(-1, 3).status == etude::Status::early_stopped);
  CHECK(train(-1, 3).updates == 8);
  CHECK(train(-1, 5).epochs == 6);
}

TEST_CASE("a named checkpoint is resumed once, and what came after it is set aside") {
  const TempDir dir;
  const auto train = [&](const std::string& run, const fs::path& from, std::int64_t max_epoch) {
    std::int64_t first = 0;
    SavingRig{.saving = {.dir = dir / run, .keep_latest = 9, .resume_from = from},
              .after = {[&](etude::Run& now) { first = first > 0 ? first : now.updates(); }}}
        .fit(make_net({.dropout = 0.3}), {.max_epoch = max_epoch}, noisy_loader(6), noisy_loader(3));
    return first;
  };
  train("a", "", 4);
  train("unbroken", "", 4);
  CHECK(train("b", dir / "a/checkpoints/000001-update-2", 4) == 3);
  CHECK(gap(weights_in(dir / "b/model.pt"), weights_in(dir / "a/model.pt")) == 0);
  CHECK(train("a", "000002-update-4", 3) == 5);
  CHECK(fs::exists(dir / "a/checkpoints/000004-update-8.set-aside/manifest.json"));
  CHECK(train("a", "000002-update-4", 4) == 7);
  CHECK(gap(weights_in(dir / "a/model.pt"), weights_in(dir / "unbroken/model.pt")) == 0);
  CHECK_THAT(refusal_of([&] { train("a", dir / "a/model.pt", 4); }), ContainsSubstring("no checkpoint to resume from"));
}

TEST_CASE("starting afresh sets an earlier run's files aside") {
  const TempDir dir;
  dir.write("model.pt", "another trainer's checkpoint");
  SavingRig{.saving = {.dir = dir.path()}}.fit(make_net(), {.max_update = 3}, noisy_loader(18));
  CHECK(read_file(dir / "model.pt.1") == "another trainer's checkpoint");
  SavingRig afresh{.saving = {.dir = dir.path(), .resume = false}};
  CHECK(afresh.fit(make_net(), {.max_update = 1}, noisy_loader(18)).utterances == 3);
  CHECK_THAT(afresh.warnings(), ContainsSubstring("000001-update-3.set-aside, model.pt.2"));
  CHECK(saved_updates(dir.path()) == std::vector<std::int64_t>{1});
}

/// Tied weights, a buffer that grows, and a setting that a callback changes each epoch.
struct Odd : torch::nn::Module {
  Tensor a = register_parameter("a", torch::ones({2}));
  Tensor b = register_parameter("b", a);
  Tensor table = register_buffer("table", torch::ones({1}));
  double gain = 0;

  etude::StepOutput forward(const Reading& /*batch*/) const {
    table.set_data(torch::cat({table, table.sum().view({1})}));
    return {(a * b).sum() * table.sum().log() * gain};
  }
};

struct SetGain {
  std::shared_ptr<Odd> model;
  void on_epoch_begin(etude::Run& run) const { model->gain = static_cast<double>(run.epoch()); }
};

TEST_CASE("tied weights, a resized buffer and a callback without state all resume within an epoch") {
  const TempDir dir;
  const auto train = [&](const std::string& run, std::int64_t updates) {
    const auto model = std::make_shared<Odd>();
    etude::Trainer{model,    etude::Sgd{{.lr = 0.01}}, etude::ConstantLr{},
                   on_cpu(), SetGain{model},           etude::CheckpointPolicy{{.dir = dir / run}}}
        .fit(std::vector<Reading>(3), {.max_update = updates});
    return weights_in(dir / run / "model.pt");
  };
  train("broken", 4);
  CHECK(gap(train("broken", 6), train("unbroken", 6)) == 0);
  CHECK(etude::detail::names_of(train("broken", 6)) == std::vector<std::string>{"a", "b", "table"});
}

/// What made tests/checkpoint/fixtures/format-<n>, with `updates` at 7.
etude::Summary train_fixture(const fs::path& dir, std::int64_t updates, Counter& counter) {
  SavingRig rig{.saving = {.dir = dir, .keep_best = 2, .average_best = 2},
                .optimizer = etude::Sgd{{.momentum = 0.9, .groups = {{.match = {"*.bias"}, .lr = 0.05}}}},
                .after = preempt_at(updates)};
  const etude::Summary summary = rig.fit(make_net({.batch_norm = true}),
                                         {.max_epoch = 4,
                                          .accum_grad = 2,
                                          .log_interval = 2,
                                          .early_stopping = {.patience = 9},
                                          .running_average = {.ema_decay = 0.5, .buffers = false}},
                                         noisy_loader(18), noisy_loader(4));
  counter = rig.counter;
  if (!rig.warnings().empty()) {
    throw std::runtime_error(rig.warnings());
  }
  return summary;
}

const ChildProgram kMakeFixture("make fixture", [](const nlohmann::json& dir) {
  Counter counter;
  return train_fixture(dir, 7, counter).updates;
});

TEST_CASE("a stored run whose EMA left out the buffers goes on, and says that it averages them now") {
  const TempDir dir;
  fs::copy(ETUDE_SOURCE_DIR "/tests/checkpoint/fixtures/format-1", dir.path(), fs::copy_options::recursive);
  SavingRig rig{.saving = {.dir = dir.path()},
                .optimizer = etude::Sgd{{.momentum = 0.9, .groups = {{.match = {"*.bias"}, .lr = 0.05}}}}};
  const etude::FitOptions options{.max_epoch = 4, .accum_grad = 2, .running_average = {.ema_decay = 0.5}};
  CHECK(rig.fit(make_net({.batch_norm = true}), options, noisy_loader(18), noisy_loader(4)).updates == 12);
  CHECK_THAT(rig.log.text(), ContainsSubstring("after 7 updates") && ContainsSubstring("running_average.buffers"));
}

TEST_CASE("a checkpoint of every released format resumes, and a newer one is refused") {
  const int version = GENERATE(range(1, etude::detail::kCheckpointFormat + 1));
  const TempDir dir;
  fs::copy(ETUDE_SOURCE_DIR "/tests/checkpoint/fixtures/format-" + std::to_string(version), dir / "old",
           fs::copy_options::recursive);
  Counter old;
  Counter unbroken;
  CHECK(saved_updates(dir / "old").back() == 7);
  CHECK(train_fixture(dir / "old", -1, old).utterances == train_fixture(dir / "unbroken", -1, unbroken).utterances);
  for (const char* file : {"model.pt", "model.pt.best", "model.pt.avg2"}) {
    CHECK(gap(weights_in(dir / "old" / file), weights_in(dir / "unbroken" / file)) < 1e-5);
  }
  CHECK(old.sum.equal(unbroken.sum));
  CHECK(read_rows(dir / "old/metrics.jsonl").size() == read_rows(dir / "unbroken/metrics.jsonl").size());

  const fs::path newest = etude::inspect_checkpoints(dir / "old").back().path;
  std::ofstream(newest / "manifest.json") << nlohmann::json{{"format_version", etude::detail::kCheckpointFormat + 1}};
  CHECK_THAT(refusal_of([&] { train_fixture(dir / "old", -1, old); }), ContainsSubstring("use a newer etude"));
  CHECK(fs::exists(newest));
}

}  // namespace
}  // namespace testing
