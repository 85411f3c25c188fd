// The definitions for etude/formats/weights_file.hpp.
#pragma once

#include "etude/formats/detail/pt_reader.hpp"
#include "etude/formats/detail/pt_writer.hpp"
#include "etude/formats/detail/safetensors.hpp"
#include "etude/formats/detail/strict_json.hpp"
#include "etude/formats/text_file.hpp"
#include "etude/formats/weights_file.hpp"

namespace etude {

namespace detail {

inline TensorIndex tensors_in(const InputFile& file) {
  const std::string start = file.read_up_to(0, 32);
  if (start.starts_with("PK\3\4") || start.find("\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19") < start.size()) {
    return PtReader::index_of(file);
  }
  if (start.size() > 8 && start[8] == '{') {
    return read_safetensors_header(file).tensors;
  }
  if (start.starts_with("version https://git-lfs")) {
    file.fail("it is a Git LFS pointer, not the weights: fetch them with `git lfs pull`");
  }
  file.fail("it is neither a file from torch.save nor a safetensors file: check the path");
}

}  // namespace detail

ETUDE_INLINE WeightsFile::WeightsFile(const std::filesystem::path& path) : path_(path) {
  const auto file = std::make_shared<const detail::InputFile>(path);
  // A safetensors file starts with a length, whose high bytes are 0.
  const std::string start = file->read_up_to(0, 8);
  if (start.find('{') != std::string::npos && detail::is_utf8_text(start)) {
    open_shards();
    return;
  }
  for (const auto& [name, stored] : detail::tensors_in(*file)) {
    entries_[name] = {file, stored};
  }
}

ETUDE_INLINE void WeightsFile::open_shards() {
  const auto refuse = [&](const std::string& problem) { throw InputError(path_.string() + ": " + problem); };
  const std::string text = detail::read_settings(path_, 64);
  nlohmann::json index;
  try {
    index = detail::StrictJson::parse(text);
  } catch (const InputError& error) {
    refuse(detail::concat("it is not valid JSON (", error.what(), "): download it again"));
  }
  if (!index.contains("weight_map") || !index["weight_map"].is_object()) {
    refuse("it is JSON without a \"weight_map\": name the file of weights, or its index");
  }
  std::map<std::string, std::vector<std::string>> names_by_shard;
  for (const auto& [name, shard] : index["weight_map"].get_ref<const nlohmann::json::object_t&>()) {
    if (!shard.is_string()) {
      refuse("it names no file for '" + name + "': download it again");
    }
    names_by_shard[shard].push_back(name);
  }
  for (const auto& [shard, names] : names_by_shard) {
    if (std::error_code code; !std::filesystem::exists(path_.parent_path() / shard, code)) {
      refuse("its shard " + shard + " is not beside it: download that too");
    }
    const auto file = std::make_shared<const detail::InputFile>(path_.parent_path() / shard);
    const detail::TensorIndex tensors = detail::tensors_in(*file);
    for (const std::string& name : names) {
      if (!tensors.contains(name)) {
        refuse(detail::concat("its shard ", shard, " has no '", name, "': download both again"));
      }
      entries_[name] = {file, tensors.at(name)};
    }
  }
}

ETUDE_INLINE std::map<std::string, std::vector<std::int64_t>> WeightsFile::shapes() const {
  std::map<std::string, std::vector<std::int64_t>> shapes;
  for (const auto& [name, entry] : entries_) {
    shapes[name] = entry.stored.shape;
  }
  return shapes;
}

ETUDE_INLINE at::Tensor WeightsFile::read(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) {
    throw InputError(path_.string() + " has no '" + name + "': " + detail::suggest(name, detail::names_of(entries_)));
  }
  return detail::read_stored(*found->second.file, found->second.stored);
}

ETUDE_INLINE void save_pt(const std::filesystem::path& path, const NamedTensors& tensors) {
  detail::replace_file(path, [&](const detail::File& file) {
    detail::PtWriter writer(file);
    for (const auto& entry : tensors) {
      writer.add(entry.first, detail::concat(entry.second.unsafeGetTensorImpl()), [&] { return entry.second; });
    }
    writer.finish();
  });
}

ETUDE_INLINE void save_safetensors(const std::filesystem::path& path, const NamedTensors& tensors) {
  detail::replace_file(path, [&](const detail::File& file) {
    detail::write_safetensors([&](std::string_view bytes) { file.write(bytes); }, tensors);
  });
}

}  // namespace etude
