// Finds the tensors in a batch of any type, and moves them to a device.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "etude/core/detail/batch_traits.hpp"
#include "etude/core/error.hpp"
#include "etude/core/report.hpp"

namespace etude {

/// `to_device(batch, device)` gives the batch on a device, as the trainer moves it. Tensors go to a GPU through pinned
/// memory and without waiting, so a batch's own `to` should call this function too.
inline constexpr detail::ToDevice to_device{};

/// A batch as a loader has made it.
template <class Batch>
struct Loaded {
  /// Nothing if all the batch's utterances were unreadable.
  std::optional<Batch> batch{};
  /// The utterances that were left out of the batch as unreadable.
  std::vector<Reject> unreadable{};
  /// Whether making the next batch leaves this batch's memory alone.
  bool owns_memory = false;
  /// With a mixture, the batch's hours of speech from each corpus, by its name.
  std::map<std::string, double> hours{};
};

}  // namespace etude
