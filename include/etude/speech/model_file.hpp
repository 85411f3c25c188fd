// A file that goes with a model, such as its tokens, from a folder or from inside an exported model.
#pragma once

#include <filesystem>
#include <string>

namespace etude {

/// A file's content, and what to call it in a message.
struct ModelFile {
  /// What messages call it.
  std::string name{};
  /// Its content.
  std::string bytes{};
};

/// Reads a file of at most 256 MiB. Any fault is an InputError.
inline ModelFile read_model_file(const std::filesystem::path& path);

}  // namespace etude

#include "etude/speech/detail/model_file_impl.hpp"
