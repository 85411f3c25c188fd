// The conditions on the inputs' sizes under which a trace holds. `torch.export` writes them as Python source, which is
// parsed here as arithmetic and never run.
#pragma once

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "etude/exported/detail/input_paths.hpp"
#include "etude/exported/detail/size_operators.hpp"

namespace etude::detail::pt2 {

/// The place of each input in the list that a graph takes, by the expression that names the input.
using GuardInputs = std::map<std::string, std::size_t, std::less<>>;

/// One step of a guard in postfix order.
struct GuardStep {
  enum class Kind : std::uint8_t { constant, value, size, stride, storage_offset, function, choice };

  Kind kind = Kind::constant;
  /// The constant, or the dimension.
  c10::Scalar number = 0;
  std::size_t input = 0;
  const SizeOperator* function = nullptr;
};

/// Reads the part of Python that PyTorch prints guards in, and refuses anything else.
class GuardParser {
 public:
  static std::vector<GuardStep> parse(std::string_view text, const GuardInputs& inputs) {
    GuardParser parser(text, inputs);
    parser.expression();
    parser.require(parser.rest_.empty());
    return std::move(parser.steps_);
  }

 private:
  using Kind = GuardStep::Kind;

  struct Infix {
    std::string_view sign;
    std::string_view function;
    int precedence;
  };

  static constexpr int kNot = 3;
  static constexpr int kComparison = 4;
  static constexpr int kSign = 10;
  static constexpr int kMaxDepth = 200;
  /// A sign comes before any sign that it starts with.
  static constexpr std::array<Infix, 19> kInfixes{{{"or ", "or_", 1},
                                                   {"and ", "and_", 2},
                                                   {"<<", "lshift", 7},
                                                   {">>", "rshift", 7},
                                                   {"==", "eq", 4},
                                                   {"!=", "ne", 4},
                                                   {"<=", "le", 4},
                                                   {">=", "ge", 4},
                                                   {"<", "lt", 4},
                                                   {">", "gt", 4},
                                                   {"|", "or_", 5},
                                                   {"&", "and_", 6},
                                                   {"+", "add", 8},
                                                   {"-", "sub", 8},
                                                   {"**", "pow", 11},
                                                   {"*", "mul", 9},
                                                   {"//", "floordiv", 9},
                                                   {"/", "truediv", 9},
                                                   {"%", "mod", 9}}};

  GuardParser(std::string_view text, const GuardInputs& inputs) : text_(text), rest_(text), inputs_(inputs) {}

  void require(bool understood) const {
    if (!understood) {
      throw Refusal(concat("it has the guard ",
                           json(text_.substr(0, 200)).dump(-1, ' ', true, json::error_handler_t::replace),
                           ", which etude cannot check: export the model with etude-export"));
    }
  }

