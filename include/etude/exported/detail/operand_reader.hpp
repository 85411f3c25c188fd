// Turns a node's arguments into operands, and its outputs into slots.
#pragma once

#include <ATen/core/jit_type.h>

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "etude/exported/detail/graph.hpp"
#include "etude/exported/detail/schema.hpp"

namespace etude::detail::pt2 {

/// Resolves the names of one graph's values.
class OperandReader {
 public:
  /// `exported_on` is the type of the export's device. The run's device takes that device's place.
  explicit OperandReader(std::string exported_on) : exported_on_(std::move(exported_on)) {}

  std::size_t slots() const { return count_; }

  /// The name of the value that an argument stands for; null if it is a constant or a list.
  static const std::string* name_in(const json& argument) {
    const Union given(argument);
    if (given.kind == "as_tensor") {
      return &string_in(given.value.at("name"));
    }
    if (given.kind == "as_name") {
      return &string_in(given.value);
    }
    return is_wrapper(given.kind) ? name_in(given.value) : nullptr;
  }

  /// A new slot for an input or a result. A slot without a name can never be read.
  Slot define(const std::string* name) {
    if (name != nullptr) {
      slots_[*name] = count_;
    }
    return count_++;
  }

  /// Makes a name stand for a slot that exists.
  void alias(const std::string& name, Slot slot) { slots_[name] = slot; }

  Result result(const json& output) {
    const Union given(output);
    Result result{.is_list = given.kind == "as_tensors"};
    if (result.is_list) {
      for (const json& item : array_in(given.value)) {
        result.slots.push_back(define(&string_in(item.at("name"))));
      }
    } else if (const std::string* name = name_in(output)) {
      result.slots.push_back(define(name));
    }
    return result;
  }

  /// `type` is the one in the operator's schema.
  Operand operand(const json& argument, const c10::TypePtr& type = c10::AnyType::get()) const {
    const Union given(argument);
    if (const std::string* name = name_in(argument)) {
      return named(*name, type);
    }
    if (is_wrapper(given.kind)) {
      return operand(given.value, type);
    }
    if (given.value.is_array()) {
      return list(given, type);
    }
    if (given.kind == "as_device") {
      const bool on_host = string_in(given.value.at("type")) == "cpu" && exported_on_ != "cpu";
      return on_host ? Operand{.constant = at::Device(at::kCPU)} : Operand{.kind = Operand::Kind::device};
    }
    return {.constant = cast_number(constant(given.kind, given.value), cast_for(type))};
  }

 private:
  static bool is_wrapper(const std::string& kind) {
    return kind == "as_sym_int" || kind == "as_sym_bool" || kind == "as_sym_float" || kind == "as_optional_tensor";
  }

  static c10::TypePtr without_optional(const c10::TypePtr& type) {
    return type->kind() == c10::TypeKind::OptionalType ? type->containedType(0) : type;
  }

  static Cast cast_for(const c10::TypePtr& type) {
    const c10::TypeKind kind = without_optional(type)->kind();
    if (kind == c10::TypeKind::TensorType) {
      return Cast::to_tensor;
    }
    return kind == c10::TypeKind::FloatType ? Cast::to_double : Cast::none;
  }

  static c10::IValue constant(const std::string& kind, const json& value) {
    if (kind == "as_none") {
      return {};
    }
    if (kind == "as_int") {
      return integer_in(value);
    }
    if (kind == "as_float") {
      return float_in(value);
    }
    if (kind == "as_bool") {
      return value.get<bool>();
    }
    if (kind == "as_string") {
      return string_in(value);
    }
    if (kind == "as_complex") {
      return c10::complex<double>(float_in(value.at("real")), float_in(value.at("imag")));
    }
    if (kind == "as_scalar_type") {
      return dtype_in(value);
    }
    if (kind == "as_layout") {
      return layout_in(value);
    }
    if (kind == "as_memory_format") {
      return memory_format_in(value);
    }
    throw Refusal("it has an argument of the kind " + kind + ", which etude lacks: pass only tensors and numbers");
  }

  Operand named(const std::string& name, const c10::TypePtr& type) const {
    const auto found = slots_.find(name);
    if (found == slots_.end()) {
      refuse_damaged("'" + name + "' is used before it is computed");
    }
    return {.kind = Operand::Kind::slot, .slot = found->second, .cast = cast_for(type)};
  }

  Operand list(const Union& given, const c10::TypePtr& type) const {
    const c10::TypePtr whole = without_optional(type);
    Operand list{.kind = Operand::Kind::list,
                 .item_type = whole->kind() == c10::TypeKind::ListType ? whole->containedType(0)
                                                                       : c10::TypePtr(c10::AnyType::get())};
    const std::string item_kind = given.kind.substr(0, given.kind.size() - 1);
    for (const json& item : array_in(given.value)) {
      if (item_kind == "as_tensor") {
        list.items.push_back(named(string_in(item.at("name")), list.item_type));
      } else if (is_wrapper(item_kind)) {
        list.items.push_back(operand(item, list.item_type));
      } else {
        list.items.push_back({.constant = cast_number(constant(item_kind, item), cast_for(list.item_type))});
      }
    }
    const bool fixed = std::ranges::all_of(list.items, [](auto& item) { return item.kind == Operand::Kind::constant; });
    return fixed ? Operand{.constant = list.value({}, at::kCPU)} : list;
  }

  std::string exported_on_;
  std::map<std::string, Slot> slots_;
  std::size_t count_ = 0;
};

}  // namespace etude::detail::pt2
