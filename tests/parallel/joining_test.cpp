// Finding one's place in a job, and starting one.
#include "etude/core/detail/signals.hpp"
#include "etude/parallel/detail/comm/c10d_backend.hpp"
#include "etude/parallel/detail/comm/environment.hpp"
#include "support/ranks.hpp"
#include "support/waiting.hpp"

namespace testing {
namespace {

etude::detail::RankPlacement placed_by(const std::map<std::string, std::string>& variables) {
  return etude::detail::Environment(
             [&](const char* name) { return variables.contains(name) ? variables.at(name).c_str() : nullptr; })
      .placement();
}

TEST_CASE("the first host is found in each form of Slurm's node lists") {
  // The forms are those of the slurm.conf and scontrol manual pages.
  const auto [list, host] = GENERATE(table<std::string, std::string>({{"tux1", "tux1"},
                                                                      {"tux1,tux2", "tux1"},
                                                                      {"tux[1-2]", "tux1"},
                                                                      {"lx[15,18,32-33]", "lx15"},
                                                                      {"linux[0000-1023]", "linux0000"},
                                                                      {"rack[0-63]_blade[0-41]", "rack0_blade0"},
                                                                      {"node1,node[2-5,12]", "node1"},
                                                                      {"gpu-a-[07-09],gpu-b-1", "gpu-a-07"}}));
  CHECK(etude::detail::first_host(list) == host);
  CHECK_THAT(refusal_of([] { etude::detail::first_host("tux[1-"); }), ContainsSubstring("set MASTER_ADDR"));
}

TEST_CASE("srun's tasks find their places, and a batch script is alone") {
  std::map<std::string, std::string> slurm{{"SLURM_JOB_ID", "4242"},
                                           {"SLURM_PROCID", "0"},
                                           {"SLURM_NTASKS", "16"},
                                           {"SLURM_LOCALID", "0"},
                                           {"SLURM_JOB_NODELIST", "n[01-04]"}};
  CHECK(placed_by(slurm).size == 1);
  slurm["SLURM_STEP_ID"] = "4294967290";
  CHECK(placed_by(slurm).size == 1);
  slurm.insert({{"SLURM_STEP_NUM_TASKS", "8"}, {"SLURM_STEP_NODELIST", "n[03-04]"}});
  slurm["SLURM_STEP_ID"] = "0";
  slurm["SLURM_PROCID"] = "5";
  slurm["SLURM_LOCALID"] = "1";
  const etude::detail::RankPlacement task = placed_by(slurm);
  CHECK(std::tuple(task.rank, task.size, task.local_rank, task.address, task.store_served) ==
        std::tuple(5, 8, 1, "n03", false));
  slurm["SLURM_STEP_ID"] = "1";
  CHECK(placed_by(slurm).port != task.port);

  slurm.insert({{"RANK", "9"},
                {"WORLD_SIZE", "32"},
                {"LOCAL_RANK", "2"},
                {"MASTER_ADDR", "head"},
                {"MASTER_PORT", "77"},
                {"TORCHELASTIC_USE_AGENT_STORE", "True"}});
  const etude::detail::RankPlacement worker = placed_by(slurm);
  CHECK(std::tuple(worker.rank, worker.size, worker.local_rank, worker.address, worker.port, worker.store_served) ==
        std::tuple(9, 32, 2, "head", 77, true));
}

TEST_CASE("mpirun's variables are read, and wrong or missing ones are named") {
  std::map<std::string, std::string> mpi{
      {"OMPI_COMM_WORLD_RANK", "1"}, {"OMPI_COMM_WORLD_SIZE", "2"}, {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}};
  CHECK(placed_by(mpi).address == "127.0.0.1");
  mpi["OMPI_COMM_WORLD_LOCAL_SIZE"] = "1";
  CHECK_THAT(refusal_of([&] { placed_by(mpi); }), ContainsSubstring("MASTER_ADDR is not set"));
  CHECK(placed_by({{"PMI_RANK", "3"}, {"PMI_SIZE", "4"}, {"MPI_LOCALRANKID", "1"}, {"MASTER_ADDR", "a"}}).rank == 3);
  CHECK_THAT(refusal_of([] { placed_by({{"RANK", "2"}, {"WORLD_SIZE", "2"}}); }), ContainsSubstring("RANK is '2'"));
  CHECK_THAT(refusal_of([] { placed_by({{"RANK", "0"}}); }), ContainsSubstring("WORLD_SIZE is not set"));
  CHECK(placed_by({}).size == 1);
}

TEST_CASE("two jobs of Open MPI on one machine take a port each") {
  const auto port_of = [](const std::string& job, const std::string& rank) {
    return placed_by({{"OMPI_COMM_WORLD_RANK", rank},
                      {"OMPI_COMM_WORLD_SIZE", "2"},
                      {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"},
                      {"PMIX_NAMESPACE", job}})
        .port;
  };
  CHECK(port_of("1638662145", "0") == port_of("1638662145", "1"));
  CHECK(port_of("1638662145", "0") != port_of("1638727681", "0"));
}

TEST_CASE("a WORLD_SIZE of 1 that makes separate runs of mpirun's processes gets a warning") {
  const auto told = etude::testing::run_on_ranks(1, [](const etude::World& /*world*/) {
    ::setenv("WORLD_SIZE", "1", /*replace=*/1);
    ::setenv("OMPI_COMM_WORLD_SIZE", "4", /*replace=*/1);
    const TempDir dir;
    SavingRig rig{.saving = {.dir = dir.path()},
                  .parallel = etude::DdpPolicy{etude::World::from_env({.device = at::kCPU})}};
    rig.fit(make_net(), {.max_epoch = 1}, make_batches({2}));
    return json(rig.warnings());
  });
  CHECK_THAT(told[0].get<std::string>(), ContainsSubstring("has started 4 processes, but WORLD_SIZE is 1"));
}

TEST_CASE("a WORLD_SIZE that was exported before srun or mpirun leaves the rank to them") {
  std::map<std::string, std::string> slurm{
      {"SLURM_PROCID", "5"}, {"SLURM_STEP_NUM_TASKS", "8"}, {"WORLD_SIZE", "8"}, {"MASTER_ADDR", "head"}};
  CHECK(placed_by(slurm).rank == 5);
  slurm["WORLD_SIZE"] = "16";
  CHECK_THAT(refusal_of([&] { placed_by(slurm); }),
             ContainsSubstring("WORLD_SIZE is 16, but srun or mpirun has started 8"));
  CHECK(placed_by(
            {{"OMPI_COMM_WORLD_RANK", "1"}, {"OMPI_COMM_WORLD_SIZE", "2"}, {"WORLD_SIZE", "2"}, {"MASTER_ADDR", "a"}})
            .rank == 1);
  CHECK_THAT(refusal_of([] { placed_by({{"WORLD_SIZE", "2"}}); }), ContainsSubstring("RANK is not set"));
}

TEST_CASE("a program in the shell of srun --pty is alone, and the tasks of an srun in that shell are not") {
  const int terminal = ::posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
  REQUIRE((terminal >= 0 && ::unlockpt(terminal) == 0));
  const auto size_under_task = [terminal](const std::string& input, bool script) {
    // Without a script, the shell reads its commands from the terminal.
    const std::string_view commands = "echo $$\n";
    CHECK(::write(terminal, commands.data(), script ? 0 : commands.size()) >= 0);
    support::Process task(
        {"sh", "-c", script ? R"(exec 3<&0 <"$0"; echo $$; (cat <&3); :)" : R"(exec sh <"$0" 2>/dev/null)", input});
    return placed_by({{"SLURM_PROCID", "0"},
                      {"SLURM_STEP_NUM_TASKS", "8"},
                      {"SLURM_STEP_NODELIST", "n1"},
                      {"SLURM_PTY_PORT", "45418"},
                      {"SLURM_TASK_PID", task.read_line().value()}})
        .size;
  };
  CHECK(size_under_task("/dev/null", /*script=*/true) == 8);
  CHECK(size_under_task(::ptsname(terminal), /*script=*/true) == 8);
  CHECK(size_under_task(::ptsname(terminal), /*script=*/false) == 1);
  ::close(terminal);
}

TEST_CASE("a name that does not resolve yet is tried again until the time-out") {
  static int failures = 0;
  const auto look_up = [](const char* /*host*/, const char* port, const addrinfo* wanted, addrinfo** found) {
    return failures-- > 0 ? EAI_NONAME : ::getaddrinfo("127.0.0.1", port, wanted, found);
  };
  failures = 3;
  CHECK(etude::detail::resolve_host("master-0", 9, "MASTER_ADDR", 60, look_up)->ai_family == AF_INET);
  failures = 1000000;
  CHECK_THAT(refusal_of([&] { etude::detail::resolve_host("master-0", 9, "MASTER_ADDR", 0.1, look_up); }),
             ContainsSubstring("'master-0' within 0.1 s") && ContainsSubstring("check MASTER_ADDR"));
}

json train_on(const etude::World& world) {
  const auto net = make_net();
  etude::Trainer{net, etude::Sgd{}, etude::ConstantLr{}, etude::AnyParallelPolicy(etude::DdpPolicy{world})}.fit(
      make_batches({2, 3, 4}), {.max_epoch = 2, .accum_grad = 2 / world.size()});
  return weights_of(net);
}

const ChildProgram kHostsGroup("host's group", [](const json&) {
  using Gloo = c10d::ProcessGroupGloo;
  const etude::detail::RankPlacement place = etude::detail::Environment().placement();
  const etude::detail::StorePtr store = etude::detail::open_store(place.address, place.port, false, 60);
  const auto options = Gloo::Options::create();
  options->devices.push_back(Gloo::createDeviceForHostname("127.0.0.1"));
  ::setenv("GLOO_SOCKET_IFNAME", "lo", 1);
  const auto group = c10::make_intrusive<Gloo>(store, place.rank, place.size, options);
  const json weights = train_on(etude::adopt_group(group, store));
  std::vector sum{torch::ones({1})};
  group->allreduce(sum)->wait();
  return json{weights, sum[0].item<int>()};
});

TEST_CASE("a host hands over its own process group, and has it back afterwards", "[ranks]") {
  const json result = Job(kHostsGroup.command({}), 2).results()[1];
  CHECK(distance(result[0], train_on(etude::World(torch::kCPU))) < 1e-6);
  CHECK(result[1] == 2);
}

const RankProgram kTwoTrainers("two trainers", [](const Rank& rank) {
  SavingRig first = rank.rig("ddp");
  json seen;
  first.after = {[&](etude::Run&) {
    seen["other thread"] =
        std::async(std::launch::async, [&] { return error_of([&] { train_on(rank.world); }); }).get();
  }};
  seen["updates"] = first.fit(make_net(), {.max_epoch = 1}, make_batches({2, 3})).updates;
  seen["in turn"] = std::async(std::launch::async, train_on, rank.world).get();
  return seen;
});

TEST_CASE("two trainers share a World in turn, and are refused at once", "[ranks]") {
  const json seen = kTwoTrainers.run(2)[1];
  CHECK_THAT(seen["other thread"], ContainsSubstring("run them in turn"));
  CHECK(seen["updates"] == 1);
  CHECK(distance(seen["in turn"], train_on(etude::World(torch::kCPU))) < 1e-6);
}

/// Each rank has the folder under one path, in a working folder of its own. Rank 1 sees it only after 6 s, as on NFS:
/// longer than the 5 s for which a rank with another path waits.
const RankProgram kLateFolder("late folder", [](const Rank& rank) {
  const fs::path own = rank.dir / std::to_string(rank.number());
  fs::create_directories(own);
  fs::current_path(own);
  [[maybe_unused]] const auto appear = std::async(std::launch::async, [&] {
    if (rank.number() == 1) {
      std::this_thread::sleep_for(std::chrono::seconds(6));
      fs::create_directory_symlink(rank.dir / "0/exp", own / "exp");
    }
  });
  SavingRig rig = rank.rig("zero3");
  rig.saving.dir = "/proc/self/cwd/exp";
  return rig.fit(make_net(), {.max_epoch = 1}, make_batches({2, 3})).updates;
});

TEST_CASE("a rank waits for a folder that its file system is slow to show", "[ranks]") {
  CHECK(kLateFolder.run(2)[1] == 1);
}

const ChildProgram kSlowLauncher("slow launcher", [](const json&) {
  return etude::launch({.nproc = 2, .command = {"/bin/sh", "-c", "echo starting; exec cat"}}).status;
});

TEST_CASE("a signal that ends ranks which are still starting is a preemption") {
  support::Process launcher(kSlowLauncher.command({}));
  launcher.read_line();
  launcher.signal(SIGTERM);
  CHECK(ChildProgram::outcome(launcher)["result"] == 75);
}

/// It writes its process id, and then does what the job says for its rank: exit with a status, or wait for a signal.
const ChildProgram kLaunched("launched", [](const json& job) -> json {
  const etude::detail::SignalWatch signals;
  const etude::World world = etude::World::from_env({.device = torch::kCPU});
  std::cout << etude::detail::concat("pid ", ::getpid(), "\n") << std::flush;
  etude::Communicator(world).barrier();
  await_condition([&] { return !job[world.rank()].is_null() || etude::detail::SignalWatch::signal() != 0; });
  std::_Exit(job[world.rank()].is_null() ? 75 : job[world.rank()].get<int>());
});

const ChildProgram kLauncher("launcher", [](const json& job) {
  const etude::LaunchResult result =
      etude::launch({.nproc = 2, .command = kLaunched.command(job), .grace_seconds = 0.2});
  return json{result.status, result.failure};
});

TEST_CASE("the launcher passes signals on, ends all ranks when one fails, and leaves none behind", "[ranks]") {
  const auto outcome = [](const json& job, int signal) {
    support::Process launcher(kLauncher.command(job));
    const std::array pids{launcher.read_line().value().substr(4), launcher.read_line().value().substr(4)};
    launcher.signal(signal);
    json ended = ChildProgram::outcome(launcher, 30);  // which waits until no rank holds the pipe
    for (const std::string& pid : pids) {
      CHECK((signal == SIGKILL || !fs::exists("/proc/" + pid)));
    }
    return ended;
  };
  CHECK(outcome({0, 0}, 0)["result"] == json{0, ""});
  CHECK(outcome({nullptr, nullptr}, SIGTERM)["result"] == json{75, ""});
  CHECK(outcome({nullptr, 3}, 0)["result"] == json{3, "rank 1 exited with status 3"});
  CHECK(outcome({nullptr, nullptr}, SIGKILL)["status"] == 128 + SIGKILL);
  support::Process rank(kLauncher.command({0, 0}), {"RANK=0", "WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1"});
  CHECK_THAT(ChildProgram::outcome(rank)["error"],
             ContainsSubstring("another launcher") && ContainsSubstring("through torchrun"));
  CHECK_THAT(refusal_of([] { etude::launch({.command = {"/no/such/program"}}); }),
             ContainsSubstring("/no/such/program"));
}

}  // namespace
}  // namespace testing
