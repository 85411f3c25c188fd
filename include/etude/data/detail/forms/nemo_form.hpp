// NeMo's tarred sets: the shards audio_N.tar, with their transcripts in one manifest, or in a manifest for each shard.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "etude/data/detail/forms/shard_listing.hpp"

namespace etude::detail {

class NemoForm final : public CorpusForm {
 public:
  using CorpusForm::CorpusForm;

  Paths files_in(const std::filesystem::path& folder) override {
    if (found_.stamps.watch(folder / kManifest)) {
      implied_.insert(folder / kManifest);
      return {folder / kManifest};
    }
    return paths_in(folder, [&](const std::string& name) {
      return name.starts_with("manifest_") && folder.filename() == "sharded_manifests";
    });
  }

  /// A filter may have left nothing of a shard's manifest.
  bool claim_by_name(const std::filesystem::path& path) override {
    std::error_code code;
    if (own_shard_id(path) < 0 || std::filesystem::file_size(path, code) != 0) {
      return false;
    }
    found_.add_shard({this, path, path.parent_path().parent_path()});
    return true;
  }

  bool claim_tar(const std::filesystem::path& path) override {
    const std::filesystem::path folder = path.parent_path();
    const std::int64_t id = shard_id(path);
    if (id >= 0 && found_.stamps.watch(folder / kManifest)) {
      if (found_.files.empty() || found_.files.back().path != folder / kManifest) {
        found_.files.push_back({this, folder / kManifest, folder});
        implied_.insert(folder / kManifest);
      }
      found_.files.back().shards.emplace(id, path);
      return true;
    }
    if (id < 0) {
      return false;
    }
    const std::filesystem::path own = numbered(folder / "sharded_manifests", "manifest", id, ".json");
    if (!found_.stamps.watch(own)) {
      return false;
    }
    found_.add_shard({this, own, folder, {{id, path}}});
    return true;
  }

  bool claim_rows(const std::filesystem::path& path, const nlohmann::json& row) override {
    const std::filesystem::path beside = path.parent_path();
    if (!row.contains("shard_id") ||
        (!found_.has_name(beside, "audio") && !found_.has_name(beside.parent_path(), "audio"))) {
      return false;
    }
    found_.add_shard({this, path, found_.has_name(beside, "audio") ? beside : beside.parent_path()});
    return true;
  }

  /// The manifest's rows may be in any order, so they are all read first, and kept in their compact form.
  void read(const CorpusFile& file, IndexBuilder& builder) override {
    std::map<std::int64_t, ShardRows> rows;
    for (const std::int64_t id : expected_shards(file, builder)) {
      rows[id];
    }
    const bool takes_all = file.shards.empty() || own_shard_id(file.path) >= 0;
    std::int64_t id = 0;
    const auto target = builder.row_reader([&](const Utterance& utterance) { rows[id].kept.add(utterance); });
    LineReader reader(manifest_of(file, builder), target->sink.on_progress);
    JsonRows(reader, [&](JsonRow row) {
      if (!row.has("shard_id")) {
        row.fail(R"(no "shard_id" field, which a tarred set's rows have: add it)");
      }
      id = row.count("shard_id");
      if (takes_all || file.shards.contains(id)) {
        if (is_skipped(row, target->manifest)) {
          rows[id].skipped.push_back(JsonRow(row).text(nemo_audio_field(row)));
        }
        add_row(std::move(row), target->manifest, target->cuts);
      }
    }).read_lines(builder.options().num_workers);
    double submitted = 0;
    for (auto& [number, own] : rows) {
      const std::filesystem::path tar =
          file.shards.contains(number) ? file.shards.at(number) : numbered(file.tar_folder, "audio", number, ".tar");
      builder.watch(file.tar_folder);
      builder.watch(tar);
      builder.report(submitted++ / static_cast<double>(rows.size()));
      builder.submit([&options = builder.options(), tar, own = std::move(own)] { return part_of(tar, own, options); });
    }
  }

 private:
  static constexpr const char* kManifest = "tarred_audio_manifest.json";

  /// The manifest's rows that have one shard's number.
  struct ShardRows {
    EncodedPart kept{};
    /// The recordings of the rows with `_skipme`.
    std::vector<std::string> skipped{};
  };

  /// The last number that follows an underscore, as NeMo finds it: 12 for "audio_012.tar" or "audio_en_12_v2.tar". It
  /// is negative for a name of another form.
  static std::int64_t number_in_name(const std::string& name, const char* start, const char* extension) {
    const std::size_t end = name.starts_with(start) ? name.rfind(extension) : std::string::npos;
    for (std::size_t at = end == std::string::npos ? 0 : end; at > 0; --at) {
      const std::string digits = name.substr(at, name.find_first_not_of("0123456789", at) - at);
      if (name[at - 1] == '_' && !digits.empty()) {
        return static_cast<std::int64_t>(whole_number_in(digits).value_or(-1));
      }
    }
    return -1;
  }

  static std::int64_t shard_id(const std::filesystem::path& tar) {
    return tar.extension() == ".tar" ? number_in_name(tar.filename(), "audio", ".tar") : -1;
  }

