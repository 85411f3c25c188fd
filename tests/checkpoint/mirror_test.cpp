// The mirror, against rclone's own S3 server on loopback.
#include <netinet/in.h>
#include <sys/socket.h>

#include "etude/checkpoint/detail/mirror/server_side_copy.hpp"
#include "etude/checkpoint/detail/reader.hpp"
#include "support/process.hpp"
#include "support/ranks.hpp"
#include "support/waiting.hpp"

namespace testing {
namespace {

/// A port on loopback that is bound and not listened on. So a server may come and go there, while the kernel gives the
/// port to no other process.
class ReservedPort {
 public:
  ReservedPort() {
    const int on = 1;
    sockaddr_in address{.sin_family = AF_INET, .sin_port = 0, .sin_addr = {htonl(INADDR_LOOPBACK)}, .sin_zero = {}};
    socklen_t size = sizeof(address);
    REQUIRE(::setsockopt(socket_, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) == 0);
    REQUIRE(::bind(socket_, reinterpret_cast<sockaddr*>(&address), size) == 0);
    REQUIRE(::getsockname(socket_, reinterpret_cast<sockaddr*>(&address), &size) == 0);
    number_ = ntohs(address.sin_port);
  }
  ReservedPort(const ReservedPort&) = delete;
  ReservedPort& operator=(const ReservedPort&) = delete;
  ~ReservedPort() { ::close(socket_); }

  std::string address() const { return "127.0.0.1:" + std::to_string(number_); }

 private:
  int socket_ = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  int number_ = 0;
};

/// Serves a folder, and makes it this process's remote "store:".
class S3Server {
 public:
  S3Server() {
    fs::create_directory(root_ / "bucket");
    start();
    const std::map<std::string, std::string> settings{{"", "/dev/null"},
                                                      {"_STORE_TYPE", "s3"},
                                                      {"_STORE_PROVIDER", "Rclone"},
                                                      {"_STORE_ENDPOINT", "http://" + port_.address()},
                                                      {"_STORE_ACCESS_KEY_ID", "test"},
                                                      {"_STORE_SECRET_ACCESS_KEY", "test-secret"}};
    for (const auto& [name, value] : settings) {
      ::setenv(("RCLONE_CONFIG" + name).c_str(), value.c_str(), 1);
    }
    ::unsetenv("AWS_CA_BUNDLE");
  }

  void start() {
    process_.emplace(std::vector<std::string>{ETUDE_RCLONE, "serve", "s3", "--config=/dev/null",
                                              "--auth-key=test,test-secret", "--addr=" + port_.address(),
                                              root_.path()});
    std::string line;
    while (line.find("http://127.0.0.1:") == std::string::npos) {
      line = process_->read_line(30).value();
    }
  }

  void stop() { process_.reset(); }
  fs::path run() const { return root_ / "bucket/run"; }

  static SavingRig rig(const fs::path& dir, std::int64_t stop = -1) {
    return {.saving = {.dir = dir,
                       .save_interval = 3,
                       .keep_best = 1,
                       .average_best = 1,
                       .mirror = {.remote = "store:bucket/run",
                                  .rclone = ETUDE_RCLONE,
                                  .retry_seconds = 0.2,
                                  .wait_seconds = 100}},
            .after = preempt_at(stop)};
  }

