// Rewrites a graph so that the calls of chosen submodules run under `recompute` or `graphed`.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "etude/core/detail/shared_erased.hpp"
#include "etude/exported/detail/passes/aliases.hpp"
#include "etude/segment/graphed.hpp"
#include "etude/segment/recompute.hpp"

namespace etude::detail::pt2 {

/// A graph's values in the form that those two take and give: the tensors, and for each value its kind and number.
class SegmentValues {
 public:
  enum class Kind : std::uint8_t { tensor, own_tensor, none, boolean, integer, floating };
  using Packed = std::pair<Tensors, std::vector<std::tuple<Kind, std::int64_t, double>>>;

  /// A segment's `own` weights and buffers are not among its arguments, and are named by their place in that list.
  static Packed pack(const Values& values, const Tensors& own) {
    Packed packed;
    for (const c10::IValue& value : values) {
      if (value.isTensor()) {
        const auto found = std::ranges::find_if(own, [&](auto& tensor) { return tensor.is_same(value.toTensor()); });
        packed.second.emplace_back(found == own.end() ? Kind::tensor : Kind::own_tensor, found - own.begin(), 0);
        if (found == own.end()) {
          packed.first.push_back(value.toTensor());
        }
      } else if (value.isDouble()) {
        packed.second.emplace_back(Kind::floating, 0, value.toDouble());
      } else if (value.isNone()) {
        packed.second.emplace_back(Kind::none, 0, 0);
      } else {
        packed.second.emplace_back(value.isBool() ? Kind::boolean : Kind::integer, value.toScalar().toLong(), 0);
      }
    }
    return packed;
  }

  static Values unpack(const Packed& packed, const Tensors& own) {
    Values values;
    auto next = packed.first.begin();
    for (const auto& [kind, integer, floating] : packed.second) {
      switch (kind) {
        case Kind::tensor:
          values.emplace_back(*next++);
          break;
        case Kind::own_tensor:
          values.emplace_back(own[integer]);
          break;
        case Kind::none:
          values.emplace_back();
          break;
        case Kind::boolean:
          values.emplace_back(integer != 0);
          break;
        case Kind::integer:
          values.emplace_back(integer);
          break;
        case Kind::floating:
          values.emplace_back(floating);
          break;
      }
    }
    return values;
  }
};

/// A template only so that a program without an exported model does not compile the two wrappers.
template <class Lazy = void>
class SegmentPlanner {
 public:
  using Modules = std::map<std::string, std::shared_ptr<torch::nn::Module>>;

  /// `chosen` has the wrapper for each path. The empty path chooses only the layers that may be skipped.
  SegmentPlanner(const Modules& modules, const std::map<std::string, Wrapper>& chosen)
      : modules_(modules), chosen_(chosen) {}

  Graph rewrite(const Graph& source) const {
    std::vector<std::size_t> last_read(source.slots);
    for (std::size_t i = 0; i < source.nodes.size(); ++i) {
      std::ranges::for_each(source.nodes[i].reads(), [&](Slot slot) { last_read[slot] = i; });
    }
    std::ranges::for_each(slots_in(source.outputs), [&](Slot slot) { last_read[slot] = source.nodes.size(); });

    const Aliases aliases(source);
    Graph graph{.slots = source.slots, .inputs = source.inputs, .outputs = source.outputs};
    for (std::size_t begin = 0; begin < source.nodes.size();) {
      const ModuleCall* call = chosen_call(source.nodes[begin]);
      const std::size_t end = call != nullptr ? end_of(*call, source, begin) : begin;
      if (!std::ranges::all_of(c10::ArrayRef(source.nodes).slice(begin, end - begin), is_about_sizes)) {
        Node& node = graph.nodes.emplace_back(segment(*call, source, begin, end, last_read));
        node.kernel = kernel(call->path, written_inputs(*node.graphs.front(), source, aliases, begin, end, last_read));
        begin = end;
      } else {
        Node& node = graph.nodes.emplace_back(source.nodes[begin++]);
        for (auto& nested : node.graphs) {
          nested = make_shared_erased<Graph>(node.is_random_branch ? rewrite_way(*nested) : rewrite(*nested));
        }
      }
    }
    graph.find_last_uses();
    return graph;
  }

 private:
  /// An input that a segment writes to. The wrappers need their arguments unchanged, so the segment writes to a clone.
  struct WrittenInput {
    std::size_t place = 0;
    /// Whether the write may be seen outside the segment, so that the clone has to be copied back.
    bool seen_outside = false;
  };

  static bool is_about_sizes(const Node& node) {
    return !node.target.starts_with("torch.ops.") || node.target.find(".sym_") != std::string::npos ||
           node.target.find("._assert_") != std::string::npos;
  }

  /// The innermost submodule in which all of a graph's operators run; empty if there is none.
  static std::string module_of(const Graph& graph) {
    std::optional<std::vector<ModuleCall>> common;
    for (const Node& node : graph.nodes) {
      if (!is_about_sizes(node)) {
        common = common.value_or(node.calls);
        common->erase(std::ranges::mismatch(*common, node.calls, {}, &ModuleCall::key, &ModuleCall::key).in1,
                      common->end());
      }
    }
    return common && !common->empty() ? common->back().path : "";
  }

  /// A branch belongs to no module, and so ends any segment. Inside a graphed module, each layer that may be skipped
  /// has graphs of its own, whichever other layers run.
  Graph rewrite_way(const Graph& way) const {
    const std::string path = module_of(way);
    const auto holds_way = [&](const auto& entry) {
      return entry.second == Wrapper::graphed && (entry.first.empty() || name_matches(entry.first, path));
    };
    if (path.empty() || std::ranges::none_of(chosen_, holds_way)) {
      return rewrite(way);
    }
    const std::map<std::string, Wrapper> own{{path, Wrapper::graphed}};
    return SegmentPlanner(modules_, own).rewrite(way);
  }

