// Lists a shard's members, for all the forms that keep utterances in tar files.
#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "etude/data/detail/forms/corpus_form.hpp"

namespace etude::detail {

/// The text as one word of a shell's command.
inline std::string shell_word(const std::string& text) {
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '.' || c == '-' || c == '_'; };
  if (std::ranges::all_of(text, is_plain)) {
    return text;
  }
  std::string word = "'";
  for (const char c : text) {
    word += c == '\'' ? R"('\'')" : std::string(1, c);
  }
  return word + "'";
}

/// The first bytes of a file, unpacked if it is gzipped. Throws for a compressed tar file, which cannot be read from
/// the middle, and for a compression that no manifest may have.
inline std::string start_of(const std::filesystem::path& path) {
  constexpr std::uint64_t length = 512;
  std::string start = InputFile(path).read_up_to(0, length);
  const auto refuse = [&](const char* command) {
    // With redirection, the command works whatever the file is called.
    throw InputError(concat(path.string(), " is compressed, so its parts cannot be read alone: unpack it with `",
                            command, " < ", shell_word(path.filename()), " > ", has_tar_name(path) ? "NEW.tar" : "NEW",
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

/// A missing shard has no members, and its listing says so in `fault`. The links are among the members.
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
  if (options.reader_version > 1) {
    std::ranges::move(listing.links, std::back_inserter(listing.members));
    std::ranges::stable_sort(listing.members, {}, &TarMember::offset);
  }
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

inline bool is_audio_member(const TarMember* member) {
  static constexpr std::array<std::string_view, 15> known{"wav",  "flac", "mp3", "opus", "ogg",  "oga", "sph", "aif",
                                                          "aiff", "au",   "caf", "w64",  "rf64", "m4a", "wma"};
  return std::ranges::find(known, extension_of(member->name)) != known.end();
}

/// Such a member may be a video beside the recording, so it counts only where a sample has no other recording.
inline bool is_media_member(const TarMember* member) {
  static constexpr std::array<std::string_view, 7> known{"aac", "webm", "weba", "mp4", "m4b", "mka", "3gp"};
  return std::ranges::find(known, extension_of(member->name)) != known.end();
}

inline std::string link_fault(const TarMember& member) {
  return concat("its member ", member.name, " is a link or a sparse file; write the shard again with `tar -h ",
                "--hard-dereference`, and without --sparse");
}

/// A member's name without its folders.
inline std::string_view base_name(std::string_view name) { return name.substr(name.rfind('/') + 1); }

/// Removes what macOS adds to an archive: the settings of folders, and the attributes of other members.
inline std::vector<const TarMember*> without_macos_files(const std::vector<TarMember>& all) {
  std::set<std::string_view> names;
  for (const TarMember& member : all) {
    names.insert(base_name(member.name));
  }
  std::vector<const TarMember*> members;
  for (const TarMember& member : all) {
    const std::string_view base = base_name(member.name);
    if (base != ".DS_Store" && base != "._." && (!base.starts_with("._") || !names.contains(base.substr(2)))) {
      members.push_back(&member);
    }
  }
  return members;
}

inline constexpr const char* kStoredAgain = "stored again later in its shard";

/// A tar file whose transcripts are in a manifest, which asks for its members by name.
class ListedShard {
 public:
  /// `name_of` gives the name by which the manifest knows a member, or nothing for a member without speech.
  ListedShard(std::filesystem::path path, const CorpusOptions& options,
              const std::function<std::string(const std::string&)>& name_of)
      : path_(std::move(path)), listing_(list_shard(path_, options)) {
    for (const TarMember* member : without_macos_files(listing_.members)) {
      const std::string name = name_of(member->name);
      if (!name.empty() && !members_.emplace(name, member).second && options.reader_version > 1) {
        members_[name] = member;  // as when tar unpacks the file
        replaced_.push_back(name);
      }
    }
  }
  ListedShard(const ListedShard&) = delete;
  ListedShard& operator=(const ListedShard&) = delete;

  const std::map<std::string, const TarMember*>& members() const { return members_; }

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
    } else if (member != nullptr && member->is_link) {
      part.note_unreadable(utterance.key, concat(path_.string(), ": ", link_fault(*member)));
    } else if (member == nullptr && !listing_.fault.empty()) {
      ++lost_;
    } else {
      part.note_unreadable(
          utterance.key, concat(utterance.where(), ": ", path_.string(), " has nothing for it; write the shard again"));
    }
  }

  /// For a member that the manifest lists without making an utterance of it.
  void mark_used(const std::string& name) { used_.insert(name); }

  /// Notes the shard's fault, and gives the names of the members that the manifest lacks.
  std::vector<std::string> finish(PartEncoder& part) const {
    if (!listing_.fault.empty()) {
      note_bad_shard(part, path_, listing_.fault, lost_);
    }
    for (const std::string& name : replaced_) {
      part.reject(name, kStoredAgain);
    }
    std::vector<std::string> unused;
    for (const auto& [name, member] : members_) {
      if (!used_.contains(name)) {
        unused.push_back(name);
      }
    }
    return unused;
  }

 private:
  std::filesystem::path path_;
  TarListing listing_;
  std::map<std::string, const TarMember*> members_;
  std::set<std::string> used_;
  std::vector<std::string> replaced_;
  std::int64_t lost_ = 0;
};

}  // namespace etude::detail
