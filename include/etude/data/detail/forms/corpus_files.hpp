// Finds the files that a corpus's path stands for, and the form of each.
#pragma once

#include "etude/data/detail/forms/manifest_form.hpp"
#include "etude/data/detail/forms/nemo_form.hpp"
#include "etude/data/detail/forms/published_form.hpp"
#include "etude/data/detail/forms/shar_form.hpp"
#include "etude/data/detail/forms/tar_form.hpp"

namespace etude::detail {

class CorpusFiles {
 public:
  explicit CorpusFiles(const std::filesystem::path& path, bool use_features = false) : corpus_(path) {
    add_forms<ManifestForm, NemoForm, SharForm, TarForm,
              PublishedForm>();  // all forms, in the order in which they are asked
    found_.use_features = use_features;
    const std::vector<std::string> names =
        found_.stamps.watch(path) ? std::vector{path.string()} : expand_pattern(path);
    has_pattern_ = names.front() != path.string();
    for (const std::string& name : names) {
      if (!add(name, /*list=*/"")) {
        throw InputError("cannot open " + name + ": No such file or directory; check the path");
      }
    }
  }
  CorpusFiles(const CorpusFiles&) = delete;
  CorpusFiles& operator=(const CorpusFiles&) = delete;

  const std::vector<CorpusFile>& files() const { return found_.files; }

  /// Whether the path has no pattern, and names only manifests that `read_manifest` may be able to read.
  bool are_plain() const {
    return !has_pattern_ && std::ranges::all_of(found_.files, [this](const CorpusFile& file) {
      return file.form == forms_.front().get() && !is_kaldi_file(file.path, "feats.scp");
    });
  }

  /// `corpus` is for messages.
  void write_index(const std::filesystem::path& corpus, const CorpusOptions& options,
                   const std::filesystem::path& index) {
    IndexBuilder builder(corpus, found_.files.size(), std::move(found_.stamps), options, index);
    for (const CorpusFile& file : found_.files) {
      if (file.since_version <= options.reader_version) {
        file.form->read(file, builder);
      }
      builder.next_file();
    }
    std::ranges::for_each(forms_, &CorpusForm::finish);
    if (options.reader_version > 1) {
      name_unread_shards(builder);
    }
    builder.finish();
  }

 private:
  /// So many missing shards show a wrong pattern, or a disk that is not mounted.
  static constexpr std::size_t kMaxMissing = 10000;

  /// A subfolder may hold another set, such as the validation's, so its shards are not taken without being named.
  void name_unread_shards(IndexBuilder& builder) const {
    if (shard_folders_.empty()) {
      return;
    }
    std::error_code code;
    std::set<std::filesystem::path> known;
    for (const auto& [path, stamp] : builder.stamps().by_path) {
      known.insert(std::filesystem::canonical(path, code));
    }
    EncodedPart part;
    for (const auto& [folder, form] : shard_folders_) {
      builder.watch(folder / kAllTarFiles);
      for (const std::filesystem::path& tar : files_under(folder, is_tar_file)) {
        if (known.insert(std::filesystem::canonical(tar, code)).second && !form->holds_no_speech(tar)) {
          part.unreadable.push_back(
              {tar, concat("it is under ", folder.string(), ", but is not one of that folder's own shards; name all ",
                           "the shards that you want by a list or a pattern, or move this one")});
        }
      }
    }
    builder.submit([part = std::move(part)] { return part; });
  }

  template <class... Forms>
  void add_forms() {
    (forms_.push_back(std::make_unique<Forms>(found_)), ...);
  }

  template <class... Arguments>
  bool claimed(bool (CorpusForm::*claim)(const Arguments&...), const Arguments&... arguments) {
    return std::ranges::any_of(forms_, [&](const auto& form) { return std::invoke(claim, form, arguments...); });
  }

