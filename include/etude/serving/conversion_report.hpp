// What a conversion has written.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace etude {

/// A tensor of a written file that has new values.
struct ReplacedTensor {
  /// The names of the weights that the tensor is made of: one, unless the file joins or folds several.
  std::vector<std::string> weights{};
  /// The tensor's name in the file.
  std::string tensor{};
  /// How the file stores the tensor, in words: "float32", or "int8, transposed".
  std::string form{};
};

/// One written file.
struct ConvertedFile {
  /// Where the file is.
  std::filesystem::path path{};
  /// Its tensors that have new values.
  std::vector<ReplacedTensor> replaced{};
};

/// The result of a conversion.
struct ConversionReport {
  /// The files, in the order of the served files.
  std::vector<ConvertedFile> files{};
  /// Trained weights that no file holds, since only training reads them or the files lack their whole branch.
  std::vector<std::string> left_out{};
};

}  // namespace etude
