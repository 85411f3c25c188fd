// Names such as "shard-{000..127}.tar", as WebDataset and NeMo take them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "etude/formats/detail/kaldi_archive.hpp"

namespace etude::detail {

inline constexpr std::size_t kMaxPatternNames = 1000000;

[[noreturn]] inline void refuse_long_pattern(const std::string& pattern) {
  throw InputError(concat("'", pattern.substr(0, 200), "' stands for more than ", kMaxPatternNames,
                          " names, or has more than 4096 characters: correct it, or list the files"));
}

/// The numbers of "8..11" or "008..011"; none if the text is no such range.
inline std::vector<std::string> numbers_in_range(const std::string& text) {
  const std::size_t dots = std::min(text.size(), text.find(".."));
  const std::string from = text.substr(0, dots);
  const std::string to = text.substr(std::min(text.size(), dots + 2));
  const std::optional<std::uint64_t> first = whole_number_in(from);
  const std::optional<std::uint64_t> last = whole_number_in(to);
  if (!first || !last) {
    return {};
  }
  const std::uint64_t steps = std::max(*first, *last) - std::min(*first, *last);
  if (steps >= kMaxPatternNames) {
    refuse_long_pattern(text);
  }
  const bool padded = (from.size() > 1 && from[0] == '0') || (to.size() > 1 && to[0] == '0');
  const std::size_t width = padded ? std::min<std::size_t>(20, std::max(from.size(), to.size())) : 0;
  std::vector<std::string> numbers;
  for (std::uint64_t step = 0; step <= steps; ++step) {
    const std::string digits = std::to_string(*first <= *last ? *first + step : *first - step);
    numbers.push_back(std::string(width - std::min(width, digits.size()), '0') + digits);
  }
  return numbers;
}

/// NeMo has other spellings of the braces around a range, since shells and Hydra take braces for their own.
inline std::string with_plain_braces(std::string pattern) {
  for (const auto& [open, close] :
       {std::pair<std::string, std::string>{"_OP_", "_CL_"}, {"(", ")"}, {"[", "]"}, {"<", ">"}}) {
    for (std::size_t at = pattern.find(open); at != std::string::npos; at = pattern.find(open, at + 1)) {
      const std::size_t end = pattern.find(close, at + open.size());
      const std::string inside = pattern.substr(at + open.size(), end - at - open.size());
      if (end != std::string::npos && (open == "_OP_" || !numbers_in_range(inside).empty())) {
        pattern.replace(at, end + close.size() - at, "{" + inside + "}");
      }
    }
  }
  return pattern;
}

/// What the pattern stands for, in order. Braces hold a range or a list with commas, and do not nest. "::" joins
/// several patterns. A text without any of those gives itself.
inline std::vector<std::string> expand_pattern(const std::string& given) {
  if (given.size() > 4096) {
    refuse_long_pattern(given);
  }
  const std::string pattern = with_plain_braces(given.substr(0, given.find("::")));
  std::vector<std::vector<std::string>> pieces;
  std::size_t count = 1;
  std::size_t done = 0;
  for (std::size_t close = pattern.find('}'); close != std::string::npos; close = pattern.find('}', close + 1)) {
    const std::size_t open = pattern.rfind('{', close);
    if (open == std::string::npos || open < done) {
      continue;
    }
    const std::string inside = pattern.substr(open + 1, close - open - 1);
    std::vector<std::string> choices =
        inside.find(',') != std::string::npos ? split(inside, ',') : numbers_in_range(inside);
    if (!choices.empty()) {
      count *= choices.size();
      pieces.push_back({pattern.substr(done, open - done)});
      pieces.push_back(std::move(choices));
      done = close + 1;
    }
    if (count > kMaxPatternNames || count * pattern.size() > 200 * kMaxPatternNames) {
      refuse_long_pattern(given);
    }
  }
  pieces.push_back({pattern.substr(done)});
  std::vector<std::string> names(count);
  std::size_t repeats = count;
  for (const std::vector<std::string>& choices : pieces) {
    repeats /= choices.size();
    for (std::size_t i = 0; i < count; ++i) {
      names[i] += choices[i / repeats % choices.size()];
    }
  }
  if (const std::size_t joint = given.find("::"); joint != std::string::npos) {
    std::vector<std::string> rest = expand_pattern(given.substr(joint + 2));
    if (names.size() + rest.size() > kMaxPatternNames) {
      refuse_long_pattern(given);
    }
    std::ranges::move(rest, std::back_inserter(names));
  }
  return names;
}

}  // namespace etude::detail
