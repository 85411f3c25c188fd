// What the fuzz targets share. scripts/sanitize.sh builds and runs them.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string>

#include "etude/formats/weights_file.hpp"

namespace fuzz {

/// The path of a file in memory that holds these bytes, until the next call.
inline std::string file_of(const std::uint8_t* data, std::size_t size) {
  static const int descriptor = ::memfd_create("input", 0);
  if (::ftruncate(descriptor, 0) != 0 || ::pwrite(descriptor, data, size, 0) != static_cast<ssize_t>(size)) {
    std::abort();
  }
  return "/proc/self/fd/" + std::to_string(descriptor);
}

/// Reads each tensor that `index_of(file)` finds. Any exception but an InputError is a finding.
template <class IndexOf>
int read_tensors(const std::uint8_t* data, std::size_t size, const IndexOf& index_of) {
  try {
    const etude::detail::InputFile file(file_of(data, size));
    for (const auto& [name, stored] : index_of(file)) {
      if (etude::detail::read_stored(file, stored).storage().nbytes() > size) {
        std::abort();
      }
    }
  } catch (const etude::InputError&) {
    return 0;
  }
  return 0;
}

}  // namespace fuzz
