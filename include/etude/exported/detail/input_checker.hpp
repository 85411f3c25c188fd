// Holds a graph's inputs to the shapes that it was exported for.
#pragma once

#include <charconv>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "etude/exported/detail/schema.hpp"
#include "etude/exported/size_range.hpp"

namespace etude::detail::pt2 {

/// A dimension's size as `factor * symbol + offset`, which is all that `torch.export.Dim` can say. A fixed size has no
/// symbol.
struct LinearSize {
  std::string symbol{};
  std::int64_t factor = 1;
  std::int64_t offset = 0;

  std::int64_t at(std::int64_t value) const { return (factor * value) + offset; }

  /// Reads sympy's form, such as `Add(Mul(Integer(2), Symbol('s6', integer=True)), Integer(1))`. Nothing for any other.
  static std::optional<LinearSize> parse(std::string_view text) {
    LinearSize size;
    if (take(text, "Add(")) {
      const std::size_t last = text.rfind(", Integer(");
      std::string_view tail = last == std::string_view::npos ? "" : text.substr(last + 2);
      if (!take_integer(tail, size.offset) || tail != ")") {
        return std::nullopt;
      }
      text = text.substr(0, last);
    }
    const bool product = take(text, "Mul(");
    if ((product && !(take_integer(text, size.factor) && take(text, ", "))) || !take(text, "Symbol('") ||
        text.find('(') != std::string_view::npos || size.factor <= 0) {
      return std::nullopt;
    }
    size.symbol = text.substr(0, text.find('\''));
    return size;
  }

 private:
  static bool take(std::string_view& text, std::string_view start) {
    const bool there = text.starts_with(start);
    text.remove_prefix(there ? start.size() : 0);
    return there;
  }

  static bool take_integer(std::string_view& text, std::int64_t& value) {
    std::int32_t narrow = 0;
    if (!take(text, "Integer(")) {
      return false;
    }
    text.remove_prefix(std::from_chars(text.data(), text.data() + text.size(), narrow).ptr - text.data());
    value = narrow;
    return take(text, ")");
  }
};

class InputChecker {
 public:
  /// `ranges` is the program's `range_constraints`. `min_batch` is what `etude-export` has found, or 0 for another
  /// file. `allow_size_one` counts only for such another file.
  InputChecker(const json& ranges, std::int64_t min_batch, bool allow_size_one = false)
      : min_batch_(min_batch), allow_size_one_(allow_size_one) {
    for (const auto& [symbol, range] : object_in(ranges)) {
      const auto bound = [&range = range](const char* key, std::int64_t otherwise) {
        return range.at(key).is_null() ? otherwise : std::clamp(integer_in(range.at(key)), -kUnbounded, kUnbounded);
      };
      ranges_[symbol] = {bound("min_val", 0), bound("max_val", kUnbounded)};
    }
  }

  void add_tensor(const std::string& name, const json& meta) {
    Input& input = inputs_.emplace_back(Input{.name = name, .dtype = dtype_in(meta.at("dtype"))});
    for (const json& size : array_in(meta.at("sizes"))) {
      input.sizes.push_back(size_in(size));
    }
  }

  /// `value` is null unless the number is an integer.
  void add_number(const std::string& name, const json& value) {
    inputs_.push_back({.name = name, .sizes = {value.is_null() ? std::nullopt : size_in(value)}});
  }

  void check(const std::vector<at::Tensor>& tensors) const {
    if (tensors.size() != inputs_.size()) {
      std::vector<std::string> names(inputs_.size());
      std::ranges::transform(inputs_, names.begin(), &Input::name);
      throw InputError(concat("the exported model takes ", names.size(), " inputs, and got ", tensors.size(), ": pass ",
                              list_of(names, 100)));
    }
    std::map<std::string_view, Binding> bound;
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      check_kind(inputs_[i], tensors[i]);
      for (std::size_t dim = 0; dim < inputs_[i].sizes.size(); ++dim) {
        if (inputs_[i].sizes[dim]) {
          const std::int64_t size = inputs_[i].dtype ? tensors[i].sizes()[dim] : tensors[i].item().toLong();
          check_size({&inputs_[i], dim}, size, bound);
        }
      }
    }
  }

  /// Narrows `range` to the sizes of this dimension, if the graph has the dimension.
  void narrow(SizeRange& range, std::size_t input, std::size_t dim) const {
    if (input >= inputs_.size() || dim >= inputs_[input].sizes.size()) {
      return;
    }
    if (const std::optional<LinearSize>& size = inputs_[input].sizes[dim]) {
      const auto [low, high] = bounds_of(*size);
      range.low = std::max(range.low, size->at(low));
      range.high = high == kUnbounded ? range.high : std::min(range.high, size->at(high));
    }
  }

