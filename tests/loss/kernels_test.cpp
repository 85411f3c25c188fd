// The CPU's kernels, on any number of threads and any instruction set.
#include <mutex>
#include <set>
#include <thread>

#include "etude/detail/loss/matmul.hpp"
#include "support/losses.hpp"
#include "support/process.hpp"

namespace testing {
namespace {

struct Threads {
  explicit Threads(int count) { at::set_num_threads(count); }
  Threads(const Threads&) = delete;
  Threads& operator=(const Threads&) = delete;
  ~Threads() { at::set_num_threads(before); }

  int before = at::get_num_threads();
};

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

TEST_CASE("the CPU's matrix product is ATen's for any size and layout, on any number of threads", "[lattice]") {
  etude::Rng rng(1);
  const at::Generator generator = rng.generator();
  const auto size = [&] { return std::array{1, 6, 7, 64, 97, 256, 300, 531}[rng.integer(0, 7)]; };
  const auto matrix = [&](std::int64_t rows, std::int64_t columns) {
    return rng.integer(0, 1) == 0 ? torch::randn({rows, columns}, generator)
                                  : torch::randn({columns, rows}, generator).t();
  };
  for (int turn = 0; turn < 90; ++turn) {
    const std::int64_t rows = size();
    const Tensor a = matrix(rows, size());
    const Tensor b = matrix(a.size(1), size());
    const Tensor before = torch::randn({rows, b.size(1)}, generator);
    const auto product = [&](int count) {
      const Threads threads(count);
      Tensor result = before.clone();
      etude::detail::loss::own_matmul(result, std::array{Tensor(), before[0], result}[turn % 3], a, b);
      return result;
    };
    CAPTURE(turn, a.sizes(), b.sizes());
    const Tensor start = std::array{before * 0, before[0], before}[turn % 3];
    CHECK(error_from(start + a.to(torch::kDouble).mm(b.to(torch::kDouble)), product(1)) < 1e-5);
    CHECK(product(3).equal(product(1)));
  }
}

TEST_CASE("the kernels run on LibTorch's threads, though this program is compiled without OpenMP") {
  const Threads threads(3);
  std::mutex mutex;
  std::set<std::thread::id> seen;
  std::multiset<std::int64_t> done;
  etude::detail::loss::parallel_for(5, 1 << 20, [&](std::int64_t i) {
    const std::scoped_lock lock(mutex);
    seen.insert(std::this_thread::get_id());
    done.insert(i);
  });
  CHECK(seen.size() == 3);
  CHECK(done == std::multiset<std::int64_t>{0, 1, 2, 3, 4});
}

TEST_CASE("the kernels for older processors pass the lattices' tests too") {
  const std::string lower = GENERATE("default", "avx2");
  const bool possible = lower == "default" || at::get_cpu_capability() == "AVX512";
  support::Process tests({fs::read_symlink("/proc/self/exe"), "[lattice]"},
                         {"ATEN_CPU_CAPABILITY=" + (possible ? lower : "default")});
  const int status = tests.wait(240);
  INFO(tests.output());
  CHECK(status == 0);
}

}  // namespace
}  // namespace testing
