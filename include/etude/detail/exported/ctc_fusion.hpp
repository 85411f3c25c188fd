// Rewrites a graph so that a linear layer and a softmax that only feed CTC run as etude's own loss.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "etude/detail/core/shared_erased.hpp"
#include "etude/detail/exported/graph.hpp"
#include "etude/loss/ctc.hpp"

namespace etude::detail::pt2 {

class CtcFusion {
 public:
  static Graph rewrite(Graph graph) {
    for (Node& node : graph.nodes) {
      for (auto& nested : node.graphs) {
        nested = make_shared_erased<Graph>(rewrite(*nested));
      }
    }
    CtcFusion fusion(graph);
    for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
      if (graph.nodes[i].target.starts_with("torch.ops.etude.ctc_loss.")) {
        fusion.fuse(i);
      }
    }
    std::erase_if(graph.nodes, [](const Node& node) { return !node.kernel; });
    graph.find_last_uses();
    return graph;
  }

 private:
  explicit CtcFusion(Graph& graph) : nodes_(graph.nodes) {
    std::vector<Slot> returned;
    std::ranges::for_each(graph.outputs, [&](const Operand& output) { output.list_slots(returned); });
    std::ranges::for_each(returned, [&](Slot slot) { readers_[slot].push_back(nodes_.size()); });
    for (std::size_t i = 0; i < nodes_.size(); ++i) {
      std::ranges::for_each(nodes_[i].reads(), [&](Slot slot) { readers_[slot].push_back(i); });
      std::ranges::for_each(nodes_[i].writes(), [&](Slot slot) { writers_[slot] = i; });
    }
  }

  static bool is_aten(const Node& node, const std::string& name) { return node.target == "torch.ops.aten." + name; }

  /// The dimension that an argument names in a tensor of three, or -1.
  static std::int64_t dimension(const Operand& operand) {
    const bool fits = operand.constant.isInt() && operand.constant.toInt() >= -3 && operand.constant.toInt() < 3;
    return fits ? (operand.constant.toInt() + 3) % 3 : -1;
  }

  static bool swaps_batch_and_time(const Node& node) {
    if (is_aten(node, "permute.default") && node.operands[1].constant.isIntList()) {
      return node.operands[1].constant.toIntVector() == std::vector<std::int64_t>{1, 0, 2};
    }
    return is_aten(node, "transpose.int") &&
           std::set{dimension(node.operands[1]), dimension(node.operands[2])} == std::set<std::int64_t>{0, 1};
  }

  /// Whether it keeps the values, to the precision of fp32.
  static bool changes_nothing(const Node& node) {
    return is_aten(node, "contiguous.default") || (is_aten(node, "to.dtype") && is_float(node.operands[1]));
  }

  static bool is_float(const Operand& dtype) {
    return dtype.constant.isInt() && dtype.constant.toInt() == static_cast<std::int64_t>(at::kFloat);
  }

  static bool is_log_softmax(const Node& node) {
    return is_aten(node, "log_softmax.int") && dimension(node.operands[1]) == 2 &&
           (node.operands[2].constant.isNone() || is_float(node.operands[2]));
  }

  /// The node that makes this value, if it has no other use and can be put off until the node `until`.
  std::optional<std::size_t> movable_writer(const Operand& operand, std::size_t until) {
    if (operand.kind != Operand::Kind::slot || readers_[operand.slot].size() != 1 || !writers_.contains(operand.slot)) {
      return std::nullopt;
    }
    const std::size_t writer = writers_[operand.slot];
    const auto may_write_in_place = [](const Node& node) { return !node.graphs.empty() || node.mutates; };
    const bool safe = writer < until && std::none_of(&nodes_[writer], &nodes_[until], may_write_in_place);
    return safe ? std::optional(writer) : std::nullopt;
  }

