// Collectives that are only queued, as NCCL's are. A stand-in for NCCL shows on the CPU how the ranks watch them.
#include <atomic>
#include <csignal>

#include "etude/parallel/detail/comm/c10d_backend.hpp"
#include "etude/parallel/detail/comm/environment.hpp"
#include "support/ranks.hpp"
#include "support/waiting.hpp"

namespace testing {
namespace {

/// Its `wait` returns at once, and it ends after a time, unless it is aborted first.
struct QueuedWork final : c10d::Work {
  explicit QueuedWork(double duration) : seconds(duration) {}
  bool isCompleted() override { return aborted || age.seconds() > seconds; }
  bool wait(std::chrono::milliseconds /*timeout*/) override { return true; }
  void abort() override { aborted = true; }

  double seconds;
  etude::detail::Stopwatch age;
  std::atomic<bool> aborted = false;
};

/// Gloo computes the results, and the works say when a device would have had them.
struct QueuedGroup final : c10d::Backend {
  using WorkPtr = etude::detail::WorkPtr;

  explicit QueuedGroup(etude::detail::BackendPtr real)
      : Backend(real->getRank(), real->getSize()), gloo(std::move(real)) {}

  const std::string getBackendName() const override { return "nccl"; }  // NOLINT(readability-const-return-type)

  WorkPtr allreduce(std::vector<Tensor>& tensors, const c10d::AllreduceOptions& options) override {
    if (never_connects) {
      stall_until_killed();
    }
    return queue(gloo->allreduce(tensors, options));
  }

  WorkPtr broadcast(std::vector<Tensor>& tensors, const c10d::BroadcastOptions& options) override {
    return queue(gloo->broadcast(tensors, options));
  }

  void waitForPendingWorks() override { flushed = true; }

  WorkPtr queue(const WorkPtr& real) {
    real->wait();
    return works.emplace_back(c10::make_intrusive<QueuedWork>(seconds));
  }

  bool idle() const {
    return std::ranges::all_of(works, [](const auto& work) { return work->isCompleted(); });
  }

  /// Blocks as a copy from the device does, with no time limit.
  void synchronize() const {
    await_condition([this] { return idle(); }, kInf);
  }

  etude::detail::BackendPtr gloo;
  /// How long each new collective takes.
  double seconds = 0;
  /// Whether the call that starts an all-reduce blocks for good.
  bool never_connects = false;
  bool flushed = false;
  std::vector<c10::intrusive_ptr<QueuedWork>> works;
};

/// Rank 1 dies or stalls at the job's "place" after update 2, whose collectives then never end on rank 0.
const ChildProgram kQueuedGroup("queued group", [](const json& job) {
  const etude::detail::RankPlacement place = etude::detail::Environment().placement();
  const etude::detail::StorePtr store = etude::detail::open_store(place.address, place.port, /*serve=*/false, 60);
  const auto group = c10::make_intrusive<QueuedGroup>(etude::detail::make_gloo(
      etude::detail::under("host", store), place.rank, place.size, std::chrono::seconds(60), place.address));
  ::setenv("GLOO_SOCKET_IFNAME", "lo", 1);
  const auto queued = as_on_a_gpu(torch::kCPU);
  group->seconds = job.value("seconds", 0.0);
  SavingRig rig{.saving = {.dir = job["dir"], .save_interval = 1},
                .parallel = etude::DdpPolicy(etude::adopt_group(group, store, {.device = torch::kCPU}))};
  std::int64_t updates = 0;
  rig.after = {[&](etude::Run&) {
    if (++updates == 1 && place.rank == 0 && job.contains("place")) {
      group->seconds = kInf;
    }
  }};
  const auto reach = [&](const std::string& here) {
    if (job.contains("never_connects") && updates == 1) {
      group->never_connects = true;
      if (place.rank == 1) {
        stall_until_killed();
      }
    }
    if (updates == 2 && here == job.value("place", "")) {
      if (place.rank == 1) {
        if (job["dies"]) {
          std::raise(SIGKILL);
        }
        stall_until_killed();
      }
      group->synchronize();
    }
  };
  const auto net = make_net({.batch_norm = true});
  net->tamper = [&](const Batch&, etude::StepOutput&) { reach("forward"); };
  rig.counter.on_save = [&] { reach("save"); };
  if (job.value("place", "") == "save" && place.rank == 1) {  // only rank 0 saves a callback's state
    net->tamper = [&](const Batch&, etude::StepOutput&) { reach("save"); };
  }
  rig.fit(net, {.max_update = 4}, noisy_loader(30));
  return json(group->idle() && group->flushed);
});

TEST_CASE("a rank that is blocked on its device by another's death or stall is released, and names it", "[ranks]") {
  const bool dies = GENERATE(true, false);
  const TempDir dir;
  const json job{{"dir", dir.path()}, {"place", "forward"}, {"dies", dies}};
  const json outcome = ChildProgram::outcome(Job(kQueuedGroup.command(job), 2, /*timeout=*/4)[0], 40);
  CHECK(outcome["status"] == 1);
  CHECK_THAT(outcome.value("error", outcome.dump()),
             ContainsSubstring(dies ? "rank 1 died or froze (rank 0" : "rank 1 stalled during forward, in update 3") &&
                 ContainsSubstring("for its device"));
}

TEST_CASE("a rank that NCCL never releases from connecting names the other, and ends", "[ranks]") {
  const TempDir dir;
  const json job{{"dir", dir.path()}, {"never_connects", true}};
  const json outcome = ChildProgram::outcome(Job(kQueuedGroup.command(job), 2, /*timeout=*/4)[0], 40);
  CAPTURE(outcome);
  CHECK(outcome["status"] == 1);
  CHECK_THAT(outcome["output"], ContainsSubstring("rank 1 stalled during forward, in update 2") &&
                                    ContainsSubstring("NCCL does not return"));
}

TEST_CASE("a state that was copied after a collective was aborted is not saved", "[ranks]") {
  const TempDir dir;
  const json job{{"dir", dir.path()}, {"place", "save"}, {"dies", true}};
  const json outcome = ChildProgram::outcome(Job(kQueuedGroup.command(job), 2, /*timeout=*/4)[0], 40);
  CHECK_THAT(outcome.value("error", outcome.dump()), ContainsSubstring("rank 1 died or froze"));
  CHECK(saved_updates(dir.path()) == std::vector<std::int64_t>{1});
}

TEST_CASE("when fit returns, no collective is left on the device", "[ranks]") {
  const TempDir dir;
  CHECK(Job(kQueuedGroup.command({{"dir", dir.path()}, {"seconds", 1}}), 2).results() == std::vector<json>{true, true});
}

}  // namespace
}  // namespace testing
