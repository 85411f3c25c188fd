// Python's operators on numbers, with which a graph computes its sizes.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <functional>
#include <string_view>

#include "etude/exported/detail/graph.hpp"

namespace etude::detail::pt2 {

/// An operator on sizes. It gives an integer if all its arguments are integers and it has a function for integers.
struct SizeOperator {
  /// Wide enough for the product of two integers, so that an overflow can be seen afterwards.
  __extension__ using Wide = __int128;
  enum class Gives : std::uint8_t { number, integer, boolean };

  std::string_view name;
  std::size_t arguments;
  Wide (*on_integers)(Wide, Wide);
  double (*on_floats)(double, double);
  Gives gives = Gives::number;

  /// Python rounds a quotient down, and C++ towards zero.
  static Wide floor_divide(Wide a, Wide b) {
    TORCH_CHECK(b != 0, "a size is divided by zero");
    return (a / b) - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
  }

  static Wide power_of_two(Wide exponent) {
    TORCH_CHECK(exponent >= 0 && exponent < 63, "a size is shifted too far");
    return Wide{1} << exponent;
  }

  c10::IValue operator()(const c10::Scalar& a, const c10::Scalar& b) const {
    const bool whole = a.isIntegral(/*includeBool=*/true) && b.isIntegral(/*includeBool=*/true);
    if (whole && on_integers != nullptr) {
      const Wide result = on_integers(a.toLong(), b.toLong());
      TORCH_CHECK(result == static_cast<std::int64_t>(result), "a size has overflowed");
      const bool logical = (name == "and_" || name == "or_") && a.isBoolean() && b.isBoolean();
      return gives == Gives::boolean || logical ? c10::IValue(result != 0) : static_cast<std::int64_t>(result);
    }
    TORCH_CHECK(on_floats != nullptr, "it takes only whole numbers");
    const double result = on_floats(a.toDouble(), b.toDouble());
    if (gives == Gives::integer || (name == "pow" && whole && b.toLong() >= 0)) {
      TORCH_CHECK(std::abs(result) < 0x1p62, "a size has overflowed");
      return static_cast<std::int64_t>(result);
    }
    return gives == Gives::boolean ? c10::IValue(result != 0) : result;
  }
};

/// Null if there is none of this name.
inline const SizeOperator* size_operator(std::string_view name) {
  using enum SizeOperator::Gives;
  using Wide = SizeOperator::Wide;
  constexpr auto both = []<class Function>(std::string_view own, std::size_t arguments, SizeOperator::Gives gives,
                                           Function) {
    constexpr auto call = []<class T>(T a, T b) { return static_cast<T>(Function{}(a, b)); };
    return SizeOperator{own, arguments, call, call, gives};
  };
  constexpr auto same = [](Wide a, Wide) { return a; };
  static constexpr std::array all{
      both("add", 2, number, std::plus{}),
      both("sub", 2, number, std::minus{}),
      both("mul", 2, number, std::multiplies{}),
      both("neg", 1, number, [](auto a, auto) { return -a; }),
      both("pos", 1, number, [](auto a, auto) { return a; }),
      both("abs", 1, number, [](auto a, auto) { return a < 0 ? -a : a; }),
      both("sym_max", 2, number, [](auto a, auto b) { return std::max(a, b); }),
      both("sym_min", 2, number, [](auto a, auto b) { return std::min(a, b); }),
      both("eq", 2, boolean, std::equal_to{}),
      both("ne", 2, boolean, std::not_equal_to{}),
      both("lt", 2, boolean, std::less{}),
      both("le", 2, boolean, std::less_equal{}),
      both("gt", 2, boolean, std::greater{}),
      both("ge", 2, boolean, std::greater_equal{}),
      both("sym_not", 1, boolean, [](auto a, auto) { return a == 0; }),
      SizeOperator{"floordiv", 2, SizeOperator::floor_divide,
                   [](double a, double b) {
                     return std::floor(((a - std::fmod(a, b)) / b) + 0.5) - (std::fmod(a, b) * b < 0 ? 1 : 0);
                   }},
      SizeOperator{"mod", 2, [](Wide a, Wide b) { return a - (b * SizeOperator::floor_divide(a, b)); },
                   [](double a, double b) { return std::fmod(a, b) + (std::fmod(a, b) * b < 0 ? b : 0); }},
      SizeOperator{"truediv", 2, nullptr, [](double a, double b) { return a / b; }},
      SizeOperator{"pow", 2, nullptr, [](double a, double b) { return std::pow(a, b); }},
      SizeOperator{"and_", 2, [](Wide a, Wide b) { return a & b; }, nullptr},
      SizeOperator{"or_", 2, [](Wide a, Wide b) { return a | b; }, nullptr},
      SizeOperator{"lshift", 2, [](Wide a, Wide b) { return a * SizeOperator::power_of_two(b); }, nullptr},
      SizeOperator{"rshift", 2,
                   [](Wide a, Wide b) { return SizeOperator::floor_divide(a, SizeOperator::power_of_two(b)); },
                   nullptr},
      SizeOperator{"sym_float", 1, nullptr, [](double a, double) { return a; }},
      SizeOperator{"sym_sqrt", 1, nullptr, [](double a, double) { return std::sqrt(a); }},
      SizeOperator{"sym_log2", 1, nullptr, [](double a, double) { return std::log2(a); }},
      SizeOperator{"sym_int", 1, same, [](double a, double) { return std::trunc(a); }, integer},
      SizeOperator{"trunc", 1, same, [](double a, double) { return std::trunc(a); }, integer},
      SizeOperator{"floor", 1, same, [](double a, double) { return std::floor(a); }, integer},
      SizeOperator{"ceil", 1, same, [](double a, double) { return std::ceil(a); }, integer},
      SizeOperator{"round", 1, same, [](double a, double) { return std::nearbyint(a); }, integer}};
  const auto* const found = std::ranges::find(all, name, &SizeOperator::name);
  return found == all.end() ? nullptr : found;
}

/// The kernel for a target such as `_operator.floordiv` or `torch.sym_max`; empty if there is none for that many
/// arguments.
inline Kernel size_kernel(std::string_view target, std::size_t arguments) {
  const std::string_view module = target.substr(0, target.rfind('.'));
  if (module != "_operator" && module != "math" && module != "builtins" && module != "torch") {
    return {};
  }
  std::string_view name = target.substr(target.rfind('.') + 1);
  name.remove_prefix(name.starts_with('_') ? 1 : 0);
  if (name == "sym_ite" && arguments == 3) {
    return [](const Node&, Values& stack, at::Device) { stack = {stack[stack[0].toScalar().toBool() ? 1 : 2]}; };
  }
  const SizeOperator* const function = size_operator(name);
  if (function == nullptr || function->arguments != arguments) {
    return {};
  }
  return [function](const Node&, Values& stack, at::Device) {
    stack.front() = (*function)(stack.front().toScalar(), stack.back().toScalar());
  };
}

}  // namespace etude::detail::pt2
