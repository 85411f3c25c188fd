// The first meeting of a job's ranks, with ranks that come late, never come, or end at once.
#include "etude/parallel/detail/comm/rendezvous.hpp"

#include <sched.h>

#include <future>

#include "etude/parallel/detail/comm/c10d_backend.hpp"
#include "support/ranks.hpp"
#include "support/waiting.hpp"

namespace testing {
namespace {

const ChildProgram kJoin("join", [](const json&) { return etude::World::from_env({.device = torch::kCPU}).size(); });

TEST_CASE("a rank that never comes is named", "[ranks]") {
  const auto store = etude::detail::open_store("127.0.0.1", 0, /*serve=*/true, 60);
  support::Process first(kJoin.command({}), {"RANK=0", "WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1", "ETUDE_LAUNCHED=1",
                                             "ETUDE_TIMEOUT=1", "MASTER_PORT=" + std::to_string(store->getPort())});
  CHECK_THAT(ChildProgram::outcome(first)["error"], ContainsSubstring("rank 1 of 2 did not join"));
}

TEST_CASE("rank 0 listens on ETUDE_LISTEN_ADDR, which the time-out's message names", "[ranks]") {
  // Another address of loopback stands for the pod's.
  const auto [socket, port] = etude::detail::listen_on("127.0.0.2", 0);
  ::close(socket);
  const auto start = [port = port](int rank, const std::string& address, const std::string& setting) {
    return support::Process(kJoin.command({}),
                            {"RANK=" + std::to_string(rank), "WORLD_SIZE=2", "MASTER_ADDR=" + address,
                             "MASTER_PORT=" + std::to_string(port), "ETUDE_TIMEOUT=60", setting});
  };
  support::Process alone = start(0, "localhost", "ETUDE_TIMEOUT=1");
  CHECK_THAT(ChildProgram::outcome(alone)["error"], ContainsSubstring("set ETUDE_LISTEN_ADDR"));
  support::Process first = start(0, "localhost", "ETUDE_LISTEN_ADDR=127.0.0.2");
  support::Process second = start(1, "127.0.0.2", "ETUDE_LISTEN_ADDR=");
  for (const json& outcome : {ChildProgram::outcome(first), ChildProgram::outcome(second)}) {
    INFO(outcome);
    CHECK(outcome.value("result", 0) == 2);
  }
}

TEST_CASE("rank 0 may end as soon as it has joined", "[ranks]") {
  // On one core, rank 0 runs far ahead of rank 1 in a third of the jobs. A thread's processes inherit its cores.
  std::async(std::launch::async, [] {
    cpu_set_t one{};
    CPU_SET(::sched_getcpu(), &one);
    REQUIRE(::sched_setaffinity(0, sizeof one, &one) == 0);
    for (int job = 0; job < 6; ++job) {
      CHECK(Job(kJoin.command({}), 2, 60, /*first_serves=*/true).results() == std::vector<json>{2, 2});
    }
  }).get();
}

const ChildProgram kLatePair("late pair", [](const json&) {
  const etude::World world = etude::World::from_env({.device = torch::kCPU});
  std::this_thread::sleep_for(std::chrono::seconds(world.rank() / 2));
  return etude::detail::c10d_backend_of(world)->group(1, 2).size();
});

TEST_CASE("rank 0 may end as soon as it has its group, while another group is late", "[ranks]") {
  CHECK(Job(kLatePair.command({}), 4, 60, /*first_serves=*/true).results() == std::vector<json>(4, 2));
}

TEST_CASE("a rank that has joined learns who is missing before rank 0 ends, or that the store has gone") {
  using etude::detail::Rendezvous;
  const bool first_waits = GENERATE(true, false);
  auto server = etude::detail::open_store("127.0.0.1", 0, /*serve=*/true, 60);
  const auto client = etude::detail::open_store("127.0.0.1", server->getPort(), /*serve=*/false, 60);
  auto second = std::async(std::launch::async, [&] { return error_of([&] { Rendezvous(client, 1, 3, 60).meet(); }); });
  await_condition([&] { return server->check({"etude/ask/1/3"}); });
  if (first_waits) {
    CHECK_THAT(error_of([&] { Rendezvous(server, 0, 3, 2).meet(); }), ContainsSubstring("rank 2 of 3 did not join"));
  }
  server.reset();
  CHECK_THAT(second.get(), ContainsSubstring(first_waits ? "rank 2 of 3 did not join" : "see why rank 0"));
}

}  // namespace
}  // namespace testing
