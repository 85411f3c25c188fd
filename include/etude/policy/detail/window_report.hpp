// What each rank says of its part of an update, and the sum of those reports.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "etude/core/detail/device.hpp"
#include "etude/policy/accumulation_window.hpp"
#include "etude/policy/communicator.hpp"

namespace etude::detail {

/// `used` says for each parameter whether this rank has a gradient for it. Sums that are on a GPU are sent as zeros.
inline nlohmann::json window_report(const AccumulationWindow& own, const std::vector<bool>& used) {
  std::vector<std::uint8_t> bits((used.size() + 7) / 8);
  for (std::size_t i = 0; i < used.size(); ++i) {
    bits[i / 8] |= used[i] ? 1U << (i % 8) : 0U;
  }
  nlohmann::json report{{"cancelled", own.cancelled}, {"batches", own.batches}, {"used", nlohmann::json::binary(bits)}};
  if (own.weight.defined()) {
    const bool known = !is_asynchronous(own.weight.device());
    report["sums"] = {known ? own.weight.item<double>() : 0, known ? own.losses.item<double>() : 0};
  }
  return report;
}

/// Collective. The sums of all ranks, from their reports. Sums that are on a GPU are added up there.
inline AccumulationWindow all_reduce_window(const AccumulationWindow& own, const std::vector<nlohmann::json>& reports,
                                            const World& world) {
  AccumulationWindow window;
  std::optional<std::array<double, 2>> sums;
  for (std::size_t rank = 0; rank < reports.size(); ++rank) {
    const nlohmann::json& report = reports[rank];
    if (const std::string why = report.at("cancelled"); window.cancelled.empty() && !why.empty()) {
      window.cancelled = concat("on rank ", rank, ", ", why);
    }
    window.batches += report.at("batches").get<std::int64_t>();
    window.max_local_batches = std::max(window.max_local_batches, report.at("batches").get<std::int64_t>());
    if (report.contains("sums")) {
      const std::array<double, 2> before = sums.value_or(std::array<double, 2>{});
      sums = {before[0] + report.at("sums")[0].get<double>(), before[1] + report.at("sums")[1].get<double>()};
    }
  }
  if (sums && window.cancelled.empty() && is_asynchronous(world.device()) && world.size() > 1) {
    const at::Tensor both = own.weight.defined() ? at::stack({own.weight, own.losses})
                                                 : at::zeros({2}, at::device(world.device()).dtype(at::kDouble));
    backend_of(world)->all_reduce(both, /*maximum=*/false);
    window.weight = both[0];
    window.losses = both[1];
  } else if (sums && is_asynchronous(world.device())) {
    window.weight = own.weight;
    window.losses = own.losses;
  } else if (sums) {
    window.weight = at::scalar_tensor((*sums)[0], at::kDouble);
    window.losses = at::scalar_tensor((*sums)[1], at::kDouble);
  }
  return window;
}

/// For each of `count` parameters, whether any rank has a gradient for it.
inline std::vector<bool> used_by_any(const std::vector<nlohmann::json>& reports, std::size_t count) {
  std::vector<bool> used(count);
  for (const nlohmann::json& report : reports) {
    const std::vector<std::uint8_t>& bits = report.at("used").get_binary();
    for (std::size_t i = 0; i < count; ++i) {
      used[i] = used[i] || (bits.at(i / 8) >> (i % 8) & 1U) != 0;
    }
  }
  return used;
}

}  // namespace etude::detail
