// Which values of a graph may share memory, and when that memory is written.
#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <string_view>
#include <vector>

#include "etude/exported/detail/operators.hpp"

namespace etude::detail::pt2 {

/// "add.Tensor" for ATen's operator of that name, and nothing for any other node.
inline std::string_view aten_name(const Node& node) {
  constexpr std::string_view kPrefix = "torch.ops.aten.";
  return node.target.starts_with(kPrefix) ? std::string_view(node.target).substr(kPrefix.size()) : "";
}

class Aliases {
 public:
  /// `written_outside` says for each input, and then for each output, whether the graph around this one writes to it
  /// later.
  explicit Aliases(const Graph& graph, const std::vector<bool>& written_outside = {})
      : parents_(graph.slots), last_writes_(graph.slots), follows_strides_(graph.slots) {
    std::iota(parents_.begin(), parents_.end(), 0);
    for (std::size_t place = 0; place < graph.nodes.size(); ++place) {
      add_operator(graph.nodes[place], place);
      for (const auto& nested : graph.nodes[place].graphs) {
        add_nested(graph.nodes[place], place, *nested);
      }
    }
    const std::size_t inputs = graph.inputs.size();
    for (std::size_t i = 0; i < std::min(written_outside.size(), inputs + graph.outputs.size()); ++i) {
      if (written_outside[i]) {
        for (const Slot slot : i < inputs ? std::vector{graph.inputs[i]} : slots_in(graph.outputs[i - inputs])) {
          write(slot, graph.nodes.size());
        }
      }
    }
  }

  /// Whether the node at this place, or a later one, may write to the value's memory.
  bool is_written_from(Slot slot, std::size_t place) const { return last_writes_[root(slot)] > place; }

  bool may_share_memory(Slot one, Slot other) const { return root(one) == root(other); }

  /// Whether other strides could change a result: an operator reads them, or writes to what only some strides make a
  /// view.
  bool depends_on_strides() const {
    for (Slot slot = 0; slot < parents_.size(); ++slot) {
      if (follows_strides_[slot] && is_written_from(slot, 0)) {
        return true;
      }
    }
    return reads_strides_;
  }

  /// The slot that a nested graph's input is given, if the operand is one. Those operands come last.
  static const Operand* operand_for(const Node& node, const Graph& nested, std::size_t input) {
    const std::size_t from_end = nested.inputs.size() - input;
    const Operand* operand =
        from_end <= node.operands.size() ? &node.operands[node.operands.size() - from_end] : nullptr;
    return operand != nullptr && operand->kind == Operand::Kind::slot ? operand : nullptr;
  }

  /// The slot that stands for all slots that may share memory with this slot.
  Slot root(Slot slot) const {
    while (parents_[slot] != slot) {
      slot = parents_[slot];
    }
    return slot;
  }

 private:
  void join(Slot result, Slot argument) {
    const Slot kept = root(argument);
    const Slot other = root(result);
    parents_[other] = kept;
    last_writes_[kept] = std::max(last_writes_[kept], last_writes_[other]);
    follows_strides_[kept] = follows_strides_[kept] || follows_strides_[other];
  }

  void write(Slot slot, std::size_t place) { last_writes_[root(slot)] = std::max(last_writes_[root(slot)], place + 1); }

  void add_operator(const Node& node, std::size_t place) {
    const std::string_view name = aten_name(node).substr(0, aten_name(node).find('.'));
    const bool is_foreign = node.schema && name.empty() && !node.target.starts_with("torch.ops.etude.");
    reads_strides_ =
        reads_strides_ || is_foreign || aten_name(node) == "view.dtype" || name.starts_with("as_strided") ||
        is_one_of(name, {"sym_stride", "stride", "sym_storage_offset", "is_contiguous", "sym_is_contiguous",
                         "_reshape_alias", "_unsafe_view", "view_as_complex", "set_", "resize_"});
    // These may give their argument back, though their schemas do not say so.
    const bool hides_alias = is_foreign || name.find("dropout") != std::string_view::npos ||
                             name.starts_with("atleast_") || name.starts_with("unsafe_") ||
                             is_one_of(name, {"type_as", "einsum", "broadcast_tensors", "meshgrid", "sum_to_size",
                                              "cartesian_prod", "to_dense", "conj_physical", "lift"});
    for (std::size_t i = 0; node.schema && i < std::min(node.operands.size(), node.schema->arguments().size()); ++i) {
      const c10::AliasInfo* info = node.schema->arguments()[i].alias_info();
      for (const Slot slot : info != nullptr || hides_alias ? slots_in(node.operands[i]) : std::vector<Slot>{}) {
        std::ranges::for_each(node.writes(), [&](Slot result) { join(result, slot); });
        if (info != nullptr && info->isWrite()) {
          write(slot, place);
        }
        if (is_one_of(name, {"view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "contiguous"})) {
          follows_strides_[root(slot)] = true;
        }
      }
    }
  }

  void add_nested(const Node& node, std::size_t place, const Graph& nested) {
    const Aliases inner(nested);
    reads_strides_ = reads_strides_ || inner.depends_on_strides();
    // The values inside that have a name here too, by the memory that they share there.
    std::map<Slot, Slot> outer;
    const auto connect = [&](Slot inside, Slot here) {
      join(here, outer.emplace(inner.root(inside), here).first->second);
      follows_strides_[root(here)] = follows_strides_[root(here)] || inner.follows_strides_[inner.root(inside)];
      if (inner.is_written_from(inside, 0)) {
        write(here, place);
      }
    };
    for (std::size_t i = 0; i < nested.inputs.size(); ++i) {
      if (const Operand* operand = operand_for(node, nested, i)) {
        connect(nested.inputs[i], operand->slot);
      }
    }
    for (std::size_t i = 0; i < std::min(nested.outputs.size(), node.results.size()); ++i) {
      for (const Slot inside : slots_in(nested.outputs[i])) {
        std::ranges::for_each(node.results[i].slots, [&](Slot here) { connect(inside, here); });
      }
    }
  }

  std::vector<Slot> parents_;
  /// For each root: one more than the place of the last node that writes, and whether a reshape leads to its memory.
  std::vector<std::size_t> last_writes_;
  std::vector<bool> follows_strides_;
  bool reads_strides_ = false;
};

/// For each input of the graph, whether it may be a norm's running statistics. No schema says that a norm writes to
/// them.
inline std::vector<bool> running_statistics(const Graph& graph, const Aliases& aliases) {
  std::vector<Slot> slots;
  for (const Node& node : graph.nodes) {
    for (std::size_t i = 0; node.schema && i < std::min(node.operands.size(), node.schema->arguments().size()); ++i) {
      if (node.schema->arguments()[i].name().starts_with("running_")) {
        std::ranges::copy(slots_in(node.operands[i]), std::back_inserter(slots));
      }
    }
    for (const auto& nested : node.graphs) {
      const std::vector<bool> inside = running_statistics(*nested, Aliases(*nested));
      for (std::size_t i = 0; i < inside.size(); ++i) {
        if (const Operand* operand = Aliases::operand_for(node, *nested, i); inside[i] && operand != nullptr) {
          slots.push_back(operand->slot);
        }
      }
    }
  }
  std::vector<bool> found;
  found.reserve(graph.inputs.size());
  for (const Slot input : graph.inputs) {
    found.push_back(std::ranges::any_of(slots, [&](Slot slot) { return aliases.may_share_memory(input, slot); }));
  }
  return found;
}

}  // namespace etude::detail::pt2
