// A run draws from a generator of its own, and shares the process with other runs.
#include <c10/util/ScopeExit.h>
#include <torch/jit.h>

#include <barrier>
#include <future>
#include <thread>

#include "support/adapting.hpp"

namespace testing {
namespace {

/// One draw by each way that LibTorch has to reach a generator.
Tensor draws_of_each_kind() {
  const Tensor x = torch::full({6}, 0.5);
  static const auto script = torch::jit::compile(R"(
def draw(x):
    return torch.rand_like(x)
)");
  std::vector<Tensor> all{torch::rand({6}),
                          torch::randn({20}),
                          torch::randint(1000, {6}),
                          torch::randperm(9),
                          torch::rand_like(x),
                          torch::randn_like(x),
                          torch::randint_like(x, 1000),
                          torch::bernoulli(x),
                          torch::dropout(x, 0.5, true),
                          std::get<0>(torch::native_dropout(x, 0.5, true)),
                          torch::alpha_dropout(x, 0.5, true),
                          torch::multinomial(x, 4),
                          at::normal(x, 1),
                          at::normal(0, 1, {3}),
                          torch::poisson(x * 50),
                          torch::rrelu(-x, 0.1, 0.9, true),
                          x.clone().exponential_(),
                          at::_standard_gamma(x),
                          at::binomial(x * 100, x),
                          script->run_method("draw", x).toTensor()};
  for (Tensor& one : all) {
    one = one.to(torch::kDouble);
  }
  return torch::cat(all);
}

/// A run that draws in forward, in a recomputed part, in backward and in a callback. `between` is called among the
/// draws.
etude::NamedTensors random_run(std::uint64_t seed, const std::shared_ptr<Net>& net, bool own_generator,
                               const std::function<void()>& between) {
  Tensor sum = torch::zeros({}, torch::kDouble);
  net->tamper = [&](const Batch&, etude::StepOutput& output) {
    between();
    sum += draws_of_each_kind().sum();
    if (net->is_training()) {
      const auto noisy = [](const Tensor& loss) { return loss * torch::dropout(torch::ones({8}), 0.5, true).mean(); };
      output.loss = etude::recompute(noisy, output.loss);
      output.loss.register_hook([](const Tensor& grad) { return grad * torch::rand_like(grad); });
    }
    between();
  };
  ServiceRig rig{.kernels = etude::KernelPolicy{}, .after = {[&](etude::Run&) { sum += torch::rand({}); }}};
  rig.fit(net, make_batches({4, 5}), two_sets(),
          {.max_epoch = 2,
           .seed = seed,
           .deterministic = true,
           .grad_noise = {.scale = 0.1},
           .own_generator = own_generator});
  etude::NamedTensors result = snapshot(net);
  result.emplace_back("draws", sum);
  return result;
}

TEST_CASE("a run draws what the process's generator would have given it, and leaves that generator to the host") {
  const etude::NamedTensors expected = random_run(3, make_net({.dropout = 0.3}), /*own_generator=*/false, [] {});
  const auto net = make_net({.dropout = 0.3});
  torch::manual_seed(11);
  std::vector<double> host;
  const auto host_draws = [&] { std::thread([&] { host.push_back(torch::rand({}).item<double>()); }).join(); };
  CHECK(gap(random_run(3, net, /*own_generator=*/true, host_draws), expected) == 0);

  host_draws();
  torch::manual_seed(11);
  for (const double drawn : host) {
    CHECK(drawn == torch::rand({}).item<double>());
  }
}

TEST_CASE("a step can seed its run's generator") {
  const auto net = make_net();
  net->tamper = [](const Batch&, etude::StepOutput& output) {
    etude::manual_seed(5);
    output.stats["drawn"] = torch::rand({});
  };
  const etude::Summary summary = ServiceRig{}.fit(net, make_batches({4}), two_sets(), {.max_epoch = 1});
  CHECK(summary.valid.value().metrics.at("drawn") == torch::rand({}, at::detail::createCPUGenerator(5)).item<double>());
}

TEST_CASE("a run warns once of a torch::manual_seed that misses its generator, and not of a host that seeds to draw") {
  const auto warnings = [](bool own_generator, const std::function<void()>& in_step) {
    const auto net = make_net();
    net->tamper = [&](const Batch&, etude::StepOutput&) { in_step(); };
    torch::manual_seed(1);
    ServiceRig rig;
    rig.fit(net, make_batches({4, 5}), two_sets(), {.max_epoch = 2, .own_generator = own_generator});
    return std::ranges::count_if(rig.log.notices, [](const etude::Notice& notice) {
      return notice.message.find("call etude::manual_seed") != std::string::npos;
    });
  };
  CHECK(warnings(true, [] { torch::manual_seed(5); }) == 1);
  CHECK(warnings(false, [] { torch::manual_seed(5); }) == 0);
  CHECK(warnings(true, [] { etude::manual_seed(5); }) == 0);
  CHECK(warnings(true, [] { std::thread([] { make_net(); }).join(); }) == 0);

  const auto net = make_net();
  net->tamper = [](const Batch&, etude::StepOutput&) { torch::manual_seed(5); };
  Recorder log;
  etude::Trainer{net, etude::Sgd{}, etude::ConstantLr{}, on_cpu(), std::ref(log)}.validate(two_sets());
  CHECK_THAT(log.text(), ContainsSubstring("call etude::manual_seed"));
}

TEST_CASE("two runs at once each give the bits that they give alone") {
  std::barrier turns(2);
  const auto start = [&](std::uint64_t seed, const std::shared_ptr<Net>& net) {
    return std::async(std::launch::async, [&turns, seed, net] {
      const auto leave = c10::make_scope_exit([&] { turns.arrive_and_drop(); });
      return random_run(seed, net, /*own_generator=*/true, [&] { turns.arrive_and_wait(); });
    });
  };
  const std::array nets{make_net({.dropout = 0.3}), make_net({.dropout = 0.3})};
  std::array runs{start(0, nets[0]), start(1, nets[1])};
  const std::array together{runs[0].get(), runs[1].get()};
  CHECK(!at::globalContext().deterministicAlgorithms());
  CHECK(gap(together[0], together[1]) > 0);
  for (std::uint64_t seed = 0; seed < 2; ++seed) {
    CHECK(gap(together.at(seed), random_run(seed, make_net({.dropout = 0.3}), /*own_generator=*/true, [] {})) == 0);
  }
}

}  // namespace
}  // namespace testing
