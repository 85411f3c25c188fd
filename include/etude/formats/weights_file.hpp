// Reads and writes weights in either of Python's formats.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "etude/formats/detail/stored_tensor.hpp"
#include "etude/formats/files.hpp"

namespace etude {

/// An open `.pt` or safetensors file, or Hugging Face's index of several, told apart by the content. Tensors are read
/// one at a time, and nothing in the file is ever run. Whatever is wrong with it is an InputError.
class WeightsFile {
 public:
  /// Reads the list of the tensors. Throws InputError for a file that is missing, damaged or of another kind.
  explicit WeightsFile(const std::filesystem::path& path);

  /// Each tensor's name and shape.
  std::map<std::string, std::vector<std::int64_t>> shapes() const;

  /// A tensor on the CPU, of the type that it was saved in. Throws InputError if the file is damaged.
  at::Tensor read(const std::string& name) const;

 private:
  struct Entry {
    std::shared_ptr<const detail::InputFile> file;
    detail::StoredTensor stored;
  };

  void open_shards();

  std::filesystem::path path_;
  std::map<std::string, Entry> entries_;
};

/// Writes `{"state_dict": tensors}` for `torch.load(weights_only=True)`. The file is whole or absent. Throws Error if
/// it cannot be written.
void save_pt(const std::filesystem::path& path, const NamedTensors& tensors);

/// Writes the tensors in the safetensors format. The file is whole or absent. Throws Error if it cannot be written.
void save_safetensors(const std::filesystem::path& path, const NamedTensors& tensors);

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/formats/detail/weights_file_impl.hpp"
#endif
