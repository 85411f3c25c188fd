// etude-asr under launchers and their signals, and on a full disk.
#include <sys/stat.h>

#include "support/python.hpp"
#include "support/saving.hpp"
#include "support/tones.hpp"
#include "support/waiting.hpp"

namespace testing {
namespace {

TEST_CASE("a signal while etude-asr is still reading its data ends it with 75") {
  const TempDir dir;
  tone_training(dir);
  const int signal = GENERATE(SIGTERM, SIGUSR1);
  const std::string ranks = GENERATE("1", "2");
  REQUIRE(::mkfifo((dir / "slow.jsonl").c_str(), 0600) == 0);
  support::Process process(
      tone_training(dir, {"--nproc", ranks, "++valid_data_set_list=" + (dir / "slow.jsonl").string()}));
  int pipe = -1;  // it opens once a rank is reading
  await_condition([&] { return (pipe = ::open((dir / "slow.jsonl").c_str(), O_WRONLY | O_NONBLOCK)) >= 0; });
  process.signal(signal);
  CHECK(process.wait() == 75);
  ::close(pipe);
}

TEST_CASE("under torchrun, the wrapper makes the ranks save on either signal, and exits with 75", "[peer]") {
  require_python("torch");
  const TempDir dir;
  const fs::path torchrun = dir.write("torchrun", "#!/bin/sh\nexec \"$PYTHON\" -m torch.distributed.run \"$@\"\n");
  fs::permissions(torchrun, fs::perms::owner_exec, fs::perm_options::add);
  std::vector<std::string> command{"bash",
                                   (ETUDE_SOURCE_DIR "/examples/cluster/preemptible.sh"),
                                   torchrun,
                                   "--rdzv-backend=c10d",
                                   "--rdzv-endpoint=127.0.0.1:0",
                                   "--local-addr=127.0.0.1",
                                   "--nproc-per-node=2",
                                   "--no-python"};
  std::ranges::copy(tone_training(dir, {"++train_conf.max_epoch=10000"}), std::back_inserter(command));
  for (const int signal : {SIGTERM, SIGUSR1}) {
    support::Process process(command, {"PYTHON=" + python(), "GLOO_SOCKET_IFNAME=lo"});
    while (!process.read_line().value().starts_with("valid ")) {
    }
    process.signal(signal);
    CHECK(process.wait() == 75);
    const auto summary = nlohmann::json::parse(read_file(dir / "exp/summary.json"));
    CHECK(summary["status"] == "preempted");
    CHECK(summary["updates"] == saved_updates(dir / "exp").back());
  }
}

TEST_CASE("a restart on a full disk says what to do, and then goes on") {
  const TempDir dir;
  output_of(tone_training(dir, {"++train_conf.max_epoch=1", "++train_conf.log_interval=1"}));
  for (const auto& events : fs::directory_iterator(dir / "exp/tensorboard/train")) {
    std::ofstream(events.path(), std::ios::app) << std::string(5000, 'x');  // from after the checkpoint
  }
  const std::vector<std::string> again = tone_training(dir, {"++train_conf.max_epoch=2"});
  std::vector<std::string> limited{"bash", "-c", R"(trap "" XFSZ; ulimit -f 4; exec "$@")", "bash"};
  limited.insert(limited.end(), again.begin(), again.end());
  CHECK_THAT(output_of(limited, 1), ContainsSubstring("cannot write ") && ContainsSubstring("free space") &&
                                        !ContainsSubstring("filesystem error"));
  CHECK_THAT(output_of(again), ContainsSubstring("resuming from"));
}

}  // namespace
}  // namespace testing
