// NeMo's tarred sets: the shards audio_N.tar, with their transcripts in one manifest, or in a manifest for each shard.
#pragma once

#include "etude/data/detail/forms/shard_listing.hpp"

namespace etude::detail {

class NemoForm final : public CorpusForm {
 public:
  using CorpusForm::CorpusForm;

  Paths files_in(const std::filesystem::path& folder) override {
    if (found_.stamps.watch(folder / kManifest)) {
      return {folder / kManifest};
    }
    return paths_in(folder, [&](const std::string& name) {
      return name.starts_with("manifest_") && folder.filename() == "sharded_manifests";
    });
  }

  bool claim_tar(const std::filesystem::path& path) override {
    const std::filesystem::path folder = path.parent_path();
    const std::int64_t id = shard_id(path);
    if (id >= 0 && found_.stamps.watch(folder / kManifest)) {
      if (found_.files.empty() || found_.files.back().path != folder / kManifest) {
        found_.files.push_back({this, folder / kManifest, folder});
      }
      found_.files.back().shard_ids.insert(id);
      return true;
    }
    const std::filesystem::path own = folder / "sharded_manifests" / concat("manifest_", id, ".json");
    if (id >= 0 && found_.stamps.watch(own)) {
      found_.add_shard({this, own, folder});
      return true;
    }
    return false;
  }

  bool claim_rows(const std::filesystem::path& path, const nlohmann::json& row) override {
    const std::filesystem::path beside = path.parent_path();
    if (!row.contains("shard_id") ||
        (!found_.has_name(beside, "audio_") && !found_.has_name(beside.parent_path(), "audio_"))) {
      return false;
    }
    found_.add_shard({this, path, found_.has_name(beside, "audio_") ? beside : beside.parent_path()});
    return true;
  }

  /// The manifest's rows may be in any order, so they are all read first, and kept in their compact form.
  void read(const CorpusFile& file, IndexBuilder& builder) override {
    std::map<std::int64_t, EncodedPart> rows;
    for (const std::int64_t id : file.shard_ids) {
      rows[id];
    }
    if (file.shard_ids.empty() && file.path.filename() == kManifest) {  // which should have rows for every shard
      builder.watch(file.tar_folder);
      for (const std::string& name : shard_names_in(file.tar_folder)) {
        if (const std::int64_t id = shard_id(name); id >= 0) {
          rows[id];
        }
      }
    }
    std::int64_t id = 0;
    const auto target = builder.row_reader([&](const Utterance& utterance) { rows[id].add(utterance); });
    LineReader reader(file.path, target->sink.on_progress);
    JsonRows(reader, [&](JsonRow row) {
      if (!row.has("shard_id")) {
        row.fail(R"(no "shard_id" field, which a tarred set's rows have: add it)");
      }
      id = row.count("shard_id");
      if (file.shard_ids.empty() || file.shard_ids.contains(id)) {
        add_row(std::move(row), target->manifest, target->cuts);
      }
    }).read_lines(builder.options().num_workers);
    double submitted = 0;
    for (auto& [number, own] : rows) {
      const std::filesystem::path tar = file.tar_folder / concat("audio_", number, ".tar");
      builder.watch(tar);
      builder.report(submitted++ / static_cast<double>(rows.size()));
      builder.submit([&file, &options = builder.options(), tar, own = std::move(own)] {
        return part_of(tar, file.path, own.utterances(), options);
      });
    }
  }

 private:
  static constexpr const char* kManifest = "tarred_audio_manifest.json";

  /// 12 for "audio_12.tar", and negative for another name.
  static std::int64_t shard_id(const std::filesystem::path& tar) {
    const std::string stem = tar.stem();
    return stem.starts_with("audio_") && tar.extension() == ".tar"
               ? static_cast<std::int64_t>(whole_number_in(stem.substr(6)).value_or(-1))
               : -1;
  }

  /// `rows` are the manifest's rows that have this shard's number.
  static EncodedPart part_of(const std::filesystem::path& tar, const std::string& manifest, std::vector<Utterance> rows,
                             const CorpusOptions& options) {
    PartEncoder part(options, /*is_shard=*/true);
    ListedShard shard(tar, options, [](const std::string& name) { return name; });
    for (Utterance& row : rows) {
      // A recording that has several rows is stored once, and the later rows call it "<name>-sub1.wav" and so on.
      std::string name = row.source;
      const std::size_t mark = name.rfind("-sub");
      const std::size_t dot = std::min(name.size(), name.rfind('.'));
      if (shard.find(name) == nullptr && mark < dot && whole_number_in(name.substr(mark + 4, dot - mark - 4))) {
        name.erase(mark, dot - mark);
      }
      shard.add(name, std::move(row), part);
    }
    shard.finish(part, manifest);
    return part.finish();
  }
};

}  // namespace etude::detail
