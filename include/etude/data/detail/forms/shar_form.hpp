// Lhotse's Shar: each shard is a file of cuts, with a tar file of recordings or of features beside it.
#pragma once

#include "etude/data/detail/forms/shard_listing.hpp"

namespace etude::detail {

class SharForm final : public CorpusForm {
 public:
  using CorpusForm::CorpusForm;

  Paths files_in(const std::filesystem::path& folder) override {
    if (paths_in(folder, [&](const std::string& name) { return is_cuts(folder / name); }).empty()) {
      return {};
    }
    return paths_in(folder,
                    [&](const std::string& name) { return is_cuts(folder / name) || !cuts_of(folder / name).empty(); });
  }

  /// The tar files of Shar's other fields hold no speech.
  bool holds_no_speech(const std::filesystem::path& tar) override {
    const std::string number = tar.stem().extension();
    return !number.empty() && found_.has_name(tar.parent_path(), "cuts" + number + ".");
  }

  bool claim_by_name(const std::filesystem::path& path) override { return is_cuts(path) && claim(path); }

  bool claim_tar(const std::filesystem::path& path) override {
    const std::filesystem::path cuts = cuts_of(path);
    return !cuts.empty() && found_.has_name(path.parent_path(), "cuts.") && claim(cuts);
  }

  /// For cuts whose tar files are missing.
  bool claim_rows(const std::filesystem::path& path, const nlohmann::json& row) override {
    return row.contains("supervisions") && path.filename().string().starts_with("cuts.") &&
           row.dump().find("\"shar\"") != std::string::npos && claim(path);
  }

  void read(const CorpusFile& file, IndexBuilder& builder) override {
    if (!rows_) {  // one reader takes all shards, since a supervision may be in the cuts of several
      rows_ = builder.row_reader([this](Utterance utterance) { current_.utterances.push_back(std::move(utterance)); });
    }
    const std::filesystem::path& path = file.path;
    for (const std::filesystem::path& one : {path, tar_of(path, "recording"), tar_of(path, "features")}) {
      builder.watch(one);
    }
    current_ = {path};
    try {
      if (std::error_code code; std::filesystem::exists(path, code) || code) {
        LineReader reader(path);
        JsonRows(reader, [&](JsonRow row) {
          current_.ids.push_back(JsonRow(row).text("id"));
          rows_->cuts.add(row);
        }).read_lines(builder.options().num_workers);
      }
      current_.fault = current_.ids.empty() ? "it is missing or empty; copy the shard again" : "";
    } catch (const Damaged& error) {
      current_.fault = error.what();
    }
    builder.submit([&options = builder.options(), cuts = std::exchange(current_, {})]() mutable {
      return part_of(std::move(cuts), options);
    });
  }

 private:
  /// The content of one file of cuts.
  struct Cuts {
    std::filesystem::path path{};
    std::vector<Utterance> utterances{};
    std::vector<std::string> ids{};
    /// Why the file could not be read to its end, if so.
    std::string fault{};
  };

  /// A shard may be named through each of its files, and counts once.
  bool claim(const std::filesystem::path& cuts) {
    if (!found_.has_shard(cuts)) {
      found_.add_shard({this, cuts});
    }
    return true;
  }

  /// Any of a shard's files may be missing, so the other shards' tar files count too.
  bool is_cuts(const std::filesystem::path& path) {
    return path.filename().string().starts_with("cuts.") && is_kaldi_file(path, ".jsonl") &&
           (found_.has_name(path.parent_path(), "recording.") || found_.has_name(path.parent_path(), "features."));
  }

  /// The cuts that belong to one of Shar's tar files, whether they are there or not; empty for another file.
  std::filesystem::path cuts_of(const std::filesystem::path& tar) {
    const std::string stem = tar.stem();
    const std::string field = stem.substr(0, stem.find('.'));
    if (tar.extension() != ".tar" || (field != "recording" && field != "features")) {
      return {};
    }
    const std::filesystem::path plain = tar.parent_path() / ("cuts" + stem.substr(field.size()) + ".jsonl");
    return found_.stamps.watch(plain) ? plain : std::filesystem::path(plain.string() + ".gz");
  }

  /// "recording.000012.tar" for "cuts.000012.jsonl.gz".
  static std::filesystem::path tar_of(const std::filesystem::path& cuts, const std::string& field) {
    const std::string name = cuts.filename();
    return cuts.parent_path() / (field + name.substr(4, name.rfind(".jsonl") - 4) + ".tar");
  }

  /// In Shar's tar files, each cut's data is named by the cut's id, and has a JSON member after it.
  static std::string cut_id(const std::string& name) {
    const std::string extension = extension_of(name);
    return extension == "json" || extension == "nometa" || extension == "nodata" ? "" : name.substr(0, name.rfind('.'));
  }

  static EncodedPart part_of(Cuts cuts, const CorpusOptions& options) {
    PartEncoder part(options, /*is_shard=*/true);
    std::map<std::string, ListedShard> shards;
    for (Utterance& utterance : cuts.utterances) {
      if (utterance.bytes != kInSharShard) {
        part.add(std::move(utterance));
        continue;
      }
      const std::string field = utterance.kind == SourceKind::audio ? "recording" : "features";
      ListedShard& shard = shards.try_emplace(field, tar_of(cuts.path, field), options, cut_id).first->second;
      const std::string id = utterance.source;
      if (const TarMember* member = shard.find(id); member != nullptr && extension_of(member->name) == "llc") {
        throw InputError(utterance.where() +
                         ": the features are compressed with lilcom, which only Python reads. Convert " +
                         "them with `CutSet.from_shar(in_dir=FOLDER).drop_recordings().map(lambda cut: " +
                         "cut.drop_custom('shard_origin')).to_shar(NEW_FOLDER, fields={'features': 'numpy'})`");
      }
      shard.add(id, std::move(utterance), part);
    }
    if (!cuts.fault.empty()) {
      part.note_unreadable(cuts.path, cuts.fault);
    }
    for (auto& [field, shard] : shards) {
      for (const std::string& id : cuts.ids) {
        shard.mark_used(id);
      }
      for (const std::string& name : shard.finish(part)) {
        if (cuts.fault.empty()) {
          part.note_unreadable(name, concat(tar_of(cuts.path, field).string(), " has it, but it has no transcript in ",
                                            cuts.path.string(), "; add one, or write the shard again"));
        }
      }
    }
    return part.finish();
  }

  Cuts current_;
};

}  // namespace etude::detail
