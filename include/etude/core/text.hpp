// Small helpers for building messages and matching names.
#pragma once

#include <algorithm>
#include <cstddef>
#include <locale>
#include <numeric>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace etude::detail {

/// Streams its arguments into one string, whatever the host's locale.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return std::move(out).str();
}

/// "a, b, c", or "a, b and 7 more" past `limit` items.
inline std::string list_of(const std::vector<std::string>& items, std::size_t limit = 12) {
  std::string text;
  for (std::size_t i = 0; i < std::min(limit, items.size()); ++i) {
    text += (i == 0 ? "" : ", ") + items[i];
  }
  return items.size() > limit ? concat(text, " and ", items.size() - limit, " more") : text;
}

/// The keys of a map, or the first members of a list of pairs.
template <class Pairs>
std::vector<std::string> names_of(const Pairs& pairs) {
  std::vector<std::string> names;
  names.reserve(pairs.size());
  for (const auto& [name, value] : pairs) {
    names.emplace_back(name);
  }
  return names;
}

/// The fewest insertions, deletions and substitutions that turn one sequence into the other.
template <class Sequence>
std::size_t edit_distance(const Sequence& from, const Sequence& to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), std::size_t{0});
  for (const auto& item : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 0; j < to.size(); ++j) {
      const std::size_t substitution = diagonal + (item == to[j] ? 0 : 1);
      diagonal = row[j + 1];
      row[j + 1] = std::min({substitution, row[j] + 1, row[j + 1] + 1});
    }
  }
  return row.back();
}

/// The fix for an unknown name: the known one that it is a slip of, or else the list of them.
inline std::string suggest(const std::string& name, const std::vector<std::string>& known) {
  const auto distance = [&](const std::string& other) { return edit_distance(name, other); };
  const auto nearest = std::ranges::min_element(known, {}, distance);
  if (nearest == known.end()) {
    return "there are none to choose from";
  }
  const bool close = distance(*nearest) <= std::max<std::size_t>(1, name.size() / 3);
  return close ? "did you mean '" + *nearest + "'?" : "choose from " + list_of(known, 40);
}

/// Whether `pattern` names this parameter, or a module that holds it. A `*` stands for any run of characters.
inline bool name_matches(std::string_view pattern, std::string_view name) {
  const std::size_t star = pattern.find('*');
  if (star == std::string_view::npos) {
    return name.starts_with(pattern) &&
           (name.size() == pattern.size() || name[pattern.size()] == '.' || pattern.ends_with('.'));
  }
  if (!name.starts_with(pattern.substr(0, star))) {
    return false;
  }
  for (std::size_t rest = star; rest <= name.size(); ++rest) {
    if (name_matches(pattern.substr(star + 1), name.substr(rest))) {
      return true;
    }
  }
  return false;
}

inline bool any_matches(const std::vector<std::string>& patterns, std::string_view name) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) { return name_matches(pattern, name); });
}

/// The parts between the separators, empty ones too.
inline std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts(1);
  for (const char c : text) {
    c == separator ? void(parts.emplace_back()) : parts.back().push_back(c);
  }
  return parts;
}

}  // namespace etude::detail
