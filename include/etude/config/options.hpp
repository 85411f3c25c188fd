// Reads a section into a struct of options, such as the speech front ends' or a program's own.
#pragma once

#include "etude/config/section.hpp"

namespace etude {

/// Reads a whole section over the given defaults, by calling `read_options(Section&, Options&)`, which is declared
/// beside `Options`. Throws InputError for an unknown key or a bad value.
template <class Options>
Options options_from(Section section, Options options = {}) {
  read_options(section, options);
  section.finish();
  return options;
}

}  // namespace etude