  bool take(std::string_view start) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size()));
    const bool there = rest_.starts_with(start);
    rest_.remove_prefix(there ? start.size() : 0);
    return there;
  }

  void apply(std::string_view name) { steps_.push_back({.kind = Kind::function, .function = size_operator(name)}); }

  void expression() {
    require(++depth_ < kMaxDepth);
    operation(0);
    if (take("if ")) {
      operation(0);
      require(take("else "));
      expression();
      steps_.push_back({.kind = Kind::choice});
    }
    --depth_;
  }

  /// Reads operands and the operators between them that bind more tightly than `outer`.
  void operation(int outer) {
    require(++depth_ < kMaxDepth);
    operand();
    bool compared = false;
    while (true) {
      take("");
      const auto* const infix =
          std::ranges::find_if(kInfixes, [&](const Infix& each) { return rest_.starts_with(each.sign); });
      if (infix == kInfixes.end() || infix->precedence <= outer) {
        break;
      }
      const bool compares = infix->precedence == kComparison;
      require(!std::exchange(compared, compares) || !compares);  // a < b < c is not (a < b) < c
      take(infix->sign);
      operation(std::min(infix->precedence, kSign));  // a power binds to the right
      apply(infix->function);
    }
    --depth_;
  }

  void operand() {
    if (take("not ")) {
      operation(kNot);
      apply("sym_not");
    } else if (take("-")) {
      operation(kSign);
      apply("neg");
    } else if (take("(")) {
      expression();
      require(take(")"));
    } else if (take("True")) {
      steps_.push_back({.number = true});
    } else if (take("False")) {
      steps_.push_back({.number = false});
    } else if (take("math.inf")) {
      steps_.push_back({.number = std::numeric_limits<double>::infinity()});
    } else if (rest_.starts_with("L[")) {
      input();
    } else if (!rest_.empty() && std::isdigit(static_cast<unsigned char>(rest_.front())) != 0) {
      steps_.push_back({.number = number()});
    } else {
      call();
    }
  }

  c10::Scalar number() {
    std::int64_t whole = 0;
    double real = 0;
    const auto as_whole = std::from_chars(rest_.data(), rest_.data() + rest_.size(), whole);
    const auto as_real = std::from_chars(rest_.data(), rest_.data() + rest_.size(), real);
    require(as_real.ec == std::errc{});
    rest_.remove_prefix(as_real.ptr - rest_.data());
    return as_whole.ptr == as_real.ptr && as_whole.ec == std::errc{} ? c10::Scalar(whole) : c10::Scalar(real);
  }

  /// Takes the path that `root` and the remaining text start with, and gives its input.
  std::optional<std::size_t> take_path(std::string_view root) {
    const std::string text = concat(root, rest_.substr(0, kMaxPathBytes));
    // An input has no children, so only the greatest key that is not above the text can be its prefix.
    const auto above = inputs_.upper_bound(text);
    const auto found = above == inputs_.begin() ? inputs_.end() : std::prev(above);
    if (found == inputs_.end() || !text.starts_with(found->first)) {
      return std::nullopt;
    }
    rest_.remove_prefix(found->first.size() - root.size());
    return found->second;
  }

  void input() {
    std::optional<std::size_t> place = take_path("");
    if (!place) {
      rest_.remove_prefix(rest_.find(']') + 1);
      place = take_path(kKeywordsPath);
    }
    require(place.has_value());
    GuardStep step{.kind = Kind::value, .input = place.value()};
    const bool is_size = take(".size()[");
    if (is_size || take(".stride()[")) {
      step.kind = is_size ? Kind::size : Kind::stride;
      step.number = number();
      require(step.number.isIntegral(/*includeBool=*/false) && take("]"));
    } else if (take(".storage_offset()")) {
      step.kind = Kind::storage_offset;
    } else {
      take(".item()");
    }
    steps_.push_back(step);
  }

  void call() {
    static constexpr std::array<std::pair<std::string_view, std::string_view>, 13> kFunctions{
        {{"max(", "sym_max"},
         {"min(", "sym_min"},
         {"torch.sym_max(", "sym_max"},
         {"torch.sym_min(", "sym_min"},
         {"abs(", "abs"},
         {"round(", "round"},
         {"math.floor(", "floor"},
         {"math.ceil(", "ceil"},
         {"math.trunc(", "trunc"},
         {"math.log2(", "sym_log2"},
         {"torch._sym_sqrt(", "sym_sqrt"},
         {"torch.sym_float(", "sym_float"},
         {"float(", "sym_float"}}};
    const auto* const found =
        std::ranges::find_if(kFunctions, [&](const auto& each) { return rest_.starts_with(each.first); });
    require(found != kFunctions.end() && take(found->first));
    expression();
    if (size_operator(found->second)->arguments == 1) {
      apply(found->second);
    } else {
      while (take(",")) {
        expression();
        apply(found->second);
      }
    }
    require(take(")"));
  }

  std::string_view text_;
  std::string_view rest_;
  const GuardInputs& inputs_;
  std::vector<GuardStep> steps_;
  int depth_ = 0;
};

class Guard {
 public:
  Guard(std::string text, const GuardInputs& inputs)
      : text_(std::move(text)), steps_(GuardParser::parse(text_, inputs)) {}

  /// Throws InputError unless the guard holds.
  void check(const std::vector<at::Tensor>& inputs) const {
    if (holds(inputs)) {
      return;
    }
    std::string shapes;
    for (const at::Tensor& input : inputs) {
      shapes += concat(shapes.empty() ? "" : ", ", input.sizes());
    }
    throw InputError(
        concat("the exported model holds only where ", text_, ", and its inputs have the shapes ", shapes,
               ": pad or filter the data, or export a model that does not branch on that size, with etude-export"));
  }

 private:
  bool holds(const std::vector<at::Tensor>& inputs) const {
    std::vector<c10::Scalar> stack;
    try {
      for (const GuardStep& step : steps_) {
        const c10::Scalar result = result_of(step, inputs, stack);
        stack.push_back(result);
      }
    } catch (const c10::Error&) {
      return false;  // such as a division by zero, which Python refuses too
    }
    return stack.back().toBool();
  }

  /// Takes the step's operands off the stack.
  static c10::Scalar result_of(const GuardStep& step, const std::vector<at::Tensor>& inputs,
                               std::vector<c10::Scalar>& stack) {
    const auto pop = [&] {
      c10::Scalar last = std::move(stack.back());
      stack.pop_back();
      return last;
    };
    switch (step.kind) {
      case GuardStep::Kind::constant:
        return step.number;
      case GuardStep::Kind::value:
        return inputs[step.input].item();
      case GuardStep::Kind::size:
        return inputs[step.input].size(step.number.toLong());
      case GuardStep::Kind::stride:
        return inputs[step.input].stride(step.number.toLong());
      case GuardStep::Kind::storage_offset:
        return inputs[step.input].storage_offset();
      case GuardStep::Kind::function: {
        const c10::Scalar right = pop();
        return (*step.function)(step.function->arguments == 2 ? pop() : right, right).toScalar();
      }
      case GuardStep::Kind::choice:
        break;
    }
    const c10::Scalar otherwise = pop();
    const bool condition = pop().toBool();
    const c10::Scalar chosen = pop();
    return condition ? chosen : otherwise;
  }

  std::string text_;
  std::vector<GuardStep> steps_;
};

}  // namespace etude::detail::pt2
