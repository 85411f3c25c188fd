// A stop token ends a run within one batch, and loses nothing.
#include <atomic>
#include <thread>

#include "support/adapting.hpp"

namespace testing {
namespace {

/// Counts the model's calls, and asks for a stop during call number `at`.
std::shared_ptr<Net> net_that_cancels(const std::stop_source& stop, int at, int& calls) {
  auto net = make_net({.batch_norm = true, .dropout = 0.2});
  net->tamper = [stop, at, &calls](const Batch&, etude::StepOutput&) mutable {
    if (++calls == at) {
      stop.request_stop();
    }
  };
  return net;
}

/// What has to be equal after two runs that took the same steps.
json course_of(const ServiceRig& rig, const etude::Summary& summary, const std::shared_ptr<Net>& net) {
  return {listed(snapshot(net)),
          rig.starts.counts,
          summary.updates,
          summary.skipped_updates,
          summary.epochs,
          summary.utterances,
          summary.valid.value().metrics,
          summary.module_weights.updates};
}

TEST_CASE("a run that is cancelled in any batch runs no further batch, and resumes as if it had never stopped") {
  // With the limit, the run ends at an epoch's last update. The first 3 calls validate the pretrained weights.
  const etude::FitOptions options =
      GENERATE(etude::FitOptions{.max_epoch = 2, .accum_grad = 2, .validate_interval = 2, .pretrained = true},
               etude::FitOptions{.accum_grad = 3,
                                 .max_update = 2,
                                 .running_average = {.ema_decay = 0.5},
                                 .pretrained = true,
                                 .restore_best_weights = true});
  const std::vector<Batch> train = make_batches({4, 3, 4, 2, 5});
  const TempDir dir;
  int all_calls = 0;
  ServiceRig whole{.saving = {{.dir = dir.path() / "whole"}}};
  const auto unbroken = net_that_cancels(whole.stop, 0, all_calls);
  json expected = course_of(whole, whole.fit(unbroken, train, two_sets(), options), unbroken);

  for (const int at : {2, 4, 5, 6, 8, 9, 11}) {
    CAPTURE(at, options.accum_grad);
    const etude::CheckpointOptions saving{.dir = dir.path() / std::to_string(at)};
    ServiceRig first{.saving = saving};
    int calls = 0;
    const etude::Summary cut = first.fit(net_that_cancels(first.stop, at, calls), train, two_sets(), options);
    CHECK(cut.status == etude::Status::cancelled);
    CHECK(calls == at);
    CHECK(cut.skipped_updates == 0);

    ServiceRig second{.saving = saving};
    const auto net = make_net({.batch_norm = true, .dropout = 0.2});
    json course = course_of(second, second.fit(net, train, two_sets(), options), net);
    if (options.running_average.ema_decay > 0) {
      course[1][2] = expected[1][2];  // a validation of the average begins afresh
    }
    CHECK(course == expected);
    for (const etude::Span span : {etude::Span::epoch, etude::Span::valid}) {
      CHECK(first.log.of(span).size() + second.log.of(span).size() == whole.log.of(span).size());
    }
  }
}

TEST_CASE("an update that is cut short leaves no trace in the module") {
  ServiceRig rig;
  int calls = 0;
  const auto net = net_that_cancels(rig.stop, 2, calls);
  const etude::NamedTensors before = snapshot(net);
  const etude::Summary summary = rig.fit(net, make_batches({4, 4, 4}), two_sets(), {.accum_grad = 3});
  CHECK(summary.module_weights.source == etude::WeightsSource::initial);
  CHECK(gap(snapshot(net), before) == 0);
  CHECK(!net->first->weight.grad().defined());
  CHECK(rig.log.text().empty());
}

TEST_CASE("a run that waits for its loader is cancelled without a further batch being built") {
  ServiceRig rig;
  std::atomic<int> built = 0;
  const etude::Loader<Batch> slow(etude::BatchSampler(std::vector<std::int64_t>(40, 1), {.batch_size = 2}),
                                  [&](const etude::Indices&, etude::Rng&) {
                                    if (++built == 2) {
                                      rig.stop.request_stop();
                                    }
                                    return make_batches({2}).front();
                                  },
                                  {.num_workers = GENERATE(0, 1)});
  const etude::Summary summary = rig.fit(make_net(), slow, two_sets(), {.accum_grad = 8});
  CHECK(summary.status == etude::Status::cancelled);
  CHECK(built == 2);
  CHECK(summary.updates + summary.epochs == 0);
}

TEST_CASE("a validation on its own can be cancelled") {
  const std::stop_source stop;
  int calls = 0;
  etude::Trainer trainer{net_that_cancels(stop, 5, calls), etude::Sgd{{.lr = 0.1}}, etude::ConstantLr{}, on_cpu()};
  CHECK(trainer.validate(two_sets(), stop.get_token()).value().utterances == 8);
  CHECK(!trainer.validate(two_sets(), stop.get_token()));
  CHECK(calls == 5);
}

const RankProgram kCancelOnOneRank(
    "cancel on one rank", RankProgram::for_each_policy([](const Rank& rank, const std::string& name) {
      const bool shortest = name == "shortest";
      const auto policy = [&] {
        return shortest ? rank.policy("ddp", {{"uneven", "stop_with_shortest"}}) : rank.policy(name);
      };
      const std::vector<Batch> train = make_batches({4, 3, 4, 2, 5, 3, 4, 4});
      const etude::FitOptions options{.max_epoch = 2, .accum_grad = 2, .restore_best_weights = true};
      const auto run = [&](const std::string& folder, int at) {
        ServiceRig rig{.saving = {{.dir = rank.dir / name / folder}}, .parallel = policy()};
        int calls = 0;
        const auto net = net_that_cancels(rig.stop, rank.number() == 1 ? at : 0, calls);
        const etude::Summary summary = rig.fit(net, train, two_sets(), options);
        return json{to_string(summary.status), summary.updates, listed(snapshot(net))};
      };
      // Rank 1's call 5 validates, and its call 6 opens a window.
      return json{{"whole", run("whole", 0)},
                  {"in validation", run("cut", 5)},
                  {"in a window", run("cut", 2)},
                  {"resumed", run("cut", 0)}};
    }));

TEST_CASE("a request on one rank cancels all ranks at the same place") {
  for_each_result(kCancelOnOneRank.run(2, {{"policies", {"shortest", "zero3"}}}), [](const json& result) {
    for (const char* cut : {"in validation", "in a window"}) {
      CHECK(result[cut][0] == "cancelled");
      CHECK(result[cut][1] == 2);
    }
    CHECK(result["resumed"] == result["whole"]);
  });
}

}  // namespace
}  // namespace testing
