// Lists a shard's members, for all the forms that keep utterances in tar files.
#pragma once

#include <map>
#include <set>
#include <string>

#include "etude/data/detail/forms/corpus_form.hpp"

namespace etude::detail {

/// The first bytes of a file, unpacked if it is gzipped. Throws for a compressed tar file, which cannot be read from
/// the middle, and for a compression that no manifest may have.
inline std::string start_of(const std::filesystem::path& path) {
  constexpr std::uint64_t length = 512;
  std::string start = InputFile(path).read_up_to(0, length);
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

/// A missing shard has no members, and its listing says so in `fault`.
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

/// A tar file whose transcripts are in a manifest, which asks for its members by name.
class ListedShard {
 public:
  /// `name_of` gives the name by which the manifest knows a member, or nothing for a member without speech.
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

  /// For a member that the manifest lists without making an utterance of it.
  void mark_used(const std::string& name) { used_.insert(name); }

  /// Notes the shard's fault, and if `manifest` is given, each member that the manifest lacks.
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

}  // namespace etude::detail
