// A graph whose operators and arguments have been resolved, and the loop that runs it.
#pragma once

#include <ATen/ScalarOps.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <algorithm>
#include <bitset>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/error.hpp"

namespace etude::detail::pt2 {

using Values = std::vector<c10::IValue>;
/// A value's index in its graph.
using Slot = std::size_t;

/// How an operator's schema converts a number that is passed as an argument.
enum class Cast : std::uint8_t { none, to_tensor, to_double };

inline c10::IValue cast_number(c10::IValue value, Cast cast) {
  if (cast == Cast::to_tensor && value.isScalar()) {
    return at::native::wrapped_scalar_tensor(value.toScalar());
  }
  if (cast == Cast::to_double && (value.isInt() || value.isBool())) {
    return value.toScalar().toDouble();
  }
  return value;
}

/// One argument of a node, or one output of a graph.
struct Operand {
  enum class Kind : std::uint8_t { constant, slot, list, device };

  Kind kind = Kind::constant;
  c10::IValue constant{};
  Slot slot = 0;
  Cast cast = Cast::none;
  std::vector<Operand> items{};
  c10::TypePtr item_type{};

  c10::IValue value(const Values& frame, at::Device device) const {
    switch (kind) {
      case Kind::constant:
        return constant;
      case Kind::slot:
        return cast_number(frame[slot], cast);
      case Kind::device:
        return device;
      case Kind::list:
        break;
    }
    const c10::impl::GenericList list(item_type);
    list.reserve(items.size());
    for (const Operand& item : items) {
      list.push_back(item.value(frame, device));
    }
    return list;
  }
};

/// The values that these operands read, in order.
inline std::vector<Slot> slots_in(c10::ArrayRef<Operand> operands) {
  std::vector<Slot> slots;
  for (const Operand& operand : operands) {
    if (operand.kind == Operand::Kind::slot) {
      slots.push_back(operand.slot);
    }
    std::ranges::copy(slots_in(operand.items), std::back_inserter(slots));
  }
  return slots;
}

/// Where one result of a node goes: nowhere, into one slot, or as a list into several.
struct Result {
  std::vector<Slot> slots{};
  bool is_list = false;
};

/// One call of a Python submodule.
struct ModuleCall {
  /// Tells two calls of one module apart.
  std::string key;
  std::string path;
};

struct Graph;
struct Node;

/// What one run tells the nodes about its module. The graph holds nothing of a module, so a module's copies share it.
struct RunContext {
  RunContext(at::Device where) : device(where) {}
  /// Most kernels need only the device.
  operator at::Device() const { return device; }

  /// Stands for the device that the model was exported on.
  at::Device device;
  /// The present dtypes of the parameters that the file has in fp32, which a parallel policy may keep in 16 bits.
  std::bitset<static_cast<std::size_t>(at::ScalarType::NumOptions)> weight_dtypes{};
};

/// Replaces the arguments on the stack by the results.
using Kernel = std::function<void(const Node&, Values& stack, const RunContext&)>;

struct Node {
  std::string target{};
  Kernel kernel{};
  std::vector<Operand> operands{};
  std::vector<Result> results{};
  /// The bodies of a scope or a branch.
  std::vector<std::shared_ptr<const Graph>> graphs{};
  /// The calls that it was made in, from the outermost.
  std::vector<ModuleCall> calls{};
  /// The values that nothing needs once it has run.
  std::vector<Slot> last_uses{};
  /// The schema of the node's operator on tensors. It says which operands are written to, or viewed.
  std::shared_ptr<const c10::FunctionSchema> schema{};
  /// Whether the node is a branch whose condition is drawn on the host, as in layer drop. No CUDA graph holds that.
  bool is_random_branch = false;

  std::vector<Slot> reads() const { return slots_in(operands); }

  std::vector<Slot> writes() const {
    std::vector<Slot> slots;
    for (const Result& result : results) {
      slots.insert(slots.end(), result.slots.begin(), result.slots.end());
    }
    return slots;
  }

  /// For messages.
  std::string place() const { return calls.empty() ? target : concat(target, " in '", calls.back().path, "'"); }
};

struct Graph {
  std::size_t slots = 0;
  std::vector<Slot> inputs{};
  std::vector<Node> nodes{};
  std::vector<Operand> outputs{};
  /// The places of the inputs that nothing reads, such as a layer's weights in the way of a branch that skips the
  /// layer.
  std::vector<std::size_t> unread_inputs{};

  /// Call once the nodes are there. Each value is then freed after its last use.
  void find_last_uses() {
    std::vector<bool> needed(slots);
    std::ranges::for_each(slots_in(outputs), [&](Slot slot) { needed[slot] = true; });
    for (std::size_t i = nodes.size(); i-- > 0;) {
      auto& node = nodes[i];
      node.last_uses.clear();
      const auto note_use = [&](Slot slot) {
        if (!needed[slot]) {
          needed[slot] = true;
          node.last_uses.push_back(slot);
        }
      };
      std::ranges::for_each(node.writes(), note_use);
      std::ranges::for_each(node.reads(), note_use);
    }
    unread_inputs.clear();
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (!needed[inputs[i]]) {
        unread_inputs.push_back(i);
      }
    }
  }

  Values run(Values arguments, const RunContext& context) const {
    if (arguments.size() != inputs.size()) {
      throw Error(
          concat("an exported graph of ", inputs.size(), " inputs got ", arguments.size(), ": export it again"));
    }
    Values frame(slots);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      frame[inputs[i]] = std::move(arguments[i]);
    }
    Values stack;
    for (const Node& node : nodes) {
      try {
        call(node, frame, stack, context);
      } catch (const c10::Error& error) {
        if (is_out_of_memory(error)) {
          throw;  // the trainer recovers from that
        }
        throw Error(concat("the exported model's ", node.place(), " has failed: ", message_of(error)));
      }
    }
    for (const Operand& output : outputs) {
      stack.push_back(output.value(frame, context.device));
    }
    return stack;
  }

 private:
  static void call(const Node& node, Values& frame, Values& stack, const RunContext& context) {
    for (const Operand& operand : node.operands) {
      stack.push_back(operand.value(frame, context.device));
    }
    node.kernel(node, stack, context);
    TORCH_CHECK(stack.size() >= node.results.size(), "it has given too few results");
    for (std::size_t i = 0; i < node.results.size(); ++i) {
      const Result& result = node.results[i];
      if (result.is_list) {
        TORCH_CHECK(stack[i].isList(), "it has given no list");
        const c10::ArrayRef<c10::IValue> items = stack[i].toListRef();
        TORCH_CHECK(items.size() == result.slots.size(), "it has given ", items.size(), " tensors, and gave ",
                    result.slots.size(), " at the export, where their number became a constant");
        for (std::size_t item = 0; item < items.size(); ++item) {
          frame[result.slots[item]] = items[item];
        }
      } else if (!result.slots.empty()) {
        frame[result.slots.front()] = std::move(stack[i]);
      }
    }
    stack.clear();
    for (const Slot slot : node.last_uses) {
      frame[slot] = c10::IValue();
    }
  }
};

}  // namespace etude::detail::pt2
