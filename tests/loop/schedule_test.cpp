// When things happen: limits, validation, early stopping, callbacks and schedulers' cadence.
#include "support/saving.hpp"

namespace testing {
namespace {

std::vector<std::int64_t> updates_of(const std::vector<etude::Report>& reports) {
  std::vector<std::int64_t> updates(reports.size());
  std::ranges::transform(reports, updates.begin(), &etude::Report::updates);
  return updates;
}

TEST_CASE("intervals count applied updates, and an epoch's end is validated once") {
  std::vector<Reading> data(7);
  data[2].grad = kNan;
  Rig rig;
  rig.fit(std::make_shared<Dial>(), {.max_epoch = 2, .validate_interval = 2, .log_interval = 5}, data, data);
  CHECK(updates_of(rig.log.of(etude::Span::valid)) == std::vector<std::int64_t>{2, 4, 6, 8, 10, 12});
  CHECK(updates_of(rig.log.of(etude::Span::train)) == std::vector<std::int64_t>{5, 10});
  CHECK(updates_of(rig.log.of(etude::Span::epoch)) == std::vector<std::int64_t>{6, 12});
  CHECK(rig.log.reports.back().epoch == 2);
}

TEST_CASE("max_update stops exactly there, and the last weights are validated once") {
  std::vector<Reading> data(5);
  data[1].grad = kNan;
  const std::int64_t limit = GENERATE(1, 2, 4, 6);
  const auto dial = std::make_shared<Dial>();
  Rig rig;
  const etude::Summary summary = rig.fit(dial, {.max_update = limit, .validate_interval = 2}, data, data);
  CHECK(summary.status == etude::Status::finished);
  CHECK(summary.updates == limit);
  CHECK(summary.epochs == limit / 4);
  CHECK(dial->value() == Approx(-0.1 * static_cast<double>(limit)));
  CHECK(std::ranges::count(updates_of(rig.log.of(etude::Span::valid)), limit) == 1);
}

/// Trains until stopped, while validation reports `scores` in turn.
etude::Summary stop_on(const std::vector<double>& scores, const etude::EarlyStopping& rule, std::int64_t interval = 0) {
  const auto net = make_net();
  net->tamper = [&, next = std::size_t{0}, module = net.get()](const Batch&, etude::StepOutput& output) mutable {
    if (!module->is_training()) {
      output.stats["acc_rich"] = scores.at(next++);
    }
  };
  return Rig{}.fit(net, {.max_epoch = std::ssize(scores), .validate_interval = interval, .early_stopping = rule},
                   make_batches({2, 2, 2}), make_batches({2}));
}

TEST_CASE("early stopping follows any metric in either direction") {
  const std::vector<double> scores{0, 0.5, 0.5, 0.51, kNan, 0.4, 0.9, 0.9};
  const etude::EarlyStopping rule{.patience = 2, .metric = "acc_rich", .better = etude::Better::higher};
  CHECK(stop_on(scores, rule).status == etude::Status::early_stopped);
  CHECK(stop_on(scores, rule).epochs == 6);
  CHECK(stop_on(scores, rule, 1).updates == 6);
  CHECK(stop_on(scores, {.patience = 2, .metric = "acc_rich"}).epochs == 3);
  CHECK(stop_on(scores, {2, "acc_rich", etude::Better::higher, 0.1}).epochs == 4);
  CHECK(stop_on(scores, {3, "acc_rich", etude::Better::higher}).status == etude::Status::finished);
}

TEST_CASE("early stopping that cannot work is refused") {
  CHECK_THAT(refusal_of([] { stop_on({1, 1}, {.patience = 1, .metric = "acc"}); }),
             ContainsSubstring("'acc'") && ContainsSubstring("acc_rich"));
  CHECK_THAT(refusal_of([] { Rig{}.fit(make_net(), {.early_stopping = {.patience = 1}}, make_batches({2})); }),
             ContainsSubstring("needs validation data"));
}

struct Diary final {
  std::string text;
  void on_fit_begin(etude::Run& /*run*/) { text += "<fit "; }
  void on_epoch_begin(const etude::Run& run) { text += "<e" + std::to_string(run.epoch()) + " "; }
  void on_update_begin(auto& /*run*/) { text += "("; }
  void on_update_end(etude::Run& run) { text += std::to_string(run.updates()) + ") "; }
  void on_validation_begin(etude::Run& /*run*/) { text += "<v"; }
  void on_validation_end(etude::Run& run) { text += std::to_string(run.validation().value().utterances) + "> "; }
  void on_epoch_end(etude::Run& run) { text += "e" + std::to_string(run.epoch()) + "> "; }
  void on_fit_end(etude::Run& run) { text += to_string(run.summary().status) + ">"; }
};

TEST_CASE("callbacks hear of each stage, and one can stop the run") {
  const std::vector<Reading> data(2);
  etude::Trainer trainer{std::make_shared<Dial>(), etude::Sgd{}, etude::ConstantLr{}, Diary{}, on_cpu(), AfterUpdate{}};
  trainer.fit(data, data, {.max_epoch = 2});
  CHECK(std::exchange(trainer.policy<Diary>().text, "") == "<fit <e1 (1) (2) <v2> e1> <e2 (3) (4) <v2> e2> finished>");

  trainer.policy<AfterUpdate>().action = [](etude::Run& run) {
    if (run.every(3)) {
      run.request_stop();
    }
  };
  CHECK(trainer.fit(data, data).updates == 3);
  CHECK(trainer.policy<Diary>().text == "<fit <e1 (1) (2) <v2> e1> <e2 (3) early_stopped>");
}

TEST_CASE("a step's outcome is read one update late, unless something depends on it") {
  std::vector<std::int64_t> known;
  Rig rig{.after = {[&](etude::Run& run) { known.push_back(run.progress().updates); }}};
  rig.fit(std::make_shared<Dial>(), {.max_update = 7, .log_interval = 4}, std::vector<Reading>(10));
  CHECK(known == std::vector<std::int64_t>{0, 1, 2, 4, 4, 5, 7});
}

struct HalveEachEpoch {
  static etude::Cadence cadence() { return etude::Cadence::epoch; }
  static double rate(double base, std::int64_t epoch) { return base * std::pow(0.5, epoch - 1); }
};

struct FollowLoss {
  double factor = 1;
  static etude::Cadence cadence() { return etude::Cadence::metric; }
  static std::string metric() { return "loss"; }
  void observe(double loss) { factor *= loss; }
  double rate(double base, std::int64_t /*epoch*/) const { return base * factor; }
};

TEST_CASE("a scheduler can move by epoch, or on a metric") {
  const std::vector<Reading> data(2, {.loss = 0.5});
  const auto dial = std::make_shared<Dial>();
  Rig rig{.scheduler = GENERATE(true, false) ? etude::AnyScheduler(HalveEachEpoch{}) : FollowLoss{}};
  rig.fit(dial, {.max_epoch = 3, .validate_interval = 1}, data, data);
  CHECK(dial->value() == Approx(-2 * (0.1 + 0.05 + 0.025)));
  CHECK_THAT(refusal_of([&] { Rig{.scheduler = FollowLoss{}}.fit(dial, {}, data); }), ContainsSubstring("validation"));
}

/// A user's scheduler that notes each of its optional hooks.
struct NotingScheduler {
  std::string calls{};
  static etude::Cadence cadence() { return etude::Cadence::metric; }
  static double rate(double base, std::int64_t /*epoch*/) { return base; }
  static std::string metric() { return "loss"; }
  static std::optional<std::int64_t> last_step() { return 1; }
  void restart() { calls += "restart "; }
  void observe(double /*loss*/) { calls += "observe "; }
  void forget_scores() { calls += "forget "; }
};

TEST_CASE("a user's scheduler is restarted, forgets its scores with the validation data, and tells its last step") {
  const TempDir dir;
  NotingScheduler scheduler;
  const auto train = [&](std::int64_t max_epoch, std::size_t valid_batches) {
    SavingRig rig{.saving = {.dir = dir / "run", .allow_changed_data = true}, .scheduler = std::ref(scheduler)};
    rig.fit(std::make_shared<Dial>(), {.max_epoch = max_epoch}, std::vector<Reading>(2),
            std::vector<Reading>(valid_batches));
    return rig.warnings();
  };
  CHECK_THAT(train(1, 1), !ContainsSubstring("the schedule ends"));
  CHECK_THAT(train(2, 2), ContainsSubstring("the schedule ends at epoch 1") && !ContainsSubstring("has watched"));
  CHECK(scheduler.calls == "restart observe restart forget observe ");
}

/// A user's list of schedulers, one for each optimizer.
struct SchedulerPair {
  etude::AnyScheduler first = etude::ConstantLr{};
  etude::AnyScheduler second = HalveEachEpoch{};
  static etude::Cadence cadence() { return etude::Cadence::update; }
  static double rate(double base, std::int64_t /*step*/) { return base; }
  std::vector<etude::AnyScheduler*> members() { return {&first, &second}; }
};

TEST_CASE("a user's scheduler can give each optimizer a schedule of its own") {
  Rig rig{.optimizer = etude::Optimizers{etude::OptimizerFor{{"first"}, etude::Sgd{}},
                                         etude::OptimizerFor{{"second"}, etude::Sgd{}}},
          .scheduler = SchedulerPair{}};
  CHECK(rig.fit(make_net(), {.max_epoch = 2}, make_batches({2})).train.rates == std::vector{0.1, 0.05});
}

}  // namespace
}  // namespace testing
