// Reads one checkpoint, and nothing from it that has not been verified.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "etude/checkpoint/detail/write_files.hpp"

namespace etude::detail {

/// A file that is missing or has changed is `Damaged`. Any other trouble, such as a permission, is a plain error.
class CheckpointReader final : public SavedState {
 public:
  /// `trusted` says that another rank has just verified the checkpoint.
  explicit CheckpointReader(std::filesystem::path folder, bool trusted = false)
      : folder_(std::move(folder)), trusted_(trusted) {
    const InputFile manifest(present(kManifestFile));
    manifest.expect(manifest.size() < (std::uint64_t{1} << 28U), "the list of files");
    try {
      const nlohmann::json content = nlohmann::json::parse(manifest.read(0, manifest.size(), "the list of files"));
      if (const int version = content.at("format_version"); version > kCheckpointFormat) {
        throw InputError(concat(place(), " has checkpoint format ", version, ", but etude ", kVersion,
                                " reads formats up to ", kCheckpointFormat, ": use a newer etude"));
      }
      for (const auto& [name, entry] : content.at("files").items()) {
        manifest.expect(name.find('/') == std::string::npos, "the list of files");
        files_[name] = {entry.at("bytes"), entry.at("xxh64")};
      }
      manifest.expect(files_.contains(kStateFile), "the list of files");
      const InputFile state(verified(kStateFile));
      values_ = parse_exact(state.read(0, state.size(), "the state"));
    } catch (const nlohmann::json::exception&) {
      manifest.expect(false, "the list of files");
    }
  }

  void set_branch_point(bool is_one) { branch_point_ = is_one; }
  bool is_branch_point() const override { return branch_point_; }

  /// Checks every file now, instead of when its part is first read.
  void verify() const {
    for (const auto& [name, file] : files_) {
      if (name != kStateFile) {
        index(part_of(name));
      }
    }
  }

  std::uint64_t bytes() const {
    std::uint64_t total = 0;
    for (const auto& [name, file] : files_) {
      total += file.bytes;
    }
    return total;
  }

  std::string place() const override { return folder_.string(); }
  const nlohmann::json& values() const override { return values_; }

  std::map<std::string, Shape> shapes(const std::string& part) const override {
    std::map<std::string, Shape> shapes;
    for (const auto& [name, whole] : index(part)) {
      shapes[name] = whole.shape;
    }
    return shapes;
  }

  at::Tensor read(const std::string& part, const std::string& name) const override {
    const Shape& shape = find(part, name).shape;
    return read_flat(part, name, 0, c10::multiply_integers(shape)).view(shape);
  }

  at::Tensor read_flat(const std::string& part, const std::string& name, std::int64_t begin,
                       std::int64_t count) const override {
    const Whole& whole = find(part, name);
    const at::Tensor flat = at::empty({count}, whole.dtype);
    const std::int64_t width = flat.element_size();
    for (const Stretch& stretch : whole.stretches) {
      const std::int64_t from = std::max(begin, stretch.begin);
      const std::int64_t to = std::min(begin + count, stretch.begin + stretch.count);
      if (from < to) {
        InputFile(folder_ / stretch.file)
            .read_into(static_cast<char*>(flat.mutable_data_ptr()) + ((from - begin) * width),
                       stretch.offset + ((from - stretch.begin) * width), (to - from) * width);
      }
    }
    return flat;
  }

 private:
  struct Listed {
    std::uint64_t bytes = 0;
    std::string checksum;
  };

  /// Some of a tensor's elements, and where they are.
  struct Stretch {
    std::int64_t begin = 0;
    std::int64_t count = 0;
    std::string file;
    std::uint64_t offset = 0;
  };

  struct Whole {
    at::ScalarType dtype = at::kFloat;
    Shape shape;
    std::vector<Stretch> stretches;
  };

  using Index = std::map<std::string, Whole>;

  static std::string part_of(const std::string& file) { return file.substr(0, file.find('.')); }

  std::filesystem::path present(const std::string& name) const {
    std::error_code code;
    if (!std::filesystem::exists(folder_ / name, code) && !code) {
      throw Damaged((folder_ / name).string() + " is missing");
    }
    return folder_ / name;
  }

  std::filesystem::path verified(const std::string& name) const {
    const InputFile file(present(name));
    const Listed& listed = files_.at(name);
    if (file.size() != listed.bytes) {
      file.fail(concat("it has ", file.size(), " bytes, but was saved with ", listed.bytes));
    }
    if (trusted_) {
      return file.path();
    }
    Checksum checksum;
    constexpr std::uint64_t block = std::uint64_t{1} << 20U;
    for (std::uint64_t offset = 0; offset < file.size(); offset += block) {
      checksum.add(file.read(offset, std::min(block, file.size() - offset), "its end"));
    }
    if (checksum.text() != listed.checksum) {
      file.fail("its checksum is not the one that it was saved with");
    }
    return file.path();
  }

  const Whole& find(const std::string& part, const std::string& name) const {
    const Index& all = index(part);
    if (!all.contains(name)) {
      throw Damaged(concat(place(), " has no '", name, "' in its ", part, " files"));
    }
    return all.at(name);
  }

  const Index& index(const std::string& part) const {
    if (!indices_.contains(part)) {
      Index index;
      for (const auto& [name, listed] : files_) {
        if (part_of(name) == part) {
          add_file(index, name);
        }
      }
      for (auto& [name, whole] : index) {
        require_covered(name, whole);
      }
      indices_[part] = std::move(index);
    }
    return indices_.at(part);
  }

  void add_file(Index& index, const std::string& file_name) const {
    const InputFile file(verified(file_name));
    SafetensorsHeader header = read_safetensors_header(file);
    const nlohmann::json slices = nlohmann::json::parse(header.metadata["slices"], nullptr, /*allow_exceptions=*/false);
    for (const auto& [name, stored] : header.tensors) {
      const bool sliced = slices.contains(name);
      const std::optional<Shape> shape = sliced ? sizes_in(slices.at(name), "shape") : stored.shape;
      file.expect(shape && is_sane(*shape), "the list of slices");
      Whole& whole = index.try_emplace(name, Whole{stored.dtype, *shape, {}}).first->second;
      file.expect(whole.dtype == stored.dtype && whole.shape == shape, "the list of slices");
      whole.stretches.push_back({.begin = sliced ? slices.at(name).value("begin", std::int64_t{-1}) : 0,
                                 .count = c10::multiply_integers(stored.shape),
                                 .file = file_name,
                                 .offset = stored.offset});
    }
  }

  void require_covered(const std::string& name, Whole& whole) const {
    std::ranges::sort(whole.stretches, {}, [](const Stretch& one) { return std::pair(one.begin, one.count); });
    std::int64_t end = 0;
    for (const Stretch& stretch : whole.stretches) {
      end = stretch.begin == end && end >= 0 ? end + stretch.count : -1;
    }
    if (end != c10::multiply_integers(whole.shape)) {
      throw Damaged(concat(place(), ": the slices of '", name, "' do not make up the tensor"));
    }
  }

  std::filesystem::path folder_;
  bool trusted_;
  bool branch_point_ = false;
  std::map<std::string, Listed> files_;
  nlohmann::json values_;
  mutable std::map<std::string, Index> indices_;  // by part
};

}  // namespace etude::detail
