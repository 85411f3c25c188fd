// The definitions for etude/formats/weights_file.hpp.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "etude/detail/formats/pt_reader.hpp"
#include "etude/formats/weights_file.hpp"

namespace etude {

ETUDE_INLINE WeightsFile::WeightsFile(const std::filesystem::path& path)
    : file_(std::make_shared<detail::InputFile>(path)) {
  const std::string start = file_->read(0, std::min<std::uint64_t>(file_->size(), 32), "the start");
  if (start.starts_with("PK\3\4") || start.find("\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19") < start.size()) {
    index_ = detail::PtReader::index_of(*file_);
  } else if (start.size() > 8 && start[8] == '{') {
    index_ = detail::read_safetensors_header(*file_).tensors;
  } else if (start.starts_with("version https://git-lfs")) {
    file_->fail("it is a Git LFS pointer, not the weights: fetch them with `git lfs pull`");
  } else {
    file_->fail("it is neither a file from torch.save nor a safetensors file: check the path");
  }
}

ETUDE_INLINE std::map<std::string, std::vector<std::int64_t>> WeightsFile::shapes() const {
  std::map<std::string, std::vector<std::int64_t>> shapes;
  for (const auto& [name, stored] : index_) {
    shapes[name] = stored.shape;
  }
  return shapes;
}

ETUDE_INLINE at::Tensor WeightsFile::read(const std::string& name) const {
  const auto found = index_.find(name);
  if (found == index_.end()) {
    throw InputError(file_->path().string() + " has no '" + name +
                     "': " + detail::suggest(name, detail::names_of(index_)));
  }
  return detail::read_stored(*file_, found->second);
}

}  // namespace etude
