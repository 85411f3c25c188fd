// Parameter groups, chosen by name.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "etude/core/error.hpp"
#include "etude/core/state.hpp"

namespace etude {

/// Parameters with a learning rate or a weight decay of their own. A parameter joins the first group that names it.
struct ParamGroup {
  /// Names of parameters or of modules, in which `*` stands for anything: "encoder", "*.bias".
  std::vector<std::string> match{};
  /// Its learning rate; by default the optimizer's.
  std::optional<double> lr{};
  /// Its weight decay; by default the optimizer's.
  std::optional<double> weight_decay{};
};

namespace detail {

void require_non_negative(const std::string& name, double value);

void require_share(const std::string& name, double value);

/// The settings that differ by group. Group 0 is the default one.
struct GroupSettings {
  GroupSettings(double lr, double weight_decay, const std::vector<ParamGroup>& groups);

  /// Each parameter's group. A pattern that takes no parameter is a slip, and is refused.
  std::vector<std::size_t> assign(const NamedTensors& parameters) const;

  std::vector<double> rates;
  std::vector<double> decays;
  std::vector<std::vector<std::string>> patterns{};
};

}  // namespace detail
}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/optim/detail/groups_impl.hpp"
#endif
