// Parameter groups, chosen by name.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace etude {

/// Parameters with a learning rate or a weight decay of their own. A parameter joins the first group that names it.
struct ParamGroup {
  /// Names of parameters or of modules, in which `*` stands for anything: "encoder", "*.bias".
  std::vector<std::string> match{};
  /// The group's learning rate; by default the optimizer's.
  std::optional<double> lr{};
  /// The group's weight decay; by default the optimizer's.
  std::optional<double> weight_decay{};
};

}  // namespace etude
