// Makes the index's part for one shard of each form.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "etude/data/detail/forms/corpus_files.hpp"
#include "etude/data/detail/forms/tar_samples.hpp"

namespace etude::detail {

/// A shard that is missing has no members, and that as its fault.
inline TarListing list_shard(const std::filesystem::path& path, const CorpusOptions& options) {
  if (!options.list_tar) {
    throw InputError(path.string() + " is a shard, which needs libarchive: include etude/data/shards.hpp and set the " +
                     "option list_tar, or build etude-asr where libarchive is installed");
  }
  if (std::error_code code; !std::filesystem::exists(path, code) && !code) {
    return {.fault = "it is missing"};
  }
  start_of(path);
  TarListing listing = options.list_tar(path);
  for (TarMember& member : listing.members) {
    member.name.erase(0, member.name.starts_with("./") ? 2 : 0);
  }
  return listing;
}

inline void note_bad_shard(PartEncoder& part, const std::filesystem::path& path, const std::string& fault,
                           std::int64_t lost = 0) {
  part.note_unreadable(
      path, concat(fault, lost > 0 ? concat(", which loses ", lost, " utterances") : "", "; copy the shard again"));
}

inline EncodedPart tar_part(const std::filesystem::path& path, const CorpusOptions& options) {
  PartEncoder part(options, /*is_shard=*/true);
  const TarListing listing = list_shard(path, options);
  if (!listing.members.empty()) {
    TarSampleReader(path, options, part).read(listing);
  }
  if (!listing.fault.empty()) {
    note_bad_shard(part, path, listing.fault);
  }
  EncodedPart encoded = part.finish();
  if (encoded.entries.empty() && encoded.unreadable.empty()) {
    encoded.unreadable.push_back({path, "it has no recording and no .npy member; take it out of the list"});
  }
  return encoded;
}

/// A tar file whose transcripts are in a manifest, which asks for its members by name.
class ListedShard {
 public:
  /// `name_of` gives the name by which the manifest knows a member, or nothing for one that holds no speech.
  ListedShard(std::filesystem::path path, const CorpusOptions& options,
              const std::function<std::string(const std::string&)>& name_of)
      : path_(std::move(path)), listing_(list_shard(path_, options)) {
    for (const TarMember& member : listing_.members) {
      if (const std::string name = name_of(member.name); !name.empty()) {
        members_.emplace(name, &member);
      }
    }
  }
  ListedShard(const ListedShard&) = delete;
  ListedShard& operator=(const ListedShard&) = delete;

  const TarMember* find(const std::string& name) const {
    const auto found = members_.find(name);
    return found != members_.end() ? found->second : nullptr;
  }

  void add(const std::string& name, Utterance utterance, PartEncoder& part) {
    used_.insert(name);
    if (const TarMember* member = find(name); member != nullptr && member->bytes > 0) {
      utterance.source = path_;
      utterance.offset = member->offset;
      utterance.bytes = member->bytes;
      part.add(std::move(utterance));
    } else if (member == nullptr && !listing_.fault.empty()) {
      ++lost_;
    } else {
      part.note_unreadable(
          utterance.key, concat(utterance.where(), ": ", path_.string(), " has nothing for it; write the shard again"));
    }
  }

  /// For a member that the manifest has, and makes no utterance of.
  void mark_used(const std::string& name) { used_.insert(name); }

  /// Notes the shard's fault, and if `manifest` is given, each member that it lacks.
  void finish(PartEncoder& part, const std::string& manifest) const {
    if (!listing_.fault.empty()) {
      note_bad_shard(part, path_, listing_.fault, lost_);
    }
    for (const auto& [name, member] : members_) {
      if (!manifest.empty() && !used_.contains(name)) {
        part.note_unreadable(name, concat(path_.string(), " has it, but it has no transcript in ", manifest,
                                          "; add one, or write the shard again"));
      }
    }
  }

 private:
  std::filesystem::path path_;
  TarListing listing_;
  std::map<std::string, const TarMember*> members_;
  std::set<std::string> used_;
  std::int64_t lost_ = 0;
};

/// `rows` are those of NeMo's manifest that have this shard's number.
inline EncodedPart nemo_part(const std::filesystem::path& tar, const std::string& manifest, std::vector<Utterance> rows,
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

/// What one file of Shar's cuts has given.
struct SharCuts {
  std::filesystem::path path{};
  std::vector<Utterance> utterances{};
  std::vector<std::string> ids{};
  /// Why it could not be read to its end, if so.
  std::string fault{};
};

/// In Shar's tar files, each cut's data is named by the cut's id, and has a JSON member after it.
inline std::string shar_cut_id(const std::string& name) {
  const std::string extension = extension_of(name);
  return extension == "json" || extension == "nometa" || extension == "nodata" ? "" : name.substr(0, name.rfind('.'));
}

inline EncodedPart shar_part(SharCuts cuts, const CorpusOptions& options) {
  PartEncoder part(options, /*is_shard=*/true);
  std::map<std::string, ListedShard> shards;
  for (Utterance& utterance : cuts.utterances) {
    if (utterance.bytes != kInSharShard) {
      part.add(std::move(utterance));
      continue;
    }
    const std::string field = utterance.kind == SourceKind::audio ? "recording" : "features";
    ListedShard& shard = shards.try_emplace(field, shar_tar_of(cuts.path, field), options, shar_cut_id).first->second;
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
    shard.finish(part, cuts.fault.empty() ? cuts.path.string() : "");
  }
  return part.finish();
}

}  // namespace etude::detail
