// The system's zlib, which is loaded on first use, so that a program need not link zlib.
#pragma once

#include <dlfcn.h>

namespace etude::detail {

/// Null if zlib is not installed.
template <class Function>
Function* zlib_function(const char* name) {
  static void* const library = ::dlopen("libz.so.1", RTLD_NOW);
  return reinterpret_cast<Function*>(library != nullptr ? ::dlsym(library, name) : nullptr);
}

}  // namespace etude::detail
