// Checks that many parts make, of options and of exceptions.
#pragma once

#include <algorithm>
#include <new>
#include <string>
#include <string_view>
#include <vector>

#include "etude/core/detail/text.hpp"
#include "etude/core/error.hpp"

namespace etude::detail {

[[noreturn, gnu::cold]] inline void refuse_option(std::string_view name, const Word& value, std::string_view rule) {
  throw InputError(joined_words({Word(name), Word(" is "), value, Word(", but it must be "), Word(rule)}));
}

/// Refuses an option's value unless `ok`. `rule` completes "it must be".
template <class T>
void require_option(bool ok, std::string_view name, const T& value, std::string_view rule) {
  if (!ok) {
    refuse_option(name, Word(value), rule);
  }
}

/// Refuses a pattern that names nothing in the model, since such a pattern is a mistake.
inline void require_matches(std::string_view option, const std::vector<std::string>& patterns,
                            const std::vector<std::string>& names) {
  for (const std::string& pattern : patterns) {
    if (std::ranges::none_of(names, [&](const std::string& name) { return name_matches(pattern, name); })) {
      throw InputError(concat(option, " has '", pattern, "', which names nothing in the model: choose from ",
                              list_of(names), ", or their modules"));
    }
  }
}

/// Whether an allocation failed. The CPU allocator and TorchScript say so only in their text.
inline bool is_out_of_memory(const std::exception& error) {
  if (dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
      dynamic_cast<const std::bad_alloc*>(&error) != nullptr) {
    return true;
  }
  const std::string message = message_of(error);
  return message.find("DefaultCPUAllocator: ") != std::string::npos ||
         message.find("CUDA out of memory") != std::string::npos;
}

}  // namespace etude::detail
