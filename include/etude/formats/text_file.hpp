// Reads UTF-8 text as people save it.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "etude/core/error.hpp"
#include "etude/formats/detail/line_reader.hpp"

namespace etude {

/// A UTF-8 file's lines, without their ends or byte-order marks. It may be gzipped. Any fault is an InputError.
std::vector<std::string> read_lines(const std::filesystem::path& path);

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/formats/detail/text_file_impl.hpp"
#endif
