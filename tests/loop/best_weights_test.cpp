// The choice of the best weights, in memory and in files, and the guard.
#include "etude/checkpoint/detail/history.hpp"
#include "etude/config/training_config.hpp"
#include "support/adapting.hpp"

namespace testing {
namespace {

using Source = etude::WeightsSource;

/// What one validation reports: the set "own"'s error rate and loss, and the set "general"'s error rate.
struct Marks {
  double cer = 0;
  double loss = 1;
  double general = 0;
};

/// A net whose validations give these marks in turn, and that notes the weights which each validation sees.
struct MarkedNet {
  explicit MarkedNet(std::vector<Marks> all, std::size_t first = 0) : marks(std::move(all)), next(first) {
    net->tamper = [this](const Batch& batch, etude::StepOutput& output) {
      if (net->is_training()) {
        return;
      }
      const Marks& now = marks.at(next);
      output.loss = torch::full({}, now.loss, torch::kDouble);
      output.stats["cer"] = batch.size() == 3 ? now.general : now.cer;
      if (batch.size() == 3) {
        seen[next++] = snapshot(net);
      }
    };
  }
  MarkedNet(const MarkedNet&) = delete;
  MarkedNet& operator=(const MarkedNet&) = delete;

  etude::Summary fit(ServiceRig& rig, const etude::FitOptions& options) const {
    return rig.fit(net, make_batches({4, 5}), two_sets(), options);
  }
  bool has_weights_of(std::size_t validation) const { return gap(snapshot(net), seen.at(validation)) == 0; }

