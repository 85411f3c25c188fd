// Where a corpus's index is kept.
#pragma once

#include <cctype>
#include <filesystem>
#include <string>
#include <vector>

#include "etude/core/detail/cache_folder.hpp"
#include "etude/data/detail/index/index_format.hpp"
#include "etude/data/detail/index/stamps.hpp"

namespace etude::detail {

/// An absolute path without a slash at its end. Each of several patterns that "::" joins is made absolute.
inline std::filesystem::path corpus_path(const std::string& given) {
  require_option(!given.empty(), "a corpus's path", "empty", "that of a manifest or of shards");
  std::error_code code;
  const std::size_t joint = std::filesystem::exists(given, code) ? std::string::npos : given.find("::");
  const std::filesystem::path path = std::filesystem::absolute(given.substr(0, joint));
  std::filesystem::path plain;
  for (const std::filesystem::path& part : path) {
    plain = part == "." || part.empty() ? plain : plain / part;
  }
  return joint == std::string::npos ? plain.string()
                                    : plain.string() + "::" + corpus_path(given.substr(joint + 2)).string();
}

/// The folders to try, in order.
inline std::vector<std::filesystem::path> index_folders(const std::filesystem::path& corpus,
                                                        const CorpusOptions& options) {
  if (!options.index_dir.empty()) {
    return {options.index_dir};
  }
  std::error_code code;
  std::filesystem::path folder =
      std::filesystem::path(corpus.string().substr(0, corpus.string().find("::"))).parent_path();
  while (folder.has_relative_path() && !std::filesystem::is_directory(folder, code)) {
    folder = folder.parent_path();  // a folder's name may have a pattern too
  }
  // Lhotse takes every name in a Shar folder for a field.
  const std::string name = corpus.filename();
  if (name.starts_with("cuts.") || name.starts_with("recording.") || name.starts_with("features.")) {
    const std::vector<std::string> names = shard_names_in(folder);
    folder = std::ranges::any_of(names, [](const std::string& one) { return has_tar_name(one); }) ? folder.parent_path()
                                                                                                  : folder;
  }
  std::vector<std::filesystem::path> folders{folder / ".etude-index"};
  if (const std::filesystem::path cache = cache_folder(); !cache.empty()) {
    folders.push_back(cache);
  }
  return folders;
}

/// "train.jsonl-<checksum>.v2.index". The checksum is of the whole path, and of the options that change an index.
inline std::string index_name(const std::filesystem::path& corpus, const CorpusOptions& options) {
  require_option(options.reader_version >= 1 && options.reader_version <= kReaderVersion, "reader_version",
                 int{options.reader_version}, "1 or 2");
  std::string name = corpus.filename().string().substr(0, 64);
  std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0 && c != '.' && c != '-'; }, '_');
  const std::string checksum = Checksum()
                                   .add(concat(corpus.string(), options.use_features, options.require_target,
                                               list_of(options.text_columns, options.text_columns.size())))
                                   .text();
  return concat(name, "-", checksum, ".v", int{options.reader_version}, ".index");
}

}  // namespace etude::detail