 private:
  TempDir root_;
  ReservedPort port_;
  std::optional<support::Process> process_;
};

etude::Summary mirrored_fit(SavingRig& rig) {
  return rig.fit(make_net({.dropout = 0.1}), {.max_epoch = 3, .log_interval = 1}, noisy_loader(15), noisy_loader(6));
}

std::string mirror_refusal(SavingRig rig) {
  return error_of([&] { mirrored_fit(rig); });
}

TEST_CASE("the mirror gets a checkpoint's frozen weights and its best weights") {
  const S3Server server;
  const TempDir dir;
  const auto net = make_net();
  net->register_parameter("table", torch::ones({1 << 18}), /*requires_grad=*/false);
  S3Server::rig(dir.path()).fit(net, {.max_epoch = 1, .restore_best_weights = true}, noisy_loader(6), noisy_loader(3));
  REQUIRE(saved_updates(server.run()) == std::vector<std::int64_t>{2});
  for (const char* file : {"model.frozen.0.safetensors", "best.0.safetensors"}) {
    CHECK(fs::exists(etude::list_checkpoints(server.run()).back().path / file));
  }
}

/// For each checkpoint that has been given this file, by serial: the serial of the checkpoint that the request has
/// named as the source of a copy, or 0 if a request has carried the file's bytes. Takes rclone's dump of its requests.
std::map<int, int> sources_on_the_wire(const std::string& dump, const std::string& file) {
  const std::string folder = "bucket/run/checkpoints/";
  const std::string put = "PUT /" + folder;
  std::map<int, int> sources;
  for (std::size_t at = dump.find(put); at != std::string::npos; at = dump.find(put, at + 1)) {
    const std::string request = dump.substr(at, dump.find("\r\n\r\n", at) - at);
    if (request.find(file) > request.find('\n')) {
      continue;
    }
    const int serial = std::stoi(request.substr(put.size()));
    const std::size_t header = request.find("X-Amz-Copy-Source:");
    if (header == std::string::npos) {
      sources[serial] = 0;
    } else {
      sources.try_emplace(serial, std::stoi(request.substr(request.find(folder, header) + folder.size())));
    }
  }
  return sources;
}

TEST_CASE("each rank's frozen weights are uploaded twice, and then copied within the mirror", "[ranks]") {
  S3Server server;
  const TempDir dir;
  // This rclone dumps its requests, and refuses to copy from the storage into the sixth checkpoint.
  const fs::path rclone = dir.write("rclone", R"(#!/bin/sh
case "$*" in *store:*store:*-update-6) exit 1;; esac
exec ')" ETUDE_RCLONE R"(' --dump=headers --log-file="$0.dump" "$@"
)");
  fs::permissions(rclone, fs::perms::owner_all);
  const Tensor table = torch::arange(1 << 19, torch::kFloat).sin();
  const auto train = [&](const std::string& machine, std::int64_t epochs) {
    const auto on_rank = [&](const etude::World& world) {
      SavingRig rig = Rank{world, json::object(), dir.path()}.rig("fsdp", json::object(), machine);
      rig.saving.keep_latest = 3;
      rig.saving.export_excludes = {"table"};
      rig.saving.mirror = {.remote = "store:bucket/run", .rclone = rclone};
      const auto net = make_net();
      net->register_parameter("table", table.clone(), /*requires_grad=*/false);
      rig.fit(net, {.max_epoch = epochs}, noisy_loader(6));
      return json(rig.warnings());
    };
    return etude::testing::run_on_ranks(2, on_rank).front().get<std::string>();
  };
  const std::array<std::string, 2> files{"model.frozen.0.safetensors", "model.frozen.1.safetensors"};
  const auto sources = [&](int rank) { return sources_on_the_wire(read_file(dir / "rclone.dump"), files.at(rank)); };
  using Sources = std::map<int, int>;

  CHECK(train("first", 3).empty());
  CHECK(train("second", 4).empty());  // another machine goes on
  CHECK(saved_updates(server.run()) == std::vector<std::int64_t>{2, 3, 4});
  for (const int rank : {0, 1}) {
    // Of checkpoints that wait for one upload, the newest goes first.
    const bool in_order = sources(rank).at(1) == 0;
    CHECK(sources(rank) == Sources{{1, in_order ? 0 : 3}, {2, 0}, {3, in_order ? 1 : 0}, {4, 2}});
  }

