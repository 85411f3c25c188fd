// A job's connections: a Gloo group for agreeing, and groups on the device for gradients and weights.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "etude/core/detail/bytes.hpp"
#include "etude/core/detail/comm_backend.hpp"
#include "etude/core/world.hpp"
#include "etude/parallel/detail/comm/gloo.hpp"
#include "etude/parallel/detail/comm/process_group.hpp"

namespace etude::detail {

struct BackendSetup {
  WatchdogOptions watchdog{};
  /// For setting groups up.
  StorePtr store{};
  at::Device device = at::kCPU;
  /// This machine's address for Gloo; if empty, the address of its host name.
  std::string address{};
};

class C10dBackend final : public CommBackend {
 public:
  /// Takes each rank's request; a rank that is only helping sends an empty request.
  using Service = std::function<void(const std::vector<std::string>&)>;

  explicit C10dBackend(const BackendSetup& options)
      : options_(options),
        watchdog_(options.watchdog),
        control_(make_backend("control", options.watchdog.rank, options.watchdog.size, at::kCPU), watchdog_,
                 agreements_) {
    if (options.watchdog.hosts_group) {
      groups_[{1, size()}] = ProcessGroup(options.watchdog.hosts_group, watchdog_, transfers_);
    }
    wait_until_all_connect();
  }

  int rank() const { return options_.watchdog.rank; }
  int size() const { return options_.watchdog.size; }
  const Traffic& agreements() const override { return agreements_; }
  const Traffic& transfers() const override { return transfers_; }

  /// This rank's group of `count` ranks that are `stride` apart. All ranks ask together.
  ProcessGroup group(int stride, int count) {
    if (count > 1 && !groups_.contains({stride, count})) {
      const int place = rank() / stride % count;
      const std::string name = concat("data/", stride, "/", count, "/", rank() - (place * stride));
      groups_[{stride, count}] = ProcessGroup(make_backend(name, place, count, options_.device), watchdog_, transfers_);
      wait_until_all_connect();
    }
    return groups_[{stride, count}];
  }

  void set_service(Service service) { service_ = std::move(service); }
  bool has_service() const { return service_ != nullptr; }

  /// For a failure that leaves this rank out of step with the others for good.
  [[noreturn]] void abandon(const std::string& why) { watchdog_.give_up(failure_text(why), "gave up"); }

  std::vector<nlohmann::json> all_gather_object(Topic topic, const nlohmann::json& own) override {
    return (this->*exchange_objects_)(topic, own);
  }

  void all_reduce(const at::Tensor& tensor, bool maximum) override {
    const ProcessGroup all = group(1, size());
    all.wait(all.all_reduce(tensor, maximum ? c10d::ReduceOp::MAX : c10d::ReduceOp::SUM));
  }

  void broadcast(const at::Tensor& tensor, int from) override {
    const ProcessGroup all = group(1, size());
    all.wait(all.broadcast(tensor, from));
  }

  void all_gather(const at::Tensor& whole) override {
    const ProcessGroup all = group(1, size());
    all.wait(all.all_gather(whole));
  }

  /// An all-gather of bytes.
  std::vector<std::string> exchange(Topic topic, const std::string& message) {
    while (true) {
      std::vector<Frame> frames = all_gather_frames({topic, message}, watchdog_.timeout());
      throw_if_failed(frames);
      const bool service = std::ranges::find(frames, Topic::service, &Frame::topic) != frames.end();
      std::vector<std::string> messages;
      for (Frame& frame : frames) {
        if (!service && frame.topic != topic) {
          failing_ = true;
          throw Error(concat("rank ", rank(), " and rank ", messages.size(), " are out of step during ",
                             watchdog_.activity(), ": every rank must make the same calls to fit and validate"));
        }
        messages.push_back(service && frame.topic != Topic::service ? "" : std::move(frame.message));
      }
      if (service) {
        serve(messages);
      }
      if (!service || topic == Topic::service) {
        return messages;
      }
    }
  }

  void broadcast_failure(const std::exception_ptr& failure) noexcept override {
    if (std::exchange(failing_, false) || !intact()) {
      return;
    }
    try {
      const auto [kind, message] = describe(failure);
      // Ranks that are in the midst of something long, or wait for this rank's gradients, are told through the store.
      all_gather_frames({Topic::failure, kind + failure_text(message)}, std::min(watchdog_.timeout(), 10.0),
                        failure_text(message));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller has the failure that matters
    }
  }

  bool failing() const override { return failing_ || !intact(); }
  double timeout() const override { return watchdog_.timeout(); }
  bool intact() const override { return watchdog_.intact(); }
  void require_intact() const override { watchdog_.require_intact(); }

  void flush() override {
    if (const BackendPtr& hosts = options_.watchdog.hosts_group;
        options_.device.is_cuda() || (hosts && is_nccl(*hosts))) {
      watchdog_.flush();
      exchange(Topic::end, "");
    }
  }

  void set_activity(const std::string& activity) override { watchdog_.set_activity(activity); }

  void enter() override {
    if (std::thread::id none;
        !user_.compare_exchange_strong(none, std::this_thread::get_id()) && none != std::this_thread::get_id()) {
      throw Error("two trainers are using this World at once, so the ranks would fall out of step: run them in turn");
    }
    if (++depth_ == 1) {  // a callback may validate with a second trainer
      watchdog_.detector().set_listening(true);
      set_activity("its start");
    }
    if (!intact()) {
      leave();
      watchdog_.require_intact();
    }
  }

