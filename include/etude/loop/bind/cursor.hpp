// Walks a data source of any kind, from a given place and with a given stride.
#pragma once

#include <torch/data/dataloader/base.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <ranges>
#include <stop_token>
#include <type_traits>
#include <vector>

#include "etude/core/batch.hpp"
#include "etude/core/data_sharding.hpp"
#include "etude/core/report.hpp"

namespace etude::detail {

/// `torch::data` loaders come as pointers, and any source may be in a wrapper that says how the ranks share its
/// batches.
template <class Source>
auto& source_of(Source& source) {
  if constexpr (requires { source.sharded_source; }) {
    return source_of(source.sharded_source);
  } else if constexpr (requires { source.begin(); } || !requires { source->begin(); }) {
    return source;
  } else {
    return *source;
  }
}

template <class T>
concept Iterable = requires(T& source) { *std::begin(source), std::begin(source) != std::end(source); };

template <class Source>
using BatchOf = std::remove_cvref_t<decltype(*std::begin(std::declval<Source&>()))>;

template <class Source>
constexpr bool check_source() {
  constexpr bool ok = Iterable<std::remove_reference_t<decltype(source_of(std::declval<Source&>()))>>;
  static_assert(ok,
                "etude: data must be something with begin() and end() over batches, such as an etude::Loader, a "
                "std::vector of batches or a torch::data loader");
  return ok;
}

template <class Given>
constexpr bool check_training_source() {
  using Source = std::remove_reference_t<decltype(source_of(std::declval<Given&>()))>;
  constexpr bool stuck = requires(std::remove_const_t<Source>& source) { source.set_epoch(0); } &&
                         !requires(Source& source) { source.set_epoch(0); };
  static_assert(!stuck,
                "etude: the training data is const, so its set_epoch cannot be called and every epoch would be alike: "
                "drop the const");
  return check_source<Given>();
}

template <class Given>
DataSharding sharding_of(Given& given) {
  using Source = std::remove_reference_t<decltype(source_of(given))>;
  if constexpr (requires { given.sharded_source; }) {
    return given.sharding;
  } else if constexpr (requires(Source& source) { source.stream(0, 1, at::kCPU); }) {
    return DataSharding::round_robin;
  } else {
    return std::ranges::random_access_range<Source> && std::ranges::sized_range<Source> ? DataSharding::round_robin
                                                                                        : DataSharding::unspecified;
  }
}

template <class Source>
std::optional<std::int64_t> size_of(Source& source) {
  if constexpr (requires { static_cast<std::int64_t>(std::size(source)); }) {
    return static_cast<std::int64_t>(std::size(source));
  } else if constexpr (requires { source.size_if_known(); }) {
    return source.size_if_known();
  } else {
    return std::nullopt;
  }
}

template <class Source>
std::vector<Reject> rejects_of(const Source& source) {
  if constexpr (requires { std::vector<Reject>(source.rejects()); }) {
    return source.rejects();
  } else {
    return {};
  }
}

/// A `torch::data` loader with workers refuses `begin()` after a pass that stopped early, until its jobs are drained.
template <class Dataset, class Batch, class Request>
void drain(torch::data::DataLoaderBase<Dataset, Batch, Request>* loader) {
  struct Access : torch::data::DataLoaderBase<Dataset, Batch, Request> {
    static auto shuttle() { return &Access::shuttle_; }
  };
  (loader->*Access::shuttle()).drain();
}
inline void drain(const void* /*any other source*/) {}

/// Whether all of a source's batches exist at once, as a container's do. A view may refer to a single batch that the
/// view refills.
template <class Source>
concept StoresBatches = std::ranges::contiguous_range<Source> || requires { typename Source::allocator_type; };

/// Gives the next batch, or nothing at the end.
template <class Batch>
using Cursor = std::function<std::optional<Loaded<Batch>>()>;

/// Batches `first`, `first + stride`, ... An iterator may write each batch into the same memory, so the iterator is not
/// advanced until the next batch is asked for. `before_draw(index)` is called before the source makes a batch.
template <class Source>
Cursor<BatchOf<Source>> open_cursor(Source& source, std::int64_t first, std::int64_t stride, at::Device device,
                                    const std::function<void(std::int64_t)>& before_draw, const std::stop_token& stop) {
  using Batch = BatchOf<Source>;
  if constexpr (requires { source.stream(first, stride, device, stop).next_loaded(); }) {
    return [stream = source.stream(first, stride, device, stop)]() mutable { return stream.next_loaded(); };
  } else if constexpr (requires { source.stream(first, stride, device).next_loaded(); }) {
    return [stream = source.stream(first, stride, device)]() mutable { return stream.next_loaded(); };
  } else if constexpr (std::ranges::random_access_range<Source> && std::ranges::sized_range<Source>) {
    return [&source, next = first, stride, before_draw]() mutable -> std::optional<Loaded<Batch>> {
      if (next >= std::ranges::ssize(source)) {
        return std::nullopt;
      }
      before_draw(next);
      return Loaded<Batch>{std::ranges::begin(source)[std::exchange(next, next + stride)], {}, StoresBatches<Source>};
    };
  } else {
    drain(&source);
    before_draw(0);
    auto at = std::make_shared<decltype(std::begin(source))>(std::begin(source));
    return [&source, at, index = std::int64_t{0}, next = first, stride, before_draw,
            stop]() mutable -> std::optional<Loaded<Batch>> {
      for (; index < next && *at != std::end(source); ++*at) {
        if (stop.stop_requested()) {
          return std::nullopt;
        }
        before_draw(++index);
      }
      next += stride;
      return *at != std::end(source) ? std::optional(Loaded<Batch>{**at, {}, StoresBatches<Source>}) : std::nullopt;
    };
  }
}

}  // namespace etude::detail