  /// Gives false for a path that is missing, and is no shard's. `list` is the file that names the path, if one does.
  bool add(const std::filesystem::path& path, const std::string& list) {
    if (found_.files.size() >= kMaxPatternNames) {
      throw InputError(concat("the corpus has more than ", kMaxPatternNames, " files: make its shards larger"));
    }
    if (!found_.stamps.watch(path)) {
      if (++missing_ > kMaxMissing) {
        throw InputError(concat(corpus_.string(), " names more than ", kMaxMissing,
                                " shards that are missing, such as ", path.string(), ": check the path and the range"));
      }
      return claimed(has_tar_name(path) ? &CorpusForm::claim_tar : &CorpusForm::claim_by_name, path);
    }
    std::error_code code;
    if (std::filesystem::is_directory(path, code)) {
      add_folder(path, list);
    } else if (!std::filesystem::is_regular_file(path, code)) {
      throw InputError(path.string() + " is not a plain file, and an index needs one: write it to the disk");
    } else if (!claimed(&CorpusForm::claim_by_name, path)) {
      if (start_of(path).find("ustar", 257) == 257 || has_tar_name(path)) {
        return claimed(&CorpusForm::claim_tar, path);
      }
      add_text(path, list);
    }
    return true;
  }

  void add_folder(const std::filesystem::path& folder, const std::string& list) {
    for (const std::unique_ptr<CorpusForm>& form : forms_) {
      if (const CorpusForm::Paths paths = form->files_in(folder); !paths.empty()) {
        for (const std::filesystem::path& path : paths) {
          add(path, list);
          if (const std::string extension = path.extension(); extension != lower_case(extension)) {
            found_.files.back().since_version = 2;
          }
        }
        if (form != forms_.front()) {
          shard_folders_.emplace(folder, form.get());
        }
        return;
      }
    }
    throw InputError(folder.string() +
                     " is a folder without a wav.scp, a feats.scp, shards or metadata: name a manifest in it, such as "
                     "Common Voice's train.tsv");
  }

  void add_text(const std::filesystem::path& path, const std::string& list) {
    LineReader reader(path);
    std::string first;
    const bool is_table = !reader.next_filled(first) || first.starts_with('[') || is_scp(path) || table_form(first);
    const bool has_rows = !is_table && first.starts_with('{') && !first.ends_with(".tar");  // or it is a pattern
    if (has_rows && claimed(&CorpusForm::claim_rows, path, nlohmann::json::parse(first, nullptr, false))) {
      return;
    }
    if (is_table || has_rows) {
      found_.files.push_back({forms_.front().get(), path});
    } else if (list.empty()) {
      reader.put_back(first);
      add_list(reader);
    } else {
      throw InputError(concat(list, " lists ", path.string(), ", which is a list too: join the two"));
    }
  }

  /// A relative path is looked for in the working folder and beside the list.
  void add_list(LineReader& reader) {
    const std::filesystem::path folder = std::filesystem::path(reader.name()).parent_path();
    const auto list = std::make_shared<const std::string>(reader.name());
    const auto resolve = [&](const std::string& name) {
      if (!found_.stamps.watch(name)) {
        return folder / name;
      }
      found_.stamps.watch(folder / name);
      return std::filesystem::absolute(Utterance{.source = name, .file = list}.audio_path());
    };
    for (std::string line; reader.next_filled(line);) {
      if (line.find("://") != std::string::npos || line.starts_with("pipe:")) {
        reader.fail(
            "this is a URL or a command, and etude fetches and runs nothing: copy or mount the shards, and list their "
            "paths");
      }
      for (const std::string& name : found_.stamps.watch(resolve(line)) ? std::vector{line} : expand_pattern(line)) {
        has_pattern_ = has_pattern_ || name != line;
        if (!add(resolve(name), reader.name())) {
          refuse_list_line(reader, name);
        }
      }
    }
  }

  std::filesystem::path corpus_;
  FoundFiles found_;
  std::map<std::filesystem::path, CorpusForm*> shard_folders_;
  std::size_t missing_ = 0;
  std::vector<std::unique_ptr<CorpusForm>> forms_;
  bool has_pattern_ = false;
};

}  // namespace etude::detail
