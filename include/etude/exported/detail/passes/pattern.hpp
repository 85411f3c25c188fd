// Collects the nodes of one pattern, and puts one node in their place if that is safe.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/detail/shared_erased.hpp"
#include "etude/exported/detail/passes/aliases.hpp"

namespace etude::detail::pt2 {

using Names = std::initializer_list<std::string_view>;

/// A graph that a pass is rewriting, with who reads and writes each value.
struct Rewriting {
  Rewriting(Graph& rewritten, const std::vector<bool>& written_outside)
      : graph(rewritten), aliases(graph, written_outside), readers(graph.slots), writers(graph.slots) {
    std::ranges::for_each(slots_in(graph.outputs), [&](Slot slot) { readers[slot].insert(graph.nodes.size()); });
    for (std::size_t place = 0; place < graph.nodes.size(); ++place) {
      add(place);
    }
  }

  void add(std::size_t place) {
    std::ranges::for_each(graph.nodes[place].reads(), [&](Slot slot) { readers[slot].insert(place); });
    std::ranges::for_each(graph.nodes[place].writes(), [&](Slot slot) { writers[slot] = place; });
  }

  /// It leaves an empty node.
  Node remove(std::size_t place) {
    std::ranges::for_each(graph.nodes[place].reads(), [&](Slot slot) { readers[slot].erase(place); });
    std::ranges::for_each(graph.nodes[place].writes(), [&](Slot slot) { writers[slot].reset(); });
    return std::exchange(graph.nodes[place], {});
  }

  Graph& graph;
  Aliases aliases;
  /// The graph's end reads its outputs.
  std::vector<std::set<std::size_t>> readers;
  std::vector<std::optional<std::size_t>> writers;
};

/// From the values of its inputs to its outputs. Without any, the nodes that it has replaced run instead.
using Fused = std::function<std::vector<at::Tensor>(const c10::IValue* inputs)>;

/// A pass copies it to try a part that may not be there.
class Pattern {
 public:
  Pattern(Rewriting& rewriting, std::size_t anchor) : in_(&rewriting), anchor_(anchor), members_{anchor} {}

  const Node& anchor() const { return in_->graph.nodes[anchor_]; }

  /// The node that makes this value, if it is one of these operators of ATen's and so many nodes read the value.
  const Node* peek(const Operand& value, Names names, std::size_t readers = 1) const {
    if (value.kind != Operand::Kind::slot || !in_->writers[value.slot] || in_->readers[value.slot].size() != readers) {
      return nullptr;
    }
    const Node& node = in_->graph.nodes[*in_->writers[value.slot]];
    return is_one_of(aten_name(node), names) ? &node : nullptr;
  }

  /// The first of these operators whose first argument is the node's result. With `only`, nothing else may read that.
  const Node* peek_reader(const Node& node, Names names, bool only = true) const {
    const std::vector<Slot> results = node.writes();
    if (results.size() != 1 || (only && in_->readers[results[0]].size() != 1)) {
      return nullptr;
    }
    for (const std::size_t place : in_->readers[results[0]]) {
      const Node* reader = place < in_->graph.nodes.size() ? &in_->graph.nodes[place] : nullptr;
      if (reader != nullptr && is_one_of(aten_name(*reader), names) &&
          reader->operands[0].kind == Operand::Kind::slot && reader->operands[0].slot == results[0]) {
        return reader;
      }
    }
    return nullptr;
  }

  /// The nodes that read a value, in their order. The graph's end is among them as null.
  std::vector<const Node*> readers(const Operand& value) const {
    std::vector<const Node*> nodes;
    for (const std::size_t place :
         value.kind == Operand::Kind::slot ? in_->readers[value.slot] : std::set<std::size_t>{}) {
      nodes.push_back(place < in_->graph.nodes.size() ? &in_->graph.nodes[place] : nullptr);
    }
    return nodes;
  }

  /// Makes a node a part of the pattern, unless it is null.
  const Node* take(const Node* node) {
    if (node != nullptr) {
      members_.insert(node - in_->graph.nodes.data());
    }
    return node;
  }

  const Node* take(const Operand& value, Names names, std::size_t readers = 1) {
    return take(peek(value, names, readers));
  }