 private:
  static constexpr std::int64_t kUnbounded = std::numeric_limits<std::int32_t>::max();

  struct Input {
    std::string name{};
    /// A number has none, and its value is checked as its only size.
    std::optional<at::ScalarType> dtype{};
    std::vector<std::optional<LinearSize>> sizes{};
  };

  /// The dimension that has given a symbol its value.
  struct Binding {
    const Input* input = nullptr;
    std::size_t dim = 0;
    std::int64_t value = 0;

    std::string what() const { return input->dtype ? concat("dimension ", dim) : "the value"; }
  };

  static std::optional<LinearSize> size_in(const json& size) {
    const Union given(size);
    return given.kind == "as_int" ? LinearSize{.offset = integer_in(given.value)}
                                  : LinearSize::parse(string_in(given.value.at("expr_str")));
  }

  static void check_kind(const Input& input, const at::Tensor& tensor) {
    const auto refuse = [&](const auto&... parts) {
      throw InputError(concat("the exported model's input '", input.name, "' ", parts...));
    };
    if (!tensor.defined()) {
      refuse("is an undefined tensor: pass one like that at the export");
    }
    if (!input.dtype) {
      if (tensor.numel() != 1) {
        refuse("was a number at the export: pass a tensor of one element");
      }
      return;
    }
    if (tensor.dim() != std::ssize(input.sizes)) {
      refuse("has the shape ", tensor.sizes(), ", and must have ", input.sizes.size(), " dimensions");
    }
    if (tensor.scalar_type() != input.dtype && !(tensor.is_floating_point() && at::isFloatingType(*input.dtype))) {
      refuse("has the dtype ", tensor.scalar_type(), ": convert it to ", *input.dtype, ", as at the export");
    }
  }

  /// The lowest and the highest value of a size's symbol.
  std::pair<std::int64_t, std::int64_t> bounds_of(const LinearSize& size) const {
    const auto found = ranges_.find(size.symbol);
    return found != ranges_.end() ? found->second : std::pair{std::int64_t{0}, size.symbol.empty() ? 0 : kUnbounded};
  }

  const char* export_advice(bool is_untried_one) const {
    if (is_untried_one) {
      return "with etude-export. If the model treats a size of 1 like any other, set ExportedOptions::allow_size_one";
    }
    return min_batch_ == 0 ? "with a wider range" : "with a batch of this size among the others";
  }

  void check_size(Binding here, std::int64_t size, std::map<std::string_view, Binding>& bound) const {
    const LinearSize& wanted = *here.input->sizes[here.dim];
    const auto refuse = [&](const auto&... parts) {
      throw InputError(concat(here.what(), " of the exported model's input '", here.input->name, "' is ", size,
                              ", and the file ", parts...));
    };
    if (wanted.symbol.empty()) {
      if (size != wanted.offset) {
        refuse("allows only ", wanted.offset, ": if it is meant to vary, export the model with that dimension dynamic");
      }
      return;
    }
    auto [low, high] = bounds_of(wanted);
    // torch.export assumes that no size is 1, and records no guard for a branch on that. `etude-export` has tried a
    // size of 1, and has lowered the ranges where it works.
    const bool is_untried = low == 2 && wanted.at(low) == 2 && min_batch_ == 0;
    low = std::max(is_untried && allow_size_one_ ? 1 : low,
                   here.dim == 0 && here.input == inputs_.data() ? min_batch_ : 0);
    if (size < wanted.at(low) || size > wanted.at(high) || (size - wanted.offset) % wanted.factor != 0) {
      refuse("allows ", wanted.at(low), high == kUnbounded ? " or more" : concat(" to ", wanted.at(high)),
             wanted.factor > 1 ? concat(", in steps of ", wanted.factor) : "",
             ": pad or filter the data, or export the model ", export_advice(is_untried && size == 1));
    }
    here.value = (size - wanted.offset) / wanted.factor;
    if (const Binding& first = bound.emplace(wanted.symbol, here).first->second; first.value != here.value) {
      refuse("allows only ", wanted.at(first.value), ", since it ties that to ", first.what(), " of '",
             first.input->name, "'");
    }
  }

  std::int64_t min_batch_;
  bool allow_size_one_;
  std::map<std::string, std::pair<std::int64_t, std::int64_t>> ranges_;
  std::vector<Input> inputs_;
};

}  // namespace etude::detail::pt2
