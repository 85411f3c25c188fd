// Properties of whole runs: they repeat, and they do not grow.
#include "support/ctc.hpp"

namespace testing {
namespace {

TEST_CASE("two CTC runs with one seed are identical, with any number of workers") {
  const auto train = [](std::uint64_t seed, std::int64_t workers) {
    const auto model = make_ctc();
    torch::manual_seed(workers);  // the host's own use of the generator must not matter
    Rig{.optimizer = etude::AdamW{}}.fit(model, {.max_epoch = 2, .accum_grad = 2, .seed = seed},
                                         speech_loader(14, workers), speech_loader(4));
    return snapshot(model);
  };
  CHECK(gap(train(1, 0), train(1, 3)) == 0);
  CHECK(gap(train(1, 0), train(2, 0)) > 1e-4);
}

TEST_CASE("a batch's dropout depends on its place, not on the window around it") {
  const auto draws = [](std::int64_t accum_grad) {
    std::vector<double> values;
    const auto net = make_net();
    net->tamper = [&](const Batch&, etude::StepOutput&) { values.push_back(torch::rand({}).item<double>()); };
    Rig{}.fit(net, {.max_epoch = 2, .accum_grad = accum_grad}, make_batches({1, 1, 1, 1}));
    return values;
  };
  const std::vector<double> values = draws(1);
  CHECK(values == draws(3));
  CHECK(std::set(values.begin(), values.end()).size() == 8);
}

double resident_pages() {
  double size = 0;
  double resident = 0;
  std::ifstream("/proc/self/statm") >> size >> resident;
  return resident;
}

TEST_CASE("memory does not grow over 20000 logged steps of varying length") {
  std::vector<std::int64_t> sizes(500);
  std::ranges::generate(sizes, [rng = etude::Rng(1)]() mutable { return rng.integer(1, 200); });
  const auto net = make_net();
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> last_stat(Tensor().getIntrusivePtr());
  net->tamper = [&](const Batch&, etude::StepOutput& output) {
    const Tensor stat = output.loss * 2;
    output.stats["with_graph"] = stat;
    last_stat = stat.getIntrusivePtr();
  };
  double early = 0;
  double late = 0;
  bool graph_kept = false;
  const AfterUpdate probe{[&](etude::Run& run) {
    graph_kept = graph_kept || !last_stat.expired();
    if (run.every(2000)) {
      (run.updates() == 2000 ? early : late) = resident_pages();
    }
  }};
  const TempDir dir;
  etude::Trainer{net, etude::AdamW{}, etude::ConstantLr{}, on_cpu(), probe, etude::JsonReporter{{dir.path()}}}.fit(
      make_batches(sizes), {.max_update = 20000, .log_interval = 10});
  CHECK(!graph_kept);
  REQUIRE(early > 0);
  CHECK(late < early * 1.05);
}

}  // namespace
}  // namespace testing
