// A setting means what it seems to, or the run says that it does not.
#include "support/saving.hpp"

namespace testing {
namespace {

TEST_CASE("a run starts by listing its groups, what is frozen, and where its schedule ends") {
  const auto net = make_net({.batch_norm = true});
  etude::freeze(net, {.freeze_param = {"norm"}});
  // The groups of docs/optimizers.md.
  Rig rig{.optimizer = etude::AdamW{{.lr = 2e-3,
                                     .groups = {{.match = {"first*.bias"}, .lr = 2e-4, .weight_decay = 0},
                                                {.match = {"first"}, .lr = 2e-4},
                                                {.match = {"*.bias"}, .weight_decay = 0}}}},
          .scheduler = etude::LinearLr{{.warmup_steps = 1, .total_steps = 7}}};
  rig.fit(net, {.max_epoch = 3, .accum_grad = 2}, make_batches({2, 2, 2}));
  CHECK(rig.log.plan ==
        "parameter group 0: lr 0.002, weight decay 0.01; 1 tensor, 8 values: second.weight\n"
        "parameter group 1: lr 0.0002, weight decay 0; 1 tensor, 8 values: first.bias\n"
        "parameter group 2: lr 0.0002, weight decay 0.01; 1 tensor, 32 values: first.weight\n"
        "parameter group 3: lr 0.002, weight decay 0; 1 tensor, 1 values: second.bias\n"
        "frozen: 2 tensors, 16 values: norm.weight, norm.bias\n"
        "the schedule ends at update 7, and the run at about update 6\n");
  CHECK(rig.log.notices.empty());
}

TEST_CASE("a run that goes on past its schedule's end says so, at its start and when the rate is 0") {
  const TempDir dir;
  const auto train = [&](std::int64_t epochs) {
    SavingRig rig{.saving = {.dir = dir.path()}, .scheduler = etude::LinearLr{{.warmup_steps = 1, .total_steps = 6}}};
    rig.fit(std::make_shared<Dial>(), {.max_epoch = epochs}, std::vector<Reading>(3));
    return rig.warnings();
  };
  CHECK(train(2).empty());
  CHECK_THAT(train(4), ContainsSubstring("the schedule ends at update 6, and the run at about update 12") &&
                           ContainsSubstring("the learning rate has been 0 since update 7"));
}

struct Halving {
  double factor = 1;

  static etude::Cadence cadence() { return etude::Cadence::metric; }
  static std::string metric() { return "loss"; }
  double rate(double base, std::int64_t /*step*/) const { return base * factor; }
  void observe(double /*score*/) { factor /= 2; }
  etude::State save_state() const { return {.values = {{"factor", factor}}}; }
  void load_state(const etude::State& state) { factor = state.values.at("factor"); }
};

TEST_CASE("each call to fit starts its schedule afresh, unless the scheduler has been replaced") {
  const std::vector<Reading> data(1);
  Rig rig{.optimizer = etude::Sgd{{.lr = 1}}, .scheduler = etude::PlateauLr{{.factor = 0.5, .patience = 0}}};
  etude::Trainer own{std::make_shared<Dial>(), etude::Sgd{{.lr = 1}}, Halving{}, on_cpu()};
  for (int call = 0; call < 2; ++call) {
    CHECK(rig.fit(std::make_shared<Dial>(), {.max_epoch = 4}, data, data).train.rates.front() == 0.25);
    CHECK(own.fit(data, data, {.max_epoch = 3}).train.rates.front() == 0.25);
  }
  own.scheduler() = Halving{8};
  CHECK(own.fit(data, data, {.max_epoch = 3}).train.rates.front() == 2);
}

TEST_CASE("under fp16, a first batch whose weight is unlike the others does not spoil the run") {
  const double first = GENERATE(1e-6, 1e9);
  CAPTURE(first);
  const auto net = make_net();
  std::int64_t batches = 0;
  net->tamper = [&](const Batch&, etude::StepOutput& output) { output.weight = batches++ == 0 ? first : 3; };
  double norm = 0;
  Rig rig{.amp = {torch::kHalf, {.init_scale = 16}},
          .after = {[&](etude::Run& run) { norm = run.last_update().grad_norm; }}};
  const Batch batch = make_batches({3})[0];
  CHECK(rig.fit(net, {.max_epoch = 1}, std::vector(14, batch)).skipped_updates <= 2);
  CHECK(norm > 0.01);
}

TEST_CASE("a run that has skipped all its updates says so") {
  Rig rig;
  CHECK_THAT(
      error_of([&] { rig.fit(std::make_shared<Dial>(), {.max_epoch = 1}, std::vector<Reading>{{.grad = kNan}}); }),
      ContainsSubstring("1 of its 1 updates were skipped"));
}

TEST_CASE("jittered lengths give a small corpus other batches in each epoch") {
  etude::Rng rng(1);
  std::vector<std::int64_t> lengths(900);
  std::ranges::generate(lengths, [&] { return rng.integer(1000, 50000); });
  const auto recurring = [&](double jitter) {
    const etude::BatchSampler sampler(lengths, {.batch_size = 18, .length_jitter = jitter});
    std::set<std::set<std::size_t>> distinct;
    for (const std::int64_t epoch : {0, 1}) {
      for (const etude::Indices& batch : sampler.batches(0, epoch)) {
        distinct.emplace(batch.begin(), batch.end());
      }
    }
    CHECK(sampler.plan().utterances == 900);
    CHECK(sampler.plan().padding() < 0.12);
    return 100 - std::ssize(distinct);
  };
  CHECK(recurring(0) > 40);
  CHECK(recurring(0.1) < 5);
}

TEST_CASE("a path in a config may start at the home folder") {
  const auto path_of = [](const char* text) {
    return etude::Section(etude::Config{{{"output_dir", text}}}).require<fs::path>("output_dir");
  };
  ::setenv("HOME", "/home/someone", /*overwrite=*/0);
  CHECK(path_of("~/no such folder") == fs::path(std::getenv("HOME")) / "no such folder");
  CHECK(path_of("a/~b") == "a/~b");
  CHECK_THAT(refusal_of([&] { path_of("~other/x"); }), ContainsSubstring("only ~/ is expanded"));
}

TEST_CASE("a numbered section is no slip, and chats have the limits of FunASR's reader for them") {
  const etude::TrainingConfig config(
      {nlohmann::json::parse(R"({"optim2_conf": {}, "dataset_conf": {"batch_size": 4, "index_ds": "OpenAIIndexDSJsonl",
                                 "max_source_length": 100, "max_token_length": 5, "min_source_length": 500}})")});
  etude::Manifest manifest{{{.key = "in", .source_len = 807, .target_len = 9}, {.key = "out", .source_len = 808}}};
  manifest.limit_lengths(config.data.limits);
  CHECK((manifest.size() == 1 && manifest[0].key == "in"));
  CHECK_THAT(config.notices().at(0).message, ContainsSubstring("dataset_conf.max_token_length"));
}

}  // namespace
}  // namespace testing
