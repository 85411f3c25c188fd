// A second stream, on which the next batch is copied to a GPU while the present batch is trained on.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <unordered_map>

namespace etude::detail {

class CopyStream {
 public:
  explicit CopyStream(at::Device device)
      : main_(c10::impl::VirtualGuardImpl(device.type()).getStream(device)), side_(stream_for(device)) {}

  /// The copy may be given memory that an earlier batch has freed, so it waits for the work queued until now.
  c10::Stream after_queued_work() const {
    event_on(main_).block(side_);
    return side_;
  }

  /// Makes the work queued from now on wait for the copies.
  void join() const { event_on(side_).block(main_); }

  /// Makes the host wait for the copies, which may be reading a source's own pinned memory.
  void synchronize() const { event_on(side_).synchronize(); }

 private:
  static c10::Event event_on(const c10::Stream& stream) {
    c10::Event event(stream.device_type());
    event.record(stream);
    return event;
  }

  /// The allocator caches memory for each stream apart, so all of a thread's passes use the same stream.
  static c10::Stream stream_for(at::Device device) {
    static thread_local std::unordered_map<at::Device, c10::Stream> streams;
    if (!streams.contains(device)) {
      const c10::impl::VirtualGuardImpl backend(device.type());
      streams.emplace(device, backend.getStreamFromGlobalPool(device, /*isHighPriority=*/false));
    }
    return streams.at(device);
  }

  c10::Stream main_;
  c10::Stream side_;
};

}  // namespace etude::detail
