// Small helpers for building messages and matching names.
#pragma once

#include <algorithm>
#include <cstddef>
#include <initializer_list>
#include <locale>
#include <memory>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "etude/core/edit_distance.hpp"

namespace etude::detail {

/// Refers to anything that can be streamed.
class Word {
 public:
  template <class T>
  explicit Word(const T& value) : value_(static_cast<const void*>(std::addressof(value))), write_(write<T>) {}
  explicit Word(const char* text) : value_(text), write_(write_text) {}

  void write_to(std::ostream& out) const { write_(out, value_); }

 private:
  template <class T>
  static void write(std::ostream& out, const void* value) {
    out << *static_cast<const T*>(value);
  }

  static void write_text(std::ostream& out, const void* text) { out << static_cast<const char*>(text); }

  const void* value_;
  void (*write_)(std::ostream&, const void*);
};

[[gnu::noinline]] inline std::string joined_words(std::initializer_list<Word> words) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  for (const Word& word : words) {
    word.write_to(out);
  }
  return std::move(out).str();
}

/// Streams its arguments into one string, whatever the host's locale. The template is thin, since hundreds of messages
/// instantiate it.
template <class... Parts>
std::string concat(const Parts&... parts) {
  return joined_words({Word(parts)...});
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

/// The fix for an unknown name: the known name whose spelling is close, or else the list of known names.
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

/// The parts between the separators, empty parts too.
inline std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts(1);
  for (const char c : text) {
    if (c == separator) {
      parts.emplace_back();
    } else {
      parts.back().push_back(c);
    }
  }
  return parts;
}

}  // namespace etude::detail