  /// The outermost.
  const ModuleCall* chosen_call(const Node& node) const {
    const auto found = std::ranges::find_if(node.calls, [&](auto& call) { return chosen_.contains(call.path); });
    return found == node.calls.end() ? nullptr : &*found;
  }

  /// The export puts sizes and their checks in between, and says of no module that they are its.
  std::size_t end_of(const ModuleCall& call, const Graph& source, std::size_t begin) const {
    std::size_t end = begin + 1;
    for (std::size_t next = end; next < source.nodes.size(); ++next) {
      const Node& node = source.nodes[next];
      const ModuleCall* own = chosen_call(node);
      if (own != nullptr && own->key == call.key && own->path == call.path) {
        end = next + 1;
      } else if (own != nullptr || !is_about_sizes(node)) {
        break;
      }
    }
    return end;
  }

  /// One node that stands for the nodes from `begin` to `end`.
  Node segment(const ModuleCall& call, const Graph& source, std::size_t begin, std::size_t end,
               const std::vector<std::size_t>& last_read) const {
    Node node{.target = "call", .calls = {call}};
    Graph body{.slots = source.slots};
    std::set<Slot> known;
    for (std::size_t i = begin; i < end; ++i) {
      const Node& inner = body.nodes.emplace_back(source.nodes[i]);
      for (const Slot slot : inner.reads()) {
        if (known.insert(slot).second) {
          body.inputs.push_back(slot);
          node.operands.push_back({.kind = Operand::Kind::slot, .slot = slot});
        }
      }
      for (const Slot slot : inner.writes()) {
        known.insert(slot);
        if (last_read[slot] >= end) {
          body.outputs.push_back({.kind = Operand::Kind::slot, .slot = slot});
          node.results.push_back({.slots = {slot}});
        }
      }
    }
    body.find_last_uses();
    node.graphs.push_back(make_shared_erased<Graph>(std::move(body)));
    return node;
  }

  /// Leaves out any input whose clone would cut it off from another view of its memory. The wrappers refuse those.
  static std::vector<WrittenInput> written_inputs(const Graph& body, const Graph& source, const Aliases& aliases,
                                                  std::size_t begin, std::size_t end,
                                                  const std::vector<std::size_t>& last_read) {
    const Aliases inside(body);
    std::vector<WrittenInput> written;
    for (std::size_t place = 0; place < body.inputs.size(); ++place) {
      const Slot input = body.inputs[place];
      const auto shares = [&](Slot other) { return aliases.may_share_memory(input, other); };
      if (!inside.is_written_from(input, 0) || std::ranges::count_if(body.inputs, shares) > 1) {
        continue;
      }
      const auto is_read_later = [&](Slot slot) { return shares(slot) && last_read[slot] >= end; };
      bool seen = std::ranges::any_of(source.inputs, shares);
      for (std::size_t i = 0; i < begin && !seen; ++i) {
        seen = std::ranges::any_of(source.nodes[i].writes(), is_read_later);
      }
      if (!seen || !aliases.is_written_from(input, end) || std::ranges::none_of(slots_in(body.outputs), shares)) {
        written.push_back({.place = place, .seen_outside = seen});
      }
    }
    return written;
  }

  /// The body's results, and then the clones that are to be copied back.
  static Values run_on_clones(const Graph& body, Values inputs, const std::vector<WrittenInput>& written,
                              const RunContext& context) {
    Values clones;
    for (const WrittenInput& input : written) {
      inputs[input.place] = inputs[input.place].toTensor().clone();
      if (input.seen_outside) {
        clones.push_back(inputs[input.place]);
      }
    }
    Values results = body.run(std::move(inputs), context);
    results.insert(results.end(), clones.begin(), clones.end());
    return results;
  }

  Kernel kernel(const std::string& path, const std::vector<WrittenInput>& all_written) const {
    const std::shared_ptr<torch::nn::Module>& module = modules_.at(path);
    return [module, wrapper = chosen_.at(path), own = joined(module->parameters(), module->buffers()), all_written](
               const Node& node, Values& stack, const RunContext& context) {
      std::vector<WrittenInput> written;
      Tensors originals;
      for (const WrittenInput& input : all_written) {
        c10::IValue& value = stack[input.place];
        if (value.isTensor() && std::ranges::none_of(own, [&](auto& mine) { return mine.is_same(value.toTensor()); })) {
          written.push_back(input);
          if (input.seen_outside) {
            value = originals.emplace_back(value.toTensor()).clone();  // `recompute` keeps its arguments for backward
          }
        }
      }
      // Backward keeps this function, and with it the graph. The address tells one module's segments apart.
      const auto function = [body = node.graphs.front(), own, written, context](const SegmentValues::Packed& arguments,
                                                                                std::size_t /*address*/) {
        return SegmentValues::pack(run_on_clones(*body, SegmentValues::unpack(arguments, own), written, context), own);
      };
      const SegmentValues::Packed arguments = SegmentValues::pack(stack, own);
      const std::size_t address = std::hash<std::shared_ptr<const Graph>>()(node.graphs.front());
      stack =
          SegmentValues::unpack(wrapper == Wrapper::graphed ? etude::graphed(module, function, arguments, address)
                                                            : etude::recompute(module, function, arguments, address),
                                own);
      for (std::size_t i = 0; i < originals.size(); ++i) {
        originals[i].copy_(stack[node.results.size() + i].toTensor());
      }
    };
  }

  const Modules& modules_;
  const std::map<std::string, Wrapper>& chosen_;
};

}  // namespace etude::detail::pt2
