// An exported model's own `torch.autocast` scope.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/autocast.hpp"
#include "etude/exported/detail/passes/aliases.hpp"

namespace etude::detail::pt2 {

/// The kernel for the scope's node. With 16-bit working weights, the weights and all that is looked up in them are
/// narrower than the model expects. The run's autocast hides that, so a scope that leaves the run's dtype gets such
/// inputs back in fp32.
struct AutocastScope {
  /// The device type, the dtype, whether the scope is enabled, and whether it caches.
  static constexpr std::ptrdiff_t kOwnArguments = 4;

  /// The type of the export's device.
  std::string exported_on{};
  /// For each input of the scope's graph: whether it was fp32 at the export, and whether the graph writes to it.
  std::vector<bool> was_float{};
  std::vector<bool> written{};

  void operator()(const Node& node, Values& stack, const RunContext& context) const {
    const at::Device device = context.device;
    Values inputs(stack.begin() + kOwnArguments, stack.end());
    std::vector<std::pair<at::Tensor, at::Tensor>> write_backs;
    std::optional<Autocast> scope;
    if (const std::string& type = stack[0].toStringRef();
        type == exported_on || type == c10::DeviceTypeName(device.type(), /*lower_case=*/true)) {
      const at::ScalarType outer = at::autocast::get_autocast_dtype(device.type());
      const at::ScalarType asked = stack[1].isNone() ? outer : stack[1].toScalarType();
      const at::ScalarType inner = stack[2].toBool() ? asked : at::kFloat;
      if (at::autocast::is_autocast_enabled(device.type()) && inner != outer &&
          context.weight_dtypes[static_cast<std::size_t>(outer)]) {
        write_backs = widen(inputs, outer);
      }
      scope.emplace(device, inner);
    }
    stack = node.graphs[0]->run(std::move(inputs), context);
    for (const auto& [narrow, wide] : write_backs) {
      narrow.copy_(wide);
    }
  }

  /// Gives each input that the graph writes to, with its copy.
  std::vector<std::pair<at::Tensor, at::Tensor>> widen(Values& inputs, at::ScalarType working) const {
    std::vector<std::pair<at::Tensor, at::Tensor>> write_backs;
    for (std::size_t i = 0; i < std::min(inputs.size(), was_float.size()); ++i) {
      if (was_float[i] && inputs[i].isTensor() && inputs[i].toTensor().scalar_type() == working) {
        const at::Tensor narrow = inputs[i].toTensor();
        inputs[i] = narrow.to(at::kFloat);
        if (written[i]) {
          write_backs.emplace_back(narrow, inputs[i].toTensor());
        }
      }
    }
    return write_backs;
  }
};

}  // namespace etude::detail::pt2
