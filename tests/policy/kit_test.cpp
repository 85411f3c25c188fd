// Running on ranks, comparing tensors, and the collectives that policies call.
#include <csignal>
#include <etude/testing.hpp>
#include <thread>

#include "support/ranks.hpp"

namespace testing {
namespace {

using etude::testing::CheckFailure;
using etude::testing::run_on_ranks;

TEST_CASE("a comparison names the tensor that is furthest off, and tells NaN, names and shapes apart") {
  const etude::NamedTensors expected{{"a", torch::zeros({2})}, {"b", torch::tensor({1.0, kInf, 3.0})}};
  const auto failure = [&](const Tensor& a, const Tensor& b, double tolerance = 0.1) {
    return error_of<CheckFailure>(
        [&] { etude::testing::check_close({{"a", a}, {"b", b}}, expected, tolerance, "oh"); });
  };
  CHECK(failure(torch::full({2}, 0.0625), expected[1].second) == "(no error)");
  CHECK(failure(torch::full({2}, 0.25), torch::tensor({1.0, kInf, 3.5})) ==
        "oh: 'b' is off by 0.5: its element 2 is 3.5, instead of 3 (2 of 2 tensors are off by more than 0.1)");
  CHECK_THAT(failure(torch::tensor({0.0, kNan}), expected[1].second, 1e9), ContainsSubstring("'a' is off by inf"));
  CHECK_THAT(failure(torch::zeros({1, 2}), expected[1].second),
             ContainsSubstring("'a' is Float[1, 2], instead of Float[2]"));
  CHECK_THAT(error_of<CheckFailure>([&] { etude::testing::check_close({expected[0]}, expected, 0); }),
             ContainsSubstring("instead of a, b"));
}

TEST_CASE("each rank's result, exception or death comes back, and ranks that hang are killed", "[ranks]") {
  const int base = 10;
  CHECK(run_on_ranks(3, [&](const etude::World& world) { return base + world.rank(); }) ==
        std::vector<json>{10, 11, 12});
  const auto outcomes = etude::testing::try_on_ranks(3, [](const etude::World& world) {
    etude::Communicator(world).barrier();
    std::this_thread::sleep_for(std::chrono::milliseconds(200));  // until all have left it
    if (world.rank() == 1) {
      throw std::runtime_error("on purpose");
    }
    if (world.rank() == 2) {
      std::raise(SIGKILL);
    }
    return "fine";
  });
  CHECK(outcomes[0].result == "fine");
  CHECK(outcomes[0].error.empty());
  CHECK(outcomes[1].error == "on purpose");
  CHECK(outcomes[2].error == "rank 2 was ended by signal 9");
  const auto hang = [](const etude::World&) { std::this_thread::sleep_for(std::chrono::seconds(1000)); };
  CHECK_THAT(error_of<CheckFailure>([&] { run_on_ranks(2, hang, 1); }), ContainsSubstring("past their limit of 1 s"));
  CHECK(::waitpid(-1, nullptr, WNOHANG) == -1);
  CHECK_THAT(refusal_of([&] { run_on_ranks(0, hang); }), ContainsSubstring("the number of ranks is 0"));
}

TEST_CASE("a rank that waits for another says so before the time limit", "[ranks]") {
  const auto late = [](const etude::World& world) {
    std::this_thread::sleep_for(std::chrono::seconds(world.rank() * 9));
    etude::Communicator(world).barrier();
  };
  CHECK_THAT(etude::testing::try_on_ranks(2, late, 14)[0].error, ContainsSubstring("rank 0 waited 7 s"));
}

TEST_CASE("a communicator's collectives give what their formulas do, alone and on three ranks", "[ranks]") {
  const int ranks = GENERATE(1, 3);
  const auto results = run_on_ranks(ranks, [](const etude::World& world) {
    const etude::Communicator all(world);
    const auto own = [&] { return (torch::arange(6.0).view({2, 3}) * (all.rank() + 1)).t(); };  // not contiguous
    const etude::NamedTensors got{{"sum", own()}, {"max", own()}, {"last", own()}, {"all", all.all_gather(own())}};
    all.all_reduce(got[0].second);
    all.all_reduce(got[1].second, etude::Communicator::Op::max);
    all.broadcast(got[2].second, all.size() - 1);
    return json{etude::testing::pack_tensors(got), all.all_gather_object(std::string(600 * all.rank(), 'x')).back(),
                all.broadcast_object(all.rank()), all.all_reduce_and(all.rank() == 0), all.traffic().collectives};
  });
  const Tensor unit = torch::arange(6.0).view({2, 3}).t();
  const etude::NamedTensors expected{{"sum", unit * (ranks * (ranks + 1) / 2)},
                                     {"max", unit * ranks},
                                     {"last", unit * ranks},
                                     {"all", torch::arange(1.0, ranks + 1.0).view({-1, 1, 1}) * unit}};
  for (const json& result : results) {
    CHECK_NOTHROW(etude::testing::check_close(etude::testing::unpack_tensors(result[0]), expected, 0));
    CHECK(result[1] == std::string(600 * (ranks - 1), 'x'));
    CHECK(result[2] == 0);
    CHECK(result[3] == (ranks == 1));
    CHECK(result[4] == (ranks == 1 ? 0 : 4));
  }
}

TEST_CASE("ranks that reduce unlike tensors are told so", "[ranks]") {
  const auto reduce = [](const etude::World& world) {
    etude::Communicator(world).all_reduce(torch::ones({2 + world.rank()}));
  };
  CHECK_THAT(error_of<CheckFailure>([&] { run_on_ranks(2, reduce); }),
             ContainsSubstring("rank 0 called all_reduce (sum) of Float[2], and rank 1 all_reduce (sum) of Float[3]"));
}

TEST_CASE("a stored state with a slice missing is refused") {
  etude::RunState half;
  half.parts["model"]["w"] = {torch::ones({2}), etude::FlatSlice{{2, 2}, 2}};
  CHECK_THAT(refusal_of([&] { etude::LoadedState("there", {half}); }), ContainsSubstring("there: the slices of 'w'"));
}

}  // namespace
}  // namespace testing