  void leave() noexcept override {
    if (--depth_ == 0) {
      watchdog_.detector().set_listening(false);
      set_activity("the program's own code, outside the trainer");
      user_ = std::thread::id();
    }
  }

 private:
  /// Every exchange starts with frames of one size, so that any two can meet. A longer message follows apart.
  static constexpr std::size_t kFrameBytes = 512;
  static constexpr std::size_t kHeaderBytes = 5;

  struct Frame {
    Topic topic;
    std::string message;
  };

  std::vector<nlohmann::json> exchange_objects(Topic topic, const nlohmann::json& own) {
    std::string message;
    nlohmann::json::to_msgpack(own, message);
    std::vector<nlohmann::json> all;
    for (const std::string& theirs : exchange(topic, message)) {
      all.push_back(nlohmann::json::from_msgpack(theirs));
    }
    return all;
  }

  BackendPtr make_backend(const std::string& name, int place, int count, at::Device device) {
    const StorePtr store = under(name, options_.store);
    const auto timeout =
        as_duration(watchdog_.timeout() + 15);  // the watchdog has the better message, so it goes first
    return watchdog_.adopt(device.is_cuda() ? make_nccl(store, place, count, timeout)
                                            : make_gloo(store, place, count, timeout, options_.address));
  }

  /// A rank that has connected may end at once, and rank 0 would take the store from the ranks that still read it.
  void wait_until_all_connect() { exchange(Topic::start, ""); }

  std::string failure_text(const std::string& message) const {
    return concat("rank ", rank(), " failed during ", watchdog_.activity(), ": ", message);
  }

  /// "I" for an InputError and "E" for any other, and the message.
  static std::pair<std::string, std::string> describe(const std::exception_ptr& failure) {
    try {
      std::rethrow_exception(failure);
    } catch (const InputError& error) {
      return {"I", error.what()};
    } catch (const std::exception& error) {
      return {"E", message_of(error)};
    } catch (...) {
      return {"E", "an exception that is no std::exception"};
    }
  }

  void throw_if_failed(const std::vector<Frame>& frames) {
    const auto failed = std::ranges::find(frames, Topic::failure, &Frame::topic);
    if (failed == frames.end()) {
      return;
    }
    failing_ = true;
    if (failed->message.starts_with("I")) {
      throw InputError(failed->message.substr(1));
    }
    throw Error(failed->message.substr(1));
  }

  void serve(const std::vector<std::string>& requests) {
    try {
      service_(requests);
    } catch (const std::exception& error) {
      abandon(message_of(error));  // the others have begun collectives that this rank cannot join
    }
  }

  /// All ranks' bytes, each padded to `width`.
  at::Tensor all_gather_bytes(std::string_view own, std::size_t width, double seconds, const std::string& cause) {
    at::Tensor all = at::zeros({size() * static_cast<std::int64_t>(width)}, at::kByte);
    own.copy(static_cast<char*>(all.mutable_data_ptr()) + (rank() * width), width);
    watchdog_.await(*control_.all_gather(all), seconds, cause);
    return all;
  }

  std::vector<Frame> all_gather_frames(const Frame& own, double seconds, const std::string& cause = "") {
    const auto part = [this](const at::Tensor& all, int other) {
      const std::size_t width = all.nbytes() / size();
      return std::string_view(static_cast<const char*>(all.const_data_ptr()) + (other * width), width);
    };
    const std::string header = static_cast<char>(own.topic) + little_endian<std::uint32_t>(own.message.size());
    const at::Tensor heads = all_gather_bytes(header + own.message.substr(0, kFrameBytes), kFrameBytes, seconds, cause);
    std::size_t longest = 0;
    for (int other = 0; other < size(); ++other) {
      longest = std::max<std::size_t>(longest, number_at<std::uint32_t>(part(heads, other), 1));
    }
    const bool fits = longest <= kFrameBytes - kHeaderBytes;
    const at::Tensor bodies = fits ? heads : all_gather_bytes(own.message, longest, seconds, cause);
    std::vector<Frame> frames;
    frames.reserve(size());
    for (int other = 0; other < size(); ++other) {
      const std::string_view head = part(heads, other);
      frames.push_back(
          {static_cast<Topic>(head[0]),
           std::string(part(bodies, other).substr(fits ? kHeaderBytes : 0, number_at<std::uint32_t>(head, 1)))});
    }
    return frames;
  }

  // g++ optimises all that an override calls, even in a program that joins no job. This keeps MessagePack out of such a
  // program.
  decltype(&C10dBackend::exchange_objects) exchange_objects_ = &C10dBackend::exchange_objects;
  BackendSetup options_;
  Traffic agreements_;
  Traffic transfers_;
  Watchdog watchdog_;
  ProcessGroup control_;
  std::map<std::pair<int, int>, ProcessGroup> groups_;
  Service service_;
  bool failing_ = false;
  std::atomic<std::thread::id> user_;
  int depth_ = 0;
};

/// Null for a process that is alone.
inline C10dBackend* c10d_backend_of(const World& world) { return static_cast<C10dBackend*>(backend_of(world)); }

}  // namespace etude::detail