  server.stop();  // it caches what its folder holds
  const fs::path third = server.run() / "checkpoints/000003-update-3";
  std::fstream(third / files[0]).seekp(1 << 19) << "bad";
  // Only the checksum may tell the damage. After a restart, the server gives times in whole seconds.
  const auto time = std::chrono::floor<std::chrono::seconds>(fs::file_time_type::clock::now());
  for (const fs::path& run : {server.run(), dir / "second"}) {
    fs::last_write_time(run / "checkpoints" / third.filename() / files[0], time);
  }
  fs::remove(third / files[1]);
  server.start();
  CHECK_THAT(train("second", 6), ContainsSubstring("cannot copy within store:bucket/run"));
  CHECK(saved_updates(server.run()) == std::vector<std::int64_t>{4, 5, 6});  // the source of 4 has been pruned
  const etude::detail::CheckpointReader last(etude::list_checkpoints(server.run()).back().path);
  CHECK(last.read("model", "table").equal(table));
}

TEST_CASE("a mirror without checksums copies no file, since the file may be damaged") {
  const S3Server server;
  const TempDir dir;
  // An encrypted remote has no checksums. With these settings and an empty password, its files stay readable.
  const std::map<std::string, std::string> settings{{"TYPE", "crypt"},
                                                    {"REMOTE", "store:bucket"},
                                                    {"PASSWORD", std::string(22, 'A')},
                                                    {"FILENAME_ENCRYPTION", "off"},
                                                    {"NO_DATA_ENCRYPTION", "true"},
                                                    {"SUFFIX", "none"}};
  for (const auto& [name, value] : settings) {
    ::setenv(("RCLONE_CONFIG_VAULT_" + name).c_str(), value.c_str(), 1);
  }
  dir.write("manifest.json", R"({"files": {"frozen": {"id": "a"}}})");
  dir.write("frozen", "right");
  fs::create_directories(server.run() / "checkpoints/source");
  std::ofstream(server.run() / "checkpoints/source/frozen") << "wrong";
  for (const std::string storage : {"store:bucket/run", "vault:run"}) {
    const etude::detail::RemoteFolder remote(
        {.dir = dir.path(), .mirror = {.remote = storage, .rclone = ETUDE_RCLONE}});
    etude::detail::NoticeQueue notices;
    etude::detail::ServerSideCopy copies(remote, notices);
    copies.add_source("source", dir.path());
    copies.fill(storage.substr(0, storage.find(':')), dir.path());
  }
  CHECK(read_file(server.run() / "checkpoints/store/frozen") == "right");
  CHECK(!fs::exists(server.run() / "checkpoints/vault/frozen"));
}

TEST_CASE("a new machine resumes from the mirror, which has outlasted an outage, and passes over an upload cut short") {
  S3Server server;
  const TempDir dir;
  SavingRig straight = S3Server::rig(dir / "straight");
  straight.saving.mirror = {};
  mirrored_fit(straight);

  SavingRig first = S3Server::rig(dir / "first");
  // This rclone leaves a mark when it fails. Status 3 only says that a folder is not there.
  first.saving.mirror.rclone = dir.write("rclone", "#!/bin/sh\n'" ETUDE_RCLONE R"(' "$@"
status=$?
case $status in 0|3) ;; *) : >"$0.failed";; esac
exit $status
)");
  fs::permissions(dir / "rclone", fs::perms::owner_all);
  first.after = {[&](etude::Run& run) {
    if (run.updates() == 2) {
      server.stop();
    } else if (run.updates() == 7) {
      await_condition([&] { return fs::exists(dir / "rclone.failed"); });
      server.start();
    } else if (run.updates() == 8) {
      run.request_preemption();
    }
  }};
  mirrored_fit(first);
  CHECK_THAT(first.warnings(),
             ContainsSubstring("cannot mirror to store:bucket/run") && !ContainsSubstring("lacks the end"));
  CHECK(saved_updates(server.run()) == saved_updates(dir / "first"));

  const fs::path cut_short = server.run() / "checkpoints/000099-update-12";
  fs::copy(etude::inspect_checkpoints(dir / "first").back().path, cut_short);
  fs::remove(cut_short / "manifest.json");
  server.stop();  // it caches what its folder holds
  server.start();
  SavingRig second = S3Server::rig(dir / "second");
  mirrored_fit(second);
  CHECK(second.warnings().empty());
  CHECK_THAT(second.log.notices.at(1).message, ContainsSubstring("after 8 updates"));
  CHECK(gap(weights_in(dir / "second/model.pt.avg1"), weights_in(dir / "straight/model.pt.avg1")) == 0);
  std::vector<nlohmann::json> rows = timeless_rows(dir / "second");
  std::erase_if(rows, [](const nlohmann::json& row) { return row["kind"] == "warning"; });  // of the outage
  CHECK(rows == timeless_rows(dir / "straight"));
  check_same_run(server.run(), dir / "second");
  CHECK(!fs::exists(cut_short / "state.json"));

  SavingRig back = S3Server::rig(dir / "first");
  mirrored_fit(back);
  CHECK_THAT(back.log.text(), ContainsSubstring("after 15 updates") && ContainsSubstring("update-8.set-aside"));
}

TEST_CASE("the mirror neither starts over in the dark nor takes another run's place") {
  S3Server server;
  const TempDir dir;
  fs::create_directory(server.run());
  std::ofstream(server.run() / "model.pt") << "someone else's";
  CHECK_THAT(mirror_refusal(S3Server::rig(dir / "owner")), ContainsSubstring("holds other files"));
  server.stop();
  etude::detail::remove_path(server.run());
  server.start();
  SavingRig owner = S3Server::rig(dir / "owner", 2);
  mirrored_fit(owner);
  SavingRig other = S3Server::rig(dir / "other", 4);
  other.saving.mirror = {};
  mirrored_fit(other);
  CHECK_THAT(mirror_refusal(S3Server::rig(dir / "other")), ContainsSubstring("holds another run"));
  SavingRig afresh = S3Server::rig(dir / "afresh");
  afresh.saving.resume = false;
  CHECK_THAT(mirror_refusal(std::move(afresh)), ContainsSubstring("resume is off"));
  CHECK(saved_updates(server.run()) == std::vector<std::int64_t>{2});

  server.stop();
  CHECK_THAT(mirror_refusal(S3Server::rig(dir / "new")), ContainsSubstring("cannot tell whether"));
  SavingRig alone = S3Server::rig(dir / "owner");
  alone.saving.mirror.wait_seconds = 0;
  CHECK(mirrored_fit(alone).updates == 15);
  CHECK_THAT(alone.warnings(), ContainsSubstring("lacks the end of the run"));
}

TEST_CASE("a bucket that is not there is refused and not created, and rclone's variables have no effect") {
  const S3Server server;
  const TempDir dir;
  SavingRig mistyped = S3Server::rig(dir / "exp");
  mistyped.saving.mirror.remote = "store:buckte/run";
  CHECK_THAT(mirror_refusal(std::move(mistyped)), ContainsSubstring("there is no bucket store:buckte"));
  CHECK(!fs::exists(server.run() / "../../buckte"));

  ::setenv("RCLONE_PROGRESS", "true", 1);
  SavingRig rig = S3Server::rig(dir / "exp", 2);
  const std::string error = error_of([&] { mirrored_fit(rig); });
  ::unsetenv("RCLONE_PROGRESS");
  CHECK(error == "(no error)");
  CHECK(saved_updates(server.run()) == std::vector<std::int64_t>{2});
}

}  // namespace
}  // namespace testing
