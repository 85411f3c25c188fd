// The definitions for etude/optim/groups.hpp.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "etude/core/detail/aliases.hpp"
#include "etude/optim/groups.hpp"

namespace etude::detail {

ETUDE_INLINE void require_non_negative(const std::string& name, double value) {
  require_option(std::isfinite(value) && value >= 0, name, value, "0 or more");
}

ETUDE_INLINE void require_share(const std::string& name, double value) {
  require_option(value >= 0 && value < 1, name, value, "at least 0 and below 1");
}

ETUDE_INLINE GroupSettings::GroupSettings(double lr, double weight_decay, const std::vector<ParamGroup>& groups)
    : rates{lr}, decays{weight_decay} {
  for (const ParamGroup& group : groups) {
    require_option(!group.match.empty(), "a parameter group's match", "empty", "a list of names");
    rates.push_back(group.lr.value_or(lr));
    decays.push_back(group.weight_decay.value_or(weight_decay));
    patterns.push_back(group.match);
  }
  for (std::size_t i = 0; i < rates.size(); ++i) {
    require_non_negative("lr", rates[i]);
    require_non_negative("weight_decay", decays[i]);
  }
}

ETUDE_INLINE std::vector<std::size_t> GroupSettings::assign(const NamedTensors& parameters) const {
  std::vector<std::size_t> group_of(parameters.size(), 0);
  for (std::size_t group = 1; group <= patterns.size(); ++group) {
    for (const std::string& pattern : patterns[group - 1]) {
      bool took = false;
      for (std::size_t i = 0; i < parameters.size(); ++i) {
        if ((group_of[i] == 0 || group_of[i] == group) && matches_parameter({pattern}, parameters[i].first)) {
          group_of[i] = group;
          took = true;
        }
      }
      if (!took) {
        throw InputError(concat("parameter group ", group, ": '", pattern,
                                "' matches no parameter that an earlier group has not taken; the model has ",
                                list_of(with_aliases(names_of(parameters)))));
      }
    }
  }
  return group_of;
}

}  // namespace etude::detail
