// The CPU's kernels, on any number of threads and any instruction set.
#include <mutex>
#include <set>
#include <thread>

#include "support/operators.hpp"
#include "support/process.hpp"

namespace testing {
namespace {

TEST_CASE("the lattices give the same bits on any number of threads") {
  const LossCase c(1, {150, 90, 120, 31, 140}, {30, 25, 0, 12, 40}, 70);
  const Tensor nodes = c.values(c.real_nodes(), c.classes);
  const auto results = [&](int count) {
    const Threads threads(count);
    const etude::LossOptions options{.blank = c.blank, .per_utterance = true};
    const Tensor losses = torch::cat({etude::ctc_loss(nodes.select(2, 0), c.targets, c.frames, c.tokens, options),
                                      etude::rnnt_loss(nodes, c.targets, c.frames, c.tokens, options)});
    return torch::cat({losses, torch::autograd::grad({losses.sum()}, {nodes})[0].flatten()});
  };
  const Tensor alone = results(1);
  for (const int count : {2, 3, 7}) {
    CHECK(results(count).equal(alone));
  }
}

TEST_CASE("the kernels run on LibTorch's threads, though this program is compiled without OpenMP") {
  const Threads threads(3);
  std::mutex mutex;
  std::set<std::thread::id> seen;
  std::multiset<std::int64_t> done;
  etude::detail::kernels::parallel_for(5, 1 << 20, [&](std::int64_t i) {
    const std::scoped_lock lock(mutex);
    seen.insert(std::this_thread::get_id());
    done.insert(i);
  });
  CHECK(seen.size() == 3);
  CHECK(done == std::multiset<std::int64_t>{0, 1, 2, 3, 4});
}

TEST_CASE("the kernels for older processors pass the lattices' and the rows' tests too") {
  const std::string lower = GENERATE("default", "avx2");
  const bool possible = lower == "default" || at::get_cpu_capability() == "AVX512";
  support::Process tests({fs::read_symlink("/proc/self/exe"), "[lattice],[rows]"},
                         {"ATEN_CPU_CAPABILITY=" + (possible ? lower : "default")});
  const int status = tests.wait(240);
  INFO(tests.output());
  CHECK(status == 0);
}

}  // namespace
}  // namespace testing
