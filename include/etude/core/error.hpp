// The exceptions that etude throws.
#pragma once

#include <c10/util/Exception.h>

#include <exception>
#include <new>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "etude/core/detail/text.hpp"
#include "etude/core/version.hpp"

namespace etude {

/// Anything that etude cannot do. The message names the place and the fix.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An Error that the caller can mend by changing an option, a config or a data file.
class InputError : public Error {
 public:
  using Error::Error;
};

/// An exception's message, without the C++ stack trace that LibTorch appends.
inline std::string message_of(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  return from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
}

namespace detail {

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

/// Refuses a pattern that names nothing in the model, since that is a slip.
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

}  // namespace detail
}  // namespace etude