  /// The number of the shard that has this manifest to itself; negative for another manifest.
  static std::int64_t own_shard_id(const std::filesystem::path& manifest) {
    return manifest.parent_path().filename() == "sharded_manifests"
               ? number_in_name(manifest.filename(), "manifest", ".json")
               : -1;
  }

  /// The folder's file with this number. The plain name is preferred, and is given too if there is no such file.
  std::filesystem::path numbered(const std::filesystem::path& folder, const char* start, std::int64_t id,
                                 const char* extension) {
    std::filesystem::path plain = folder / concat(start, "_", id, extension);
    if (std::error_code code; std::filesystem::exists(plain, code)) {
      return plain;
    }
    const auto [listing, fresh] = numbered_.try_emplace(folder / start);
    for (const std::string& name : fresh ? found_.names_in(folder) : std::vector<std::string>{}) {
      listing->second[number_in_name(name, start, extension)].push_back(name);
    }
    const std::vector<std::string>& names = listing->second[id];
    if (names.size() > 1) {
      throw InputError(concat(folder.string(), " has ", list_of(names), " for shard ", id, ": keep one of them there"));
    }
    return names.empty() ? plain : folder / names.front();
  }

  /// When NeMo adds shards to a set, it writes all rows into a manifest with the next version, and keeps the old
  /// manifests. A path that names the set, or its shards, means the newest manifest.
  std::filesystem::path manifest_of(const CorpusFile& file, IndexBuilder& builder) const {
    std::filesystem::path newest = file.path;
    for (int version = 1; implied_.contains(file.path) && builder.options().reader_version > 1; ++version) {
      const std::filesystem::path next = file.tar_folder / concat("tarred_audio_manifest_version_", version, ".json");
      builder.watch(next);
      if (std::error_code code; !std::filesystem::exists(next, code)) {
        break;
      }
      newest = next;
    }
    return newest;
  }

  /// The shards that are listed even if the manifest has no row for them.
  std::set<std::int64_t> expected_shards(const CorpusFile& file, IndexBuilder& builder) {
    std::set<std::int64_t> ids{own_shard_id(file.path)};
    for (const auto& [id, tar] : file.shards) {
      ids.insert(id);
    }
    if (file.shards.empty() && file.path.filename() == kManifest) {
      builder.watch(file.tar_folder);
      for (const std::string& name : found_.names_in(file.tar_folder)) {
        ids.insert(shard_id(name));
      }
    }
    ids.erase(ids.begin(), ids.lower_bound(0));
    return ids;
  }

  /// A recording that has several rows is stored once, and the later rows call it "<name>-sub1.wav" and so on.
  static std::string without_sub(std::string name) {
    const std::size_t mark = name.rfind("-sub");
    const std::size_t dot = std::min(name.size(), name.rfind('.'));
    if (mark < dot && whole_number_in(name.substr(mark + 4, dot - mark - 4))) {
      name.erase(mark, dot - mark);
    }
    return name;
  }

  /// NeMo knows a recording by its name without the folder and the extension. Gives the recordings that no row names
  /// exactly, by that stem; the name is empty where two have one stem.
  static std::map<std::string, std::string> by_stem(const ListedShard& shard, const std::vector<Utterance>& rows) {
    std::set<std::string_view> named;
    for (const Utterance& row : rows) {
      named.insert(row.source);
    }
    std::map<std::string, std::string> names;
    for (const auto& [name, member] : shard.members()) {
      if (!named.contains(name) && is_audio_member(member)) {
        const auto [entry, fresh] = names.emplace(std::filesystem::path(name).stem(), name);
        entry->second = fresh ? name : "";
      }
    }
    return names;
  }

  static EncodedPart part_of(const std::filesystem::path& tar, const ShardRows& own, const CorpusOptions& options) {
    PartEncoder part(options, /*is_shard=*/true);
    ListedShard shard(tar, options, [](const std::string& name) { return name; });
    std::vector<Utterance> rows = own.kept.utterances();
    std::map<std::string, std::string> stems;
    if (options.reader_version > 1) {
      stems = by_stem(shard, rows);
    }
    const auto member_for = [&](const std::string& source) {
      for (const std::string& name : {source, without_sub(source)}) {
        if (shard.find(name) != nullptr) {
          return name;
        }
        if (const auto found = stems.find(std::filesystem::path(name).stem()); found != stems.end()) {
          return found->second;
        }
      }
      return source;
    };
    for (Utterance& row : rows) {
      const std::string name = member_for(row.source);
      shard.add(name, std::move(row), part);
    }
    for (const std::string& source : own.skipped) {
      shard.mark_used(member_for(source));
    }
    for (const std::string& name : shard.finish(part)) {
      part.reject(name, "in a shard, but not in its manifest");  // NeMo's users filter a set by its manifest
    }
    return part.finish();
  }

  /// The manifests that were found beside the shards, and that the user has not named.
  std::set<std::filesystem::path> implied_;
  /// The names in each folder that have one start, by their numbers.
  std::map<std::filesystem::path, std::map<std::int64_t, std::vector<std::string>>> numbered_;
};

}  // namespace etude::detail
