// Finds the files that a corpus's path stands for, and tells the form of each.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "etude/data/detail/forms/brace_pattern.hpp"
#include "etude/data/detail/index/stamps.hpp"

namespace etude::detail {

enum class CorpusForm : std::uint8_t {
  manifest,  ///< anything that has its audio or features outside tar files
  tar,       ///< a shard that has its own transcripts: WeNet's or WebDataset's
  shar,      ///< one shard's cuts, with its tar files beside them
  nemo,      ///< the manifest of a tarred set
};

struct CorpusFile {
  CorpusForm form;
  std::filesystem::path path;
  /// For NeMo: the folder of the tar files, and the numbers of those that were named; with none, all are used.
  std::filesystem::path tar_folder{};
  std::set<std::int64_t> shard_ids{};
};

inline constexpr const char* kNemoManifest = "tarred_audio_manifest.json";

/// 12 for "audio_12.tar", and negative for another name.
inline std::int64_t nemo_shard_id(const std::filesystem::path& tar) {
  const std::string stem = tar.stem();
  return stem.starts_with("audio_") && tar.extension() == ".tar"
             ? static_cast<std::int64_t>(whole_number_in(stem.substr(6)).value_or(-1))
             : -1;
}

/// "recording.000012.tar" for "cuts.000012.jsonl.gz".
inline std::filesystem::path shar_tar_of(const std::filesystem::path& cuts, const std::string& field) {
  const std::string name = cuts.filename();
  return cuts.parent_path() / (field + name.substr(4, name.rfind(".jsonl") - 4) + ".tar");
}

/// The first bytes of a file, unpacked if it is gzipped. Throws for a compressed tar file, which cannot be read from
/// the middle, and for a compression that no manifest may have.
inline std::string start_of(const std::filesystem::path& path) {
  constexpr std::uint64_t length = 512;
  const InputFile file(path);
  std::string start = file.read(0, std::min(length, file.size()), "its start");
  const auto refuse = [&](const char* command) {
    // With redirection, the command works whatever the file is called.
    throw InputError(concat(path.string(), " is compressed, so its parts cannot be read alone: unpack it with `",
                            command, " < ", path.filename().string(), " > ", has_tar_name(path) ? "NEW.tar" : "NEW",
                            "`, and name the result"));
  };
  for (const auto& [magic, command] : {std::pair{"BZh", "bunzip2"},
                                       {"\3757zXZ", "unxz"},
                                       {"\x28\xb5\x2f\xfd", "unzstd"},
                                       {"\x04\x22\x4d\x18", "unlz4"}}) {
    if (start.starts_with(magic) && (!start.starts_with("BZh") || start.find("1AY&SY") == 4)) {
      refuse(command);
    }
  }
  if (start.starts_with("\x1f\x8b")) {
    start.resize(length);
    start.resize(GzipBuffer(path).sgetn(start.data(), length));
    if (start.find("ustar", 257) == 257) {
      refuse("gunzip");
    }
  }
  return start;
}

class CorpusFiles {
 public:
  explicit CorpusFiles(const std::filesystem::path& path, bool use_features = false) : use_features_(use_features) {
    const std::vector<std::string> names = stamps.watch(path) ? std::vector{path.string()} : expand_pattern(path);
    has_pattern = names.front() != path.string();
    for (const std::string& name : names) {
      add(name, /*list=*/"");
    }
  }

  std::vector<CorpusFile> files;
  Stamps stamps;
  bool has_pattern = false;

 private:
  void add(const std::filesystem::path& path, const std::string& list) {
    std::error_code code;
    if (!stamps.watch(path)) {
      add_missing(path);
    } else if (std::filesystem::is_directory(path, code)) {
      add_folder(path, list);
    } else if (!std::filesystem::is_regular_file(path, code)) {
      throw InputError(path.string() + " is not a plain file, and an index needs one: write it to the disk");
    } else if (is_shar_cuts(path)) {
      push({CorpusForm::shar, path});
    } else if (start_of(path).find("ustar", 257) == 257 || has_tar_name(path)) {
      add_tar(path);
    } else {
      add_text(path, list);
    }
  }

  bool is_missing_shard(const std::filesystem::path& path) { return has_tar_name(path) || is_shar_cuts(path); }

  void add_missing(const std::filesystem::path& path) {
    if (!is_missing_shard(path)) {
      throw InputError("cannot open " + path.string() + ": No such file or directory; check the path");
    }
    if (has_tar_name(path)) {
      add_tar(path);
    } else {
      push({CorpusForm::shar, path});
    }
  }

  void add_folder(const std::filesystem::path& folder, const std::string& list) {
    std::array manifests{"wav.scp", "wav.scp.gz", "feats.scp", "feats.scp.gz", kNemoManifest};
    std::rotate(manifests.begin(), manifests.begin() + (use_features_ ? 2 : 0), manifests.begin() + 4);
    for (const char* name : manifests) {
      if (stamps.watch(folder / name)) {
        add(folder / name, list);
        return;
      }
    }
    const std::size_t before = files.size();
    const std::vector<std::string> names = shard_names_in(folder);
    const bool shar = std::ranges::any_of(names, [&](const std::string& name) { return is_shar_cuts(folder / name); });
    for (const std::string& name : names) {
      // The tar files of Shar's other fields hold no speech.
      if (shar ? is_shar_cuts(folder / name) || !shar_cuts_of(folder / name).empty()
               : has_tar_name(name) || (name.starts_with("manifest_") && folder.filename() == "sharded_manifests")) {
        add(folder / name, list);
      }
    }
    if (files.size() == before) {
      throw InputError(folder.string() +
                       " is a folder without a wav.scp, a feats.scp or shards: name a manifest in it");
    }
  }