  std::shared_ptr<Net> net = make_net({.batch_norm = true});
  std::vector<Marks> marks;
  std::size_t next;
  std::map<std::size_t, etude::NamedTensors> seen;
};

etude::FitOptions best_by_cer(std::int64_t epochs) {
  return {.max_epoch = epochs, .pretrained = true, .restore_best_weights = true, .ranking = {{"cer"}}};
}

etude::FitOptions guarded(std::int64_t epochs, double margin = 0.25) {
  etude::FitOptions options = best_by_cer(epochs);
  options.guard = {.metric = "general/cer", .margin = margin};
  return options;
}

bool file_has(const fs::path& file, etude::NamedTensors weights) {
  std::ranges::sort(weights, {}, [](const auto& entry) { return entry.first; });
  return gap(weights_in(file), weights) == 0;
}

TEST_CASE("the module and the recommended file get the same best weights, and a tie goes to the lower loss") {
  struct Case {
    std::vector<Marks> marks;
    std::size_t winner;
  };
  const Case given = GENERATE(Case{{{0.5}, {0.75}, {0.25}, {0.5}}, 2}, Case{{{0.25}, {0.5}, {0.25}, {0.75}}, 0},
                              Case{{{1, 4}, {1, 2}, {1, 3}, {1, 5}}, 1}, Case{{{1}, {0}, {0}, {0.5}}, 2},
                              Case{{{0.5}, {0, kNan}, {0.25}, {0.5}}, 2});
  const std::size_t winner = given.winner;
  const TempDir dir;
  for (const bool saves : {false, true}) {
    MarkedNet model(given.marks);
    ServiceRig rig;
    etude::FitOptions options = best_by_cer(3);
    if (saves) {
      rig.saving = {.dir = dir.path(), .keep_best = 1, .criteria = {{"cer"}}};
      options.running_average.ema_decay = 0.5;
    }
    const etude::Summary summary = model.fit(rig, options);
    CAPTURE(winner, saves);
    CHECK(model.has_weights_of(winner));
    CHECK(summary.module_weights.source == (winner == 0 ? Source::initial : Source::best));
    CHECK(std::cmp_equal(summary.module_weights.updates, 2 * winner));
    CHECK(summary.module_weights.scores.at("cer") == given.marks[winner].cer);
    CHECK((!saves || file_has(summary.weights, model.seen.at(winner))));
    CHECK((rig.log.text().find("beaten the pretrained") != std::string::npos) == (winner == 0));
  }
}

TEST_CASE("the best weights come back after early stopping, a cancel and an error, also those unfrozen since") {
  const std::string ending = GENERATE("patience", "cancel", "error");
  MarkedNet model({{0.5}, {0.25}, {0.5}, {0.5}});
  model.net->first->weight.requires_grad_(false);
  model.net->first->bias.requires_grad_(false);
  const std::int64_t version = model.net->first->bias._version();
  ServiceRig rig;
  rig.after.action = [&](etude::Run& run) {
    model.net->first->weight.requires_grad_(run.updates() >= 3);
    if (run.updates() == 5 && ending == "cancel") {
      rig.stop.request_stop();
    } else if (run.updates() == 5 && ending == "error") {
      throw etude::Error("the disk is full");
    }
  };
  etude::FitOptions options = best_by_cer(9);
  options.early_stopping = {.patience = 2, .metric = "cer"};
  CHECK(error_of([&] { model.fit(rig, options); }) == (ending == "error" ? "the disk is full" : "(no error)"));
  CHECK(model.has_weights_of(1));
  CHECK(gap({model.seen.at(1).front()}, {model.seen.at(2).front()}) > 0);
  CHECK(model.net->first->bias._version() == version);
}

TEST_CASE("the guard's rejects are chosen nowhere, and its baseline survives a resume") {
  // Validations 1 and 4 rank best and fail the guard; 2 is just within the margin. The last marks are the average's.
  const bool average_passes = GENERATE(false, true);
  const std::vector<Marks> marks{{1, 1, 0.25},    {0.125, 1, 0.75}, {0.5, 1, 0.5},
                                 {0.75, 1, 0.25}, {0, 1, 0.625},    {0.25, 1, average_passes ? 0.25 : 1}};
  const TempDir dir;
  const etude::CheckpointOptions saving{.dir = dir.path(), .criteria = {{"cer"}}, .average_best = 4};
  MarkedNet before(marks);
  ServiceRig first{.saving = saving, .after = preempt_at(5)};
  before.fit(first, guarded(4));
  CHECK_THAT(first.log.text(), ContainsSubstring("warning: the guard has turned down the weights after update 2: "
                                                 "general/cer is 0.75, and was 0.25 at the start"));
  CHECK(file_has(etude::recommended_weights(dir.path()), before.seen.at(2)));

  MarkedNet after(marks, 3);
  ServiceRig second{.saving = saving};
  CHECK_THAT(refusal_of([&] { after.fit(second, guarded(4, 0.125)); }), ContainsSubstring("new or stricter"));
  const etude::Summary summary = after.fit(second, guarded(4));
  CHECK(summary.guard_rejections == (average_passes ? 2 : 3));
  CHECK(file_has(dir.path() / "model.pt.best", before.seen.at(2)));
  etude::NamedTensors mean = before.seen.at(2);
  for (std::size_t i = 0; i < mean.size(); ++i) {
    mean[i].second =
        mean[i].second.is_floating_point() ? (mean[i].second + after.seen.at(3)[i].second) / 2 : mean[i].second;
  }
  CHECK(gap(after.seen.at(5), mean) == 0);
  CHECK(fs::exists(dir.path() / "model.pt.avg2") == average_passes);
  CHECK(summary.module_weights.source == (average_passes ? Source::average : Source::best));
  CHECK(gap(snapshot(after.net), average_passes ? mean : before.seen.at(2)) == 0);
  CHECK(file_has(summary.weights, snapshot(after.net)));
}

TEST_CASE("under a guard, weights that no validation has passed lose to the starting weights") {
  const TempDir dir;
  MarkedNet model({{1}, {0, 1, 1}});
  ServiceRig rig{.saving = {{.dir = dir.path(), .criteria = {{"cer"}}}}, .after = preempt_at(3)};
  etude::FitOptions options = guarded(4);
  options.pretrained.reset();
  CHECK(model.fit(rig, options).weights.filename() == "model.pt.initial");
  CHECK(model.has_weights_of(0));
  CHECK(!fs::exists(dir.path() / "model.pt.best"));

  // On other data, the baseline is measured again.
  MarkedNet resumed({{1, 1, 0.75}, {0, 1, 1}});
  rig.saving->allow_changed_data = true;
  rig.after = {};
  Sets other = two_sets();
  other.front().source.pop_back();
  options.max_epoch = 2;
  CHECK(rig.fit(resumed.net, make_batches({4, 5}), other, options).weights.filename() == "model.pt.best");
  CHECK(gap(resumed.seen.at(0), model.seen.at(0)) == 0);
  CHECK(resumed.has_weights_of(1));
}

TEST_CASE("a guard that a run gets later bars the weights that the run has had so far") {
  const TempDir dir;
  MarkedNet model({{1}, {0, 1, 1}});
  ServiceRig rig{.saving = {{.dir = dir.path(), .criteria = {{"cer"}}, .allow_changed_data = true}}};
  REQUIRE(model.fit(rig, best_by_cer(1)).weights.filename() == "model.pt.best");

  // The baseline is measured on the new data, and the run is cancelled as it validates its own weights.
  Sets other = two_sets();
  other.front().source.pop_back();
  const auto net = make_net({.batch_norm = true});
  int calls = 0;
  net->tamper = [&](const Batch&, etude::StepOutput& output) {
    output.stats["cer"] = 0.5;
    if (++calls == 3) {
      rig.stop.request_stop();
    }
  };
  const etude::Summary summary = rig.fit(net, make_batches({4, 5}), other, guarded(1));
  CHECK(summary.status == etude::Status::cancelled);
  CHECK(summary.weights.filename() == "model.pt.initial");
  CHECK(file_has(etude::recommended_weights(dir.path()), model.seen.at(0)));
}

TEST_CASE("a run that an earlier release stored goes on giving a tie to the newer checkpoint") {
  using etude::detail::RunHistory;
  RunHistory history;
  history.ranking.entries = {{"older", {{"cer", 1}, {"loss", 2}}}, {"newer", {{"cer", 1}, {"loss", 3}}}};
  const auto best_after_a_resume = [](const json& stored) {
    return RunHistory::from_json(RunHistory::from_json(stored).to_json()).ranking.best({"cer"}, 1).at(0);
  };
  json stored = history.to_json();
  CHECK(best_after_a_resume(stored) == "older");
  stored.erase("ties_by_loss");
  CHECK(best_after_a_resume(stored) == "newer");
}

TEST_CASE("a choice of weights that cannot be made is refused") {
  const auto refusal = [](const etude::FitOptions& options, const Sets& sets, ServiceRig rig = {}) {
    return refusal_of([&] { rig.fit(make_net(), make_batches({4}), sets, options); });
  };
  CHECK_THAT(refusal({.restore_best_weights = true}, {}), ContainsSubstring("needs validation data"));
  CHECK_THAT(refusal({.guard = {"generl/loss"}}, two_sets()), ContainsSubstring("general/loss"));
  CHECK_THAT(refusal(best_by_cer(1), two_sets()), ContainsSubstring("the ranking watches 'cer'"));
  const TempDir dir;
  const etude::CheckpointOptions saving{.dir = dir.path()};
  CHECK_THAT(refusal(best_by_cer(1), two_sets(), {saving}), ContainsSubstring("not the checkpoint policy's"));
  CHECK(refusal({.max_epoch = 1}, two_sets(), {saving}) == "(no error)");
  CHECK_THAT(refusal({.restore_best_weights = true}, two_sets(), {saving}), ContainsSubstring("has no copy"));
}

TEST_CASE("a config's guard watches its own set, in the metric that ranks") {
  json values{
      {"valid_data_set_list", "a"}, {"guard_data_set_list", "b"}, {"train_conf", {{"guard", {{"margin", 0.5}}}}}};
  values["dataset_conf"]["batch_size"] = 1;
  const etude::RegressionGuard guard = etude::TrainingConfig({.values = values}).fit.guard;
  CHECK((guard.metric == "guard/acc" && guard.better == etude::Better::higher && guard.margin == 0.5));
  values.erase("guard_data_set_list");
  CHECK_THAT(refusal_of([&] { etude::TrainingConfig({.values = values}); }), ContainsSubstring("guard_data_set_list"));
}

// The second epoch's weights validate best. The truth is a run that ends there.
const RankProgram kBestOnRanks("best on ranks",
                               RankProgram::for_each_policy([](const Rank& rank, const std::string& name) {
                                 const auto run = [&](std::int64_t epochs, bool fails) {
                                   const auto net = make_net({.batch_norm = true});
                                   ServiceRig rig{.parallel = rank.policy(name)};
                                   net->tamper = [&](const Batch&, etude::StepOutput& output) {
                                     output.stats["cer"] = rig.starts.counts[0] == 2 ? 0 : 1;
                                     if (fails && rig.starts.counts[0] == 4 && rank.number() == 1) {
                                       throw etude::Error("a bad batch");
                                     }
                                   };
                                   etude::FitOptions options = best_by_cer(epochs);
                                   options.restore_best_weights = epochs > 2;
                                   options.running_average.ema_decay = 0.5;
                                   const bool failed = error_of([&] {
                                                         rig.fit(net, make_batches({4, 3, 5, 4}), two_sets(), options);
                                                       }) != "(no error)";
                                   return json{failed, listed(snapshot(net))};
                                 };
                                 return json{run(2, false), run(4, false), run(4, true)};
                               }));

TEST_CASE("each parallel policy gets the best weights back, also after one rank has failed") {
  for_each_result(kBestOnRanks.run(2, {{"policies", {"ddp", "zero1", "zero3"}}}), [](const json& runs) {
    CHECK(runs[1] == runs[0]);
    CHECK(runs[2] == json{true, runs[0][1]});
  });
}

}  // namespace
}  // namespace testing
