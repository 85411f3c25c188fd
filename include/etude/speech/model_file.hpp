// A file that goes with a model, such as its tokens, from a folder or from inside an exported model.
#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>

#include "etude/core/error.hpp"

namespace etude {

/// A file's content, and its name for messages.
struct ModelFile {
  /// The file's name in messages.
  std::string name{};
  /// The file's content.
  std::string bytes{};
};

/// Reads a file of at most 256 MiB. Any fault is an InputError.
inline ModelFile read_model_file(const std::filesystem::path& path) {
  std::error_code code;
  const std::uintmax_t size = std::filesystem::file_size(path, code);
  if (!code && size > std::uintmax_t{256} << 20U) {
    throw InputError(path.string() + " is longer than 256 MiB: check that it is the right file");
  }
  ModelFile file{.name = path.string(), .bytes = std::string(code ? 0 : size, '\0')};
  if (code || !std::ifstream(path, std::ios::binary).read(file.bytes.data(), std::ssize(file.bytes))) {
    throw InputError("cannot read " + file.name + (code ? ": " + code.message() : "") +
                     "; check the path and its permissions");
  }
  return file;
}

}  // namespace etude