  /// Whether a folder has a name that starts so.
  bool has_name(const std::filesystem::path& folder, const std::string& start) {
    if (!listings_.contains(folder)) {
      listings_[folder] = shard_names_in(folder);
    }
    const auto found = std::ranges::lower_bound(listings_[folder], start);
    return found != listings_[folder].end() && found->starts_with(start);
  }

  /// Any of a shard's files may be missing, so the other shards' count too.
  bool is_shar_cuts(const std::filesystem::path& path) {
    return path.filename().string().starts_with("cuts.") && is_kaldi_file(path, ".jsonl") &&
           (has_name(path.parent_path(), "recording.") || has_name(path.parent_path(), "features."));
  }

  /// The cuts that belong to one of Shar's tar files, whether they are there or not; empty for another file.
  std::filesystem::path shar_cuts_of(const std::filesystem::path& tar) {
    const std::string stem = tar.stem();
    const std::string field = stem.substr(0, stem.find('.'));
    if (tar.extension() != ".tar" || (field != "recording" && field != "features")) {
      return {};
    }
    const std::filesystem::path plain = tar.parent_path() / ("cuts" + stem.substr(field.size()) + ".jsonl");
    return stamps.watch(plain) ? plain : std::filesystem::path(plain.string() + ".gz");
  }

  void add_tar(const std::filesystem::path& path) {
    const std::filesystem::path folder = path.parent_path();
    const std::int64_t id = nemo_shard_id(path);
    const std::filesystem::path own = folder / "sharded_manifests" / concat("manifest_", id, ".json");
    if (const std::filesystem::path cuts = shar_cuts_of(path); !cuts.empty() && has_name(folder, "cuts.")) {
      push({CorpusForm::shar, cuts});
    } else if (id >= 0 && stamps.watch(folder / kNemoManifest)) {
      if (files.empty() || files.back().path != folder / kNemoManifest) {
        files.push_back({CorpusForm::nemo, folder / kNemoManifest, folder});
      }
      files.back().shard_ids.insert(id);
    } else if (id >= 0 && stamps.watch(own)) {
      push({CorpusForm::nemo, own, folder});
    } else {
      push({CorpusForm::tar, path});
    }
  }

  void add_text(const std::filesystem::path& path, const std::string& list) {
    LineReader reader(path);
    std::string first;
    if (!reader.next_filled(first) || first.starts_with('[') || is_scp(path)) {
      push({CorpusForm::manifest, path});
    } else if (first.starts_with('{') && !names_a_shard(first)) {
      add_json_lines(path, nlohmann::json::parse(first, nullptr, /*allow_exceptions=*/false), first);
    } else if (list.empty()) {
      reader.put_back(first);
      add_list(reader);
    } else {
      throw InputError(concat(list, " lists ", path.string(), ", which is a list too: join the two"));
    }
  }

  /// A list's line may start with a brace too.
  static bool names_a_shard(const std::string& line) { return line.ends_with(".tar"); }

  void add_json_lines(const std::filesystem::path& path, const nlohmann::json& row, const std::string& line) {
    if (row.contains("supervisions") && path.filename().string().starts_with("cuts.") &&
        line.find("\"shar\"") != std::string::npos) {
      push({CorpusForm::shar, path});  // whose tar files are missing
      return;
    }
    for (const std::filesystem::path& folder : {path.parent_path(), path.parent_path().parent_path()}) {
      if (row.contains("shard_id") && has_name(folder, "audio_")) {
        push({CorpusForm::nemo, path, folder});
        return;
      }
    }
    push({CorpusForm::manifest, path});
  }

  /// A relative path is looked for in the working folder, and then beside the list.
  void add_list(LineReader& reader) {
    const std::filesystem::path folder = std::filesystem::path(reader.name()).parent_path();
    const auto resolve = [&](const std::string& name) {
      return stamps.watch(name) ? std::filesystem::absolute(name) : folder / name;
    };
    for (std::string line; reader.next_filled(line);) {
      if (line.find("://") != std::string::npos || line.starts_with("pipe:")) {
        reader.fail(
            "this is a URL or a command, and etude fetches and runs nothing: copy or mount the shards, and list their "
            "paths");
      }
      for (const std::string& name : stamps.watch(resolve(line)) ? std::vector{line} : expand_pattern(line)) {
        has_pattern = has_pattern || name != line;
        if (!stamps.watch(resolve(name)) && !is_missing_shard(resolve(name))) {
          refuse_list_line(reader, name);
        }
        add(resolve(name), reader.name());
      }
    }
  }

  /// Shar's shards are named through each of their files. Any other that is named twice is a slip.
  void push(CorpusFile file) {
    if (file.form == CorpusForm::manifest || shards_.insert(file.path.lexically_normal()).second) {
      files.push_back(std::move(file));
    } else if (file.form != CorpusForm::shar) {
      throw InputError(file.path.string() +
                       " is named twice: keep one. To draw on it more often, give it a weight in a mixture");
    }
    if (files.size() > kMaxPatternNames) {
      throw InputError(concat("the corpus has more than ", kMaxPatternNames, " files: make its shards larger"));
    }
  }

  bool use_features_;
  std::set<std::filesystem::path> shards_;
  std::map<std::filesystem::path, std::vector<std::string>> listings_;
};

}  // namespace etude::detail