  void fuse(std::size_t place) {
    std::vector<std::size_t> replaced;
    Operand input = nodes_[place].operands[0];
    std::optional<std::size_t> writer;
    bool time_first = true;
    bool normalized = false;
    while ((writer = movable_writer(input, place))) {
      const Node& node = nodes_[*writer];
      if (!swaps_batch_and_time(node) && !is_log_softmax(node) && !changes_nothing(node)) {
        break;
      }
      time_first = time_first != swaps_batch_and_time(node);
      normalized = normalized || is_log_softmax(node);
      replaced.push_back(*writer);
      input = node.operands[0];
    }
    if (!normalized) {
      return;  // etude's loss would normalise what the model has not
    }
    Node& loss = nodes_[place];
    loss.operands[0] = input;
    if (writer && is_aten(nodes_[*writer], "linear.default")) {
      const std::vector<Operand>& layer = nodes_[*writer].operands;
      loss.operands[0] = layer[0];
      loss.operands.insert(loss.operands.end(), layer.begin() + 1, layer.end());
      replaced.push_back(*writer);
    }
    const std::optional<std::size_t> sum = only_sum_of(place);
    if (sum) {
      loss.results = nodes_[*sum].results;
      replaced.push_back(*sum);
    }
    loss.kernel = kernel(time_first, /*per_utterance=*/!sum);
    std::ranges::for_each(replaced, [&](std::size_t i) { nodes_[i] = {}; });
  }

  /// The node that sums this one's results, if nothing else reads them. A sum saves backward a matrix product.
  std::optional<std::size_t> only_sum_of(std::size_t place) {
    const std::vector<Slot> results = nodes_[place].writes();
    if (results.size() != 1 || readers_[results[0]].size() != 1) {
      return std::nullopt;
    }
    const std::size_t reader = readers_[results[0]][0];
    const bool sums = reader > place && reader < nodes_.size() && is_aten(nodes_[reader], "sum.default") &&
                      nodes_[reader].operands[1].constant.isNone();
    return sums ? std::optional(reader) : std::nullopt;
  }

  /// The stack has the arguments of `etude::ctc_loss`, and then any weight and bias.
  static Kernel kernel(bool time_first, bool per_utterance) {
    return [=](const Node&, Values& stack, at::Device) {
      const auto lengths = [](const c10::IValue& value) {
        const at::Tensor host = value.toTensor().to(at::kCPU, at::kLong).contiguous();
        return at::IntArrayRef(host.data_ptr<std::int64_t>(), host.numel()).vec();
      };
      const auto batch_first = [&](const at::Tensor& x) { return time_first ? x.transpose(0, 1) : x; };
      const at::Tensor input = stack[0].toTensor();
      const at::Tensor targets = stack[1].toTensor().to(at::kLong);  // PyTorch takes floating-point ones too
      const at::Tensor weight = stack.size() > 6 ? stack[6].toTensor() : at::Tensor();
      const at::Tensor bias = stack.size() > 6 && !stack[7].isNone() ? stack[7].toTensor() : at::Tensor();
      const LossOptions options{.blank = stack[4].toInt(),
                                .zero_infinity = stack[5].toBool(),
                                .per_utterance = per_utterance,
                                .blank_in_targets = true};
      if (weight.defined() && weight.dim() == 2 && (!bias.defined() || bias.sizes() == weight.sizes().slice(0, 1))) {
        stack = {
            linear_ctc_loss(batch_first(input), weight, bias, targets, lengths(stack[2]), lengths(stack[3]), options)};
      } else {
        const at::Tensor logits = weight.defined() ? at::linear(input, weight, bias) : input;
        stack = {etude::ctc_loss(batch_first(logits), targets, lengths(stack[2]), lengths(stack[3]), options)};
      }
    };
  }

  std::vector<Node>& nodes_;
  std::map<Slot, std::vector<std::size_t>> readers_;
  std::map<Slot, std::size_t> writers_;
};

}  // namespace etude::detail::pt2