  /// Puts `fused` at the place of the first of `producers`, whose results it gives. It does nothing if another node
  /// needs a value from inside the pattern, or writes to memory that the pattern reads.
  bool replace(const std::string& name, std::vector<Operand> inputs, const std::vector<const Node*>& producers,
               Fused fused) {
    Graph body{.slots = in_->graph.slots, .inputs = outside_values()};
    Node node{.target = "etude::" + name, .operands = std::move(inputs), .calls = producers.front()->calls};
    const std::size_t place = producers.front() - in_->graph.nodes.data();
    for (const Node* producer : producers) {
      if (producer->writes().empty()) {
        return false;
      }
      for (const Slot slot : producer->writes()) {
        node.results.push_back({.slots = {slot}});
        body.outputs.push_back({.kind = Operand::Kind::slot, .slot = slot});
      }
    }
    if (!is_closed(node.writes()) || !can_run_at(place, body.inputs)) {
      return false;
    }
    const auto own = std::ssize(node.operands);
    for (const Slot slot : body.inputs) {
      node.operands.push_back({.kind = Operand::Kind::slot, .slot = slot});
    }
    std::ranges::for_each(members_, [&](std::size_t member) { body.nodes.push_back(in_->remove(member)); });
    body.find_last_uses();
    node.kernel = [own, fused = std::move(fused), body = make_shared_erased<Graph>(std::move(body))](
                      const Node&, Values& stack, const RunContext& context) {
      const std::vector<at::Tensor> results = fused(stack.data());
      stack = results.empty() ? body->run(Values(stack.begin() + own, stack.end()), context)
                              : Values(results.begin(), results.end());
    };
    in_->graph.nodes[place] = std::move(node);
    in_->add(place);
    return true;
  }

 private:
  bool is_inside(Slot slot) const { return in_->writers[slot] && members_.contains(*in_->writers[slot]); }

  std::vector<Slot> outside_values() const {
    std::set<Slot> slots;
    for (const std::size_t member : members_) {
      std::ranges::copy_if(in_->graph.nodes[member].reads(), std::inserter(slots, slots.end()),
                           [&](Slot slot) { return !is_inside(slot); });
    }
    return {slots.begin(), slots.end()};
  }

  /// Whether only the outputs are read outside.
  bool is_closed(const std::vector<Slot>& outputs) const {
    return std::ranges::all_of(members_, [&](std::size_t member) {
      return std::ranges::all_of(in_->graph.nodes[member].writes(), [&](Slot slot) {
        return std::ranges::count(outputs, slot) > 0 || std::ranges::includes(members_, in_->readers[slot]);
      });
    });
  }

  /// A fused operator may keep an input for backward that the plain ones did not, so no later write is allowed either.
  bool can_run_at(std::size_t place, const std::vector<Slot>& inputs) const {
    const auto is_ready = [&](Slot slot) {
      return (!in_->writers[slot] || *in_->writers[slot] < place) &&
             !in_->aliases.is_written_from(slot, *members_.begin());
    };
    const auto changes_meanwhile = [&](Slot slot) { return in_->aliases.is_written_from(slot, place + 1); };
    return std::ranges::all_of(inputs, is_ready) &&
           (*members_.rbegin() == place || std::ranges::none_of(in_->graph.nodes[place].writes(), changes_meanwhile));
  }

  Rewriting* in_;
  std::size_t anchor_;
  std::set<std::size_t> members_;
};

/// Tries its pattern at one node, and says whether it has replaced the pattern.
using Pass = bool (*)(Pattern);

inline void rename_slots(std::vector<Operand>& operands, const std::map<Slot, Slot>& names) {
  for (Operand& operand : operands) {
    if (operand.kind == Operand::Kind::slot && names.contains(operand.slot)) {
      operand.slot = names.at(operand.slot);
    }
    rename_slots(operand.items, names);
  }
}

/// Changes a graph as a whole.
using Edit = void (*)(Graph&, const Aliases&);

struct Passes {
  std::vector<Pass> patterns;
  std::vector<Edit> before{};
  std::vector<Edit> after{};
};

/// Runs each pass over a graph, and over the graphs inside it.
inline Graph rewrite(Graph graph, const Passes& passes, const std::vector<bool>& written_outside = {}) {
  const Aliases aliases(graph, written_outside);
  for (std::size_t place = 0; place < graph.nodes.size(); ++place) {
    for (auto& nested : graph.nodes[place].graphs) {
      std::vector<bool> written;
      for (std::size_t i = 0; i < nested->inputs.size(); ++i) {
        const Operand* operand = Aliases::operand_for(graph.nodes[place], *nested, i);
        written.push_back(operand != nullptr && aliases.is_written_from(operand->slot, place));
      }
      for (const Result& result : graph.nodes[place].results) {
        written.push_back(
            std::ranges::any_of(result.slots, [&](Slot slot) { return aliases.is_written_from(slot, place + 1); }));
      }
      nested = make_shared_erased<Graph>(rewrite(*nested, passes, written));
    }
  }
  for (const Edit edit : passes.before) {
    edit(graph, aliases);
  }
  for (const Pass pass : passes.patterns) {
    Rewriting rewriting(graph, written_outside);
    for (std::size_t place = 0; place < graph.nodes.size(); ++place) {
      if (graph.nodes[place].schema) {
        pass(Pattern(rewriting, place));
      }
    }
    std::erase_if(graph.nodes, [](const Node& node) { return !node.kernel; });
  }
  for (const Edit edit : passes.after) {
    edit(graph, aliases);
  }
  graph.find_last_uses();
  return graph;
}

}  // namespace etude::detail::pt2
