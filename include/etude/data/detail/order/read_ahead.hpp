// Asks the kernel for a rank's parts of the shards before they are needed, in the order of the files.
#pragma once

#include <fcntl.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <future>
#include <optional>

#include "etude/data/detail/order/mixture.hpp"

namespace etude::detail {

/// Batches by length take a window's members in no order. With read-ahead, the storage still sees them in order, and
/// the workers find them in the page cache.
class ReadAhead {
 public:
  explicit ReadAhead(std::shared_ptr<const Mixture> mixture) : mixture_(std::move(mixture)) {}
  ~ReadAhead() { cancelled_ = true; }

  /// Starts on these utterances, once the last request has been served.
  void request(Indices indices) {
    if (running_.valid()) {
      running_.wait();
    }
    running_ = std::async(std::launch::async, [this, indices = std::move(indices)]() mutable { advise(indices); });
  }

 private:
  /// A limit, so that the bytes that were read ahead are not evicted before their turn.
  static constexpr std::uint64_t kMostBytes = std::uint64_t{1} << 30U;
  /// The kernel cuts a larger request short.
  static constexpr std::uint64_t kPiece = std::uint64_t{128} << 10U;

  void advise(Indices& indices) const {
    std::ranges::sort(indices);
    std::optional<InputFile> shard;
    std::uint64_t bytes = 0;
    for (std::size_t i = 0; i < indices.size() && bytes < kMostBytes && !cancelled_; ++i) {
      try {
        const Utterance utterance = mixture_->at(indices[i]);
        if (!utterance.is_read_whole({})) {
          continue;
        }
        if (!shard || shard->path() != utterance.source) {
          shard.emplace(utterance.source);
        }
        for (std::uint64_t done = 0; done < utterance.bytes; done += kPiece) {
          ::posix_fadvise(shard->descriptor(), static_cast<off_t>(utterance.offset + done),
                          static_cast<off_t>(std::min(kPiece, utterance.bytes - done)), POSIX_FADV_WILLNEED);
        }
        bytes += utterance.bytes;
      } catch (const Error&) {
        shard.reset();  // the worker that needs the utterance meets the same fault, and reports it
      }
    }
  }

  std::shared_ptr<const Mixture> mixture_;
  std::atomic<bool> cancelled_ = false;
  std::future<void> running_;  // last, since destroying it waits for the thread
};

}  // namespace etude::detail
