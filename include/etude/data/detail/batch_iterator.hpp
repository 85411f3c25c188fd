// Lets a loader be used as a range.
#pragma once

#include <iterator>

#include "etude/data/batch_stream.hpp"

namespace etude::detail {

/// A single-pass iterator over a BatchStream, for a range-based `for`.
template <class Batch>
class BatchIterator {
 public:
  using value_type = Batch;
  using difference_type = std::ptrdiff_t;

  explicit BatchIterator(BatchStream<Batch> stream) : stream_(std::move(stream)), batch_(stream_.next()) {}

  const Batch& operator*() const { return batch_.value(); }
  BatchIterator& operator++() {
    batch_ = stream_.next();
    return *this;
  }
  void operator++(int) { ++*this; }
  bool operator==(std::default_sentinel_t /*end*/) const { return !batch_; }

 private:
  BatchStream<Batch> stream_;
  std::optional<Batch> batch_;
};

}  // namespace etude::detail
