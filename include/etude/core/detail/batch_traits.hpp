// Walks and moves a batch of any supported type.
#pragma once

#include <c10/core/InferenceMode.h>
#include <torch/data/example.h>
#include <torch/types.h>

#include <concepts>
#include <optional>
#include <ranges>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

#include "etude/core/detail/scoped_value.hpp"
#include "etude/core/error.hpp"

namespace etude::detail {
namespace adl {

// Hides etude::to_device, so that only an overload beside the batch's type is found.
void to_device() = delete;

template <class T>
concept HasOverload = requires(const T& batch, at::Device device) {
  { to_device(batch, device) } -> std::convertible_to<T>;
};

template <class T>
T call_overload(const T& batch, at::Device device) {
  return to_device(batch, device);
}

}  // namespace adl

template <class T>
concept HasTo = requires(T& batch, at::Device device) { batch.to(device); };

template <class T>
concept HoldsNoTensor = std::is_arithmetic_v<T> || std::is_enum_v<T> || std::convertible_to<T, std::string_view> ||
                        std::same_as<T, torch::data::example::NoTarget>;

template <class T>
concept TupleLike = requires { typename std::tuple_size<T>::type; };

template <class T>
inline constexpr bool is_optional = false;
template <class T>
inline constexpr bool is_optional<std::optional<T>> = true;

template <class T>
inline constexpr bool is_example = false;
template <class Data, class Target>
inline constexpr bool is_example<torch::data::Example<Data, Target>> = true;

/// Calls `visit` on each part of a standard container that is neither a container itself nor a plain value.
template <class T, class Visit>
void for_each_leaf(T& value, const Visit& visit) {
  using Plain = std::remove_const_t<T>;
  if constexpr (HoldsNoTensor<Plain>) {
    return;
  } else if constexpr (HasTo<Plain> || adl::HasOverload<Plain>) {  // NOLINT(bugprone-branch-clone): it goes first
    visit(value);
  } else if constexpr (is_optional<Plain>) {
    if (value) {
      for_each_leaf(*value, visit);
    }
  } else if constexpr (is_example<Plain>) {
    for_each_leaf(value.data, visit);
    if constexpr (requires { value.target; }) {
      for_each_leaf(value.target, visit);
    }
  } else if constexpr (std::ranges::range<Plain>) {
    if constexpr (!HoldsNoTensor<std::ranges::range_value_t<Plain>>) {
      for (auto& item : value) {
        for_each_leaf(item, visit);
      }
    }
  } else if constexpr (TupleLike<Plain>) {
    std::apply([&](auto&... items) { (for_each_leaf(items, visit), ...); }, value);
  } else {
    visit(value);
  }
}

/// Page-locked memory is what lets a copy to a GPU run while the host goes on.
inline at::Tensor pinned(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cpu() || tensor.layout() != at::kStrided) {
    return tensor;
  }
  return (tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous()).pin_memory();
}

/// What a batch's `to` or `pin_memory` may return: the batch, or, if the member is inherited, that base of it.
template <class Result, class Batch>
concept Replaces =
    std::is_class_v<Result> && (std::derived_from<Batch, Result> || std::is_assignable_v<Batch&, Result>);

template <class Batch, Replaces<Batch> Result>
void replace(Batch& batch, Result result) {
  if constexpr (std::derived_from<Batch, Result>) {
    static_cast<Result&>(batch) = std::move(result);
  } else {
    batch = std::move(result);
  }
}

/// Moves a batch by its member `to`, which works in place or returns the result.
template <class Batch>
void call_to(Batch& batch, at::Device device) {
  using Result = std::remove_const_t<decltype(batch.to(device))>;
  if constexpr (adl::HasOverload<Batch> && std::is_class_v<Result> && !std::same_as<Result, Batch>) {
    batch = adl::call_overload(batch, device);  // the overload moves the whole batch, and the member only a part
  } else if constexpr (Replaces<Result, Batch>) {
    replace(batch, batch.to(device));
  } else if constexpr (std::is_class_v<Result> && HasTo<const Batch>) {
    if (!device.is_cpu()) {
      throw Error(
          "the batch's `to` returns another type, so the batch would stay on the host: make it return the batch");
    }
  } else {
    batch.to(device);
  }
}

/// Carries `move_batch`'s `copy` through a user's `to(device)`, whose signature has no room for the flag, to the calls
/// of `etude::to_device` that the user's function makes.
inline thread_local bool copy_within_to = false;

/// With `copy`, a tensor that is on the device already is copied too, since its source may overwrite that tensor.
template <class T>
T move_batch(T batch, at::Device device, bool copy) {
  for_each_leaf(batch, [device, copy]<class Leaf>(Leaf& leaf) {
    if constexpr (std::same_as<Leaf, at::Tensor>) {
      // Backward could not keep a tensor that the host has made under InferenceMode.
      if (leaf.defined() && leaf.device() == device &&
          (copy || (leaf.is_inference() && !c10::InferenceMode::is_enabled()))) {
        leaf = leaf.clone();
      } else if (leaf.defined() && leaf.device() != device) {
        leaf = device.is_cuda() ? pinned(leaf).to(device, /*non_blocking=*/true) : leaf.to(device);
      }
    } else if constexpr (HasTo<Leaf> || adl::HasOverload<Leaf>) {
      const ScopedValue within_to(copy_within_to, copy);
      if constexpr (HasTo<Leaf>) {
        call_to(leaf, device);
      } else {
        leaf = adl::call_overload(leaf, device);
      }
    } else {
      static_assert(sizeof(Leaf) == 0,
                    "etude: the trainer cannot move this batch to a device. Give its type a member `Batch "
                    "to(torch::Device) const`, or declare `Batch to_device(const Batch&, torch::Device)` beside it");
    }
  });
  return batch;
}

struct ToDevice {
  template <class T>
  T operator()(T batch, at::Device device) const {
    return detail::move_batch(std::move(batch), device, copy_within_to);
  }
};

}  // namespace etude::detail
