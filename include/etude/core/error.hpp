// The exceptions that etude throws.
#pragma once

#include <c10/util/Exception.h>

#include <exception>
#include <stdexcept>
#include <string>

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

}  // namespace etude

#include "etude/core/detail/checks.hpp"
