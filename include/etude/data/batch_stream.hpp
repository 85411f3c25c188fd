// Gives batches one by one.
#pragma once

#include <functional>
#include <optional>
#include <utility>

#include "etude/core/batch.hpp"

namespace etude {

/// One pass over a loader's batches. Dropping the stream stops the workers.
template <class Batch>
class BatchStream {
 public:
  /// `next` gives each batch, and then nothing.
  explicit BatchStream(std::function<std::optional<Loaded<Batch>>()> next) : next_(std::move(next)) {}

  /// The next batch with the utterances that it had to go without, or nothing at the end.
  std::optional<Loaded<Batch>> next_loaded() { return next_(); }

  /// A batch, or nothing at the end. Here an unreadable utterance is an InputError.
  std::optional<Batch> next() {
    std::optional<Loaded<Batch>> loaded = next_();
    if (loaded && !loaded->unreadable.empty()) {
      throw InputError(loaded->unreadable.front().reason);
    }
    return loaded ? std::move(loaded->batch) : std::nullopt;
  }

 private:
  std::function<std::optional<Loaded<Batch>>()> next_;
};

}  // namespace etude
