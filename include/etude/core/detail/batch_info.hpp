// Counts a batch of any type, and names it in a message.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "etude/core/batch.hpp"
#include "etude/core/report.hpp"
#include "etude/core/step_output.hpp"

namespace etude::detail {

/// What is remembered of a batch until its update's outcome has been read.
struct BatchInfo {
  std::int64_t index = 0;  // its place in the epoch's order
  std::vector<std::string> keys{};
  std::vector<std::vector<std::int64_t>> shapes{};
  std::optional<std::int64_t> utterances{};
  std::int64_t frames = 0;
  std::int64_t padded_frames = 0;
  /// The utterances that the loader had to leave out, and whether the whole batch was left out.
  std::vector<Reject> unreadable{};
  bool empty = false;
  TermWeights term_weights{};
  std::map<std::string, double> hours{};
  /// Why the batch's loss is infinite, where one of etude's losses has found the cause.
  std::string fault{};
  /// Whether layer drop has skipped a trainable layer, whose weights therefore get no gradient.
  bool skipped_layer = false;
  /// Whether no trainable layer had run before such a layer, so that the loss may rightly have no gradient.
  bool may_lack_gradient = false;

  /// The batch whose training step this thread is in, if any. A loss that the user's forward calls has no other way to
  /// it.
  static inline thread_local BatchInfo* in_forward = nullptr;

  std::string describe() const {
    std::vector<std::string> sizes;
    sizes.reserve(shapes.size());
    for (const auto& shape : shapes) {
      sizes.push_back(concat(at::IntArrayRef(shape)));
    }
    return concat("batch ", index + 1, keys.empty() ? "" : " (" + list_of(keys) + ")",
                  sizes.empty() ? "" : " of shapes " + list_of(sizes, 4), fault.empty() ? "" : ", in which " + fault);
  }
};

template <class T>
concept Strings = std::ranges::range<T> && std::convertible_to<std::ranges::range_value_t<T>, std::string_view>;

template <class Batch>
void add_shapes(const Batch& batch, BatchInfo& info) {
  if constexpr (requires { info.shapes = batch.shapes(); }) {
    info.shapes = batch.shapes();
  } else {
    for_each_leaf(batch, [&]<class Leaf>(const Leaf& leaf) {
      if constexpr (std::same_as<Leaf, at::Tensor>) {
        if (leaf.defined()) {
          info.shapes.push_back(leaf.sizes().vec());
        }
      }
    });
  }
}

/// Reads whichever of `keys`, `size()`, `frames()`, `padded_frames()` and `shapes()` the batch has.
template <class Batch>
BatchInfo info_of(const Batch& batch) {
  BatchInfo info;
  add_shapes(batch, info);
  if constexpr (requires { requires Strings<decltype(batch.keys)>; }) {
    info.keys = {batch.keys.begin(), batch.keys.end()};
    if (!info.keys.empty()) {
      info.utterances = std::ssize(info.keys);
    }
  }
  // A container's size() counts its tensors, which need not be utterances.
  if constexpr (!std::ranges::range<Batch> && requires { info.utterances = batch.size(); }) {
    info.utterances = static_cast<std::int64_t>(batch.size());
  } else if constexpr (std::same_as<Batch, at::Tensor> || is_example<Batch> || TupleLike<Batch>) {
    if (!info.shapes.empty() && !info.shapes[0].empty()) {
      info.utterances = info.shapes[0][0];
    }
  }
  if constexpr (requires { info.frames = batch.frames(); }) {
    info.frames = static_cast<std::int64_t>(batch.frames());
  }
  if constexpr (requires { info.padded_frames = batch.padded_frames(); }) {
    info.padded_frames = static_cast<std::int64_t>(batch.padded_frames());
  }
  return info;
}

}  // namespace etude::detail
