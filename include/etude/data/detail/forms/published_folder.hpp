// Finds the tables that a folder of Hugging Face's stands for.
#pragma once

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <iomanip>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "etude/core/detail/text.hpp"
#include "etude/core/error.hpp"
#include "etude/data/manifest.hpp"

namespace etude::detail {

/// The files that are `wanted` in a folder and in its subfolders that are not hidden. Each folder is visited once,
/// whatever links lead there.
inline std::set<std::filesystem::path> files_under(const std::filesystem::path& top,
                                                   bool (*wanted)(const std::filesystem::path&)) {
  std::set<std::filesystem::path> files;
  std::set<std::filesystem::path> visited;
  std::error_code code;
  for (std::set folders{top}; !folders.empty();) {
    const std::filesystem::path folder = folders.extract(folders.begin()).value();
    if (!visited.insert(std::filesystem::canonical(folder, code)).second) {
      continue;
    }
    for (const auto& item : std::filesystem::directory_iterator(folder, code)) {
      const bool is_folder = item.is_directory(code);
      if (is_folder && !item.path().filename().string().starts_with('.')) {
        folders.insert(item.path());
      } else if (!is_folder && wanted(item.path())) {
        files.insert(item.path());
      }
    }
  }
  return files;
}

inline bool has_parquet_name(const std::filesystem::path& path) { return path.extension() == ".parquet"; }

/// Whether the path is like "data/train-*.parquet".
inline bool is_parquet_wildcard(const std::filesystem::path& path) {
  return has_parquet_name(path) && path.filename().string().find('*') != std::string::npos;
}

inline bool is_metadata_table(const std::filesystem::path& path) {
  const std::filesystem::path name = path.filename();
  return name == "metadata.csv" || name == "metadata.jsonl" || name == "metadata.parquet";
}

inline bool is_published_table(const std::filesystem::path& path) {
  return is_metadata_table(path) || (has_parquet_name(path) && !path.filename().string().starts_with('.'));
}

/// The split to which `datasets` gives a file, by the file's path inside the data set; empty if the path names none.
inline std::string split_of(const std::filesystem::path& path) {
  const std::string name = path.filename();
  constexpr std::size_t digits = 5;  // as in train-00000-of-00004.parquet
  if (const std::size_t of = name.rfind("-of-");
      of != std::string::npos && of > digits && name[of - digits - 1] == '-') {
    return name.substr(0, of - digits - 1);
  }
  static constexpr std::array<std::pair<std::string_view, const char*>, 10> keywords{{{"train", "train"},
                                                                                      {"training", "train"},
                                                                                      {"validation", "validation"},
                                                                                      {"valid", "validation"},
                                                                                      {"dev", "validation"},
                                                                                      {"val", "validation"},
                                                                                      {"test", "test"},
                                                                                      {"testing", "test"},
                                                                                      {"eval", "test"},
                                                                                      {"evaluation", "test"}}};
  std::string words = path;
  std::ranges::replace_if(words, [](unsigned char c) { return std::isalpha(c) == 0; }, ' ');
  for (const std::string& word : split(words, ' ')) {
    for (const auto& [keyword, split_name] : keywords) {
      if (word == keyword) {
        return split_name;
      }
    }
  }
  return "";
}

/// One metadata table may list the recordings of a whole data set, which are in a folder for each split. Any thread may
/// call it.
class SplitCheck {
 public:
  /// Throws InputError if an earlier row of the same metadata table was of another split.
  void add(const Utterance& utterance) {
    if (!is_metadata_table(*utterance.file)) {
      return;
    }
    const std::filesystem::path table = std::filesystem::absolute(*utterance.file);
    const std::filesystem::path folder =
        std::filesystem::path(utterance.source).parent_path().lexically_relative(table.parent_path());
    const std::string name = split_of(folder / "");
    if (name.empty()) {
      return;
    }
    const std::scoped_lock lock(mutex_);
    if (const std::string& first = firsts_.try_emplace(*utterance.file, name).first->second; first != name) {
      throw InputError(concat(utterance.where(), ": the table lists recordings of both the ", first, " and the ", name,
                              " split: give each split a table of its own, such as train.csv, or rename this table ",
                              "to take all its rows"));
    }
  }

 private:
  std::mutex mutex_;
  /// Each table's first split.
  std::map<std::string, std::string> firsts_;
};

/// Names such as train-00000-of-00004.parquet tell how many files a split has. Throws InputError if one of those is
/// missing, and `wanted` would take its name.
inline void require_whole_splits(const std::vector<std::filesystem::path>& files,
                                 const std::function<bool(const std::string&)>& wanted) {
  std::map<std::pair<std::string, int>, std::set<int>> splits;
  for (const std::filesystem::path& file : files) {
    const std::string name = split_of(file.filename());
    int number = 0;
    int count = 0;
    const std::string whole = file.filename();
    // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): five digits fit
    if (whole.starts_with(name) && std::sscanf(whole.c_str() + name.size(), "-%5d-of-%5d", &number, &count) == 2) {
      splits[{name, count}].insert(number);
    }
  }
  for (const auto& [split_name, numbers] : splits) {
    const auto& [name, count] = split_name;
    const int first = numbers.contains(count) ? 1 : 0;  // some writers count from 1
    for (int number = first; number < first + count; ++number) {
      const std::string missing =
          concat(name, "-", std::setfill('0'), std::setw(5), number, "-of-", std::setw(5), count, ".parquet");
      if (!numbers.contains(number) && wanted(missing)) {
        throw InputError(concat(files.front().parent_path().string(), " lacks ", missing, ": download that file, or ",
                                "choose a part of the split by a pattern such as '", name,
                                "-{00000..00003}*.parquet'"));
      }
    }
  }
}

/// An audio folder's metadata tables, or else the folder's Parquet files. Throws InputError if the tables are of
/// several splits, since a test set must not slip into the training data.
inline std::vector<std::filesystem::path> published_tables_in(const std::filesystem::path& folder) {
  const std::set<std::filesystem::path> found = files_under(folder, is_published_table);
  const bool has_metadata = std::ranges::any_of(found, is_metadata_table);
  std::vector<std::filesystem::path> tables;
  for (const std::filesystem::path& path : found) {
    if (has_metadata && !is_metadata_table(path)) {
      continue;
    }
    const std::filesystem::path one = (tables.empty() ? path : tables.front()).lexically_relative(folder);
    const std::filesystem::path other = path.lexically_relative(folder);
    if (one.extension() != other.extension()) {
      throw InputError(concat(folder.string(), " has both ", one.string(), " and ", other.string(), ": name one"));
    }
    if (split_of(one) != split_of(other) || (!has_metadata && one.parent_path() != other.parent_path())) {
      throw InputError(concat(folder.string(), " holds several splits or subsets, such as ", one.string(), " and ",
                              other.string(), ": name one by its own folder",
                              has_metadata ? "" : ", or by a pattern such as 'data/train-*.parquet'"));
    }
    tables.push_back(path);
  }
  require_whole_splits(tables, [](const std::string&) { return true; });
  return tables;
}

}  // namespace etude::detail
