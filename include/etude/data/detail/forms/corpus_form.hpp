// What a form of corpus provides, so that its files are recognised and indexed. corpus_files.hpp lists the forms.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "etude/data/detail/forms/brace_pattern.hpp"
#include "etude/data/detail/index/index_builder.hpp"

namespace etude::detail {

class CorpusForm;

struct CorpusFile {
  CorpusForm* form;
  std::filesystem::path path;
  /// For a manifest of shards: their folder, and the shards that were named, by number; with none, all are used.
  std::filesystem::path tar_folder{};
  std::map<std::int64_t, std::filesystem::path> shards{};
  /// The first `reader_version` that finds the file.
  std::uint8_t since_version = 1;
};

/// The files of a corpus that have been found so far.
class FoundFiles {
 public:
  bool has_shard(const std::filesystem::path& path) const { return shards_.contains(path.lexically_normal()); }

  void add_shard(CorpusFile file) {
    if (!shards_.insert(file.path.lexically_normal()).second) {
      throw InputError(file.path.string() +
                       " is named twice: keep one. To draw on it more often, give it a weight in a mixture");
    }
    files.push_back(std::move(file));
  }

  /// `shard_names_in`, which is called once for each folder.
  const std::vector<std::string>& names_in(const std::filesystem::path& folder) {
    if (!listings_.contains(folder)) {
      listings_[folder] = shard_names_in(folder);
    }
    return listings_[folder];
  }

  /// Whether the folder has a shard or a manifest of shards whose name has this start.
  bool has_name(const std::filesystem::path& folder, const std::string& start) {
    const std::vector<std::string>& names = names_in(folder);
    const auto found = std::ranges::lower_bound(names, start);
    return found != names.end() && found->starts_with(start);
  }

  std::vector<CorpusFile> files;
  Stamps stamps;
  bool use_features = false;

 private:
  std::set<std::filesystem::path> shards_;
  std::map<std::filesystem::path, std::vector<std::string>> listings_;
};

/// Each `claim` gives whether the file is of this form, and if so, adds the file or its manifest to `found_`.
class CorpusForm {
 public:
  using Paths = std::vector<std::filesystem::path>;

  explicit CorpusForm(FoundFiles& found) : found_(found) {}
  virtual ~CorpusForm() = default;

  /// The files that a folder stands for; none if the folder is not of this form.
  virtual Paths files_in(const std::filesystem::path& folder) = 0;
  /// Whether a tar file in such a folder is rightly left unread.
  virtual bool holds_no_speech(const std::filesystem::path& /*tar*/) { return false; }
  /// Asked before the file is opened. The file may be missing.
  virtual bool claim_by_name(const std::filesystem::path& /*path*/) { return false; }
  /// The tar file may be missing too.
  virtual bool claim_tar(const std::filesystem::path& /*path*/) { return false; }
  /// `row` is the first of the file's JSON Lines.
  virtual bool claim_rows(const std::filesystem::path& /*path*/, const nlohmann::json& /*row*/) { return false; }

  /// Hands the utterances of a claimed file to the builder.
  virtual void read(const CorpusFile& file, IndexBuilder& builder) = 0;
  /// Called after the corpus's last file has been read.
  void finish() {
    if (rows_) {
      rows_->cuts.reject_unused_supervisions();
    }
  }

 protected:
  /// The paths of the folder's shards, and manifests of shards, whose names pass a test.
  static Paths paths_in(const std::filesystem::path& folder, const std::function<bool(const std::string&)>& wanted) {
    Paths paths;
    for (const std::string& name : shard_names_in(folder)) {
      if (wanted(name)) {
        paths.push_back(folder / name);
      }
    }
    return paths;
  }

  FoundFiles& found_;
  /// For a form that reads the rows of all its files with one reader.
  std::unique_ptr<RowReader> rows_;
};

}  // namespace etude::detail
