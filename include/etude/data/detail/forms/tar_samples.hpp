// Groups a shard's members into samples, as WeNet and WebDataset do.
#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "etude/data/detail/forms/shard_listing.hpp"

namespace etude::detail {

inline bool is_npy_member(const TarMember* member) { return extension_of(member->name) == "npy"; }

/// The members that belong to one utterance.
struct TarSample {
  std::string key{};
  std::vector<const TarMember*> members{};

  /// The member that is named `<key>.<extension>`, or else the only member with that extension.
  const TarMember* with_extension(const std::string& extension) const {
    std::vector<const TarMember*> found = members;
    std::erase_if(found, [&](const TarMember* member) { return extension_of(member->name) != extension; });
    if (found.size() > 1) {
      std::erase_if(found,
                    [&](const TarMember* member) { return member->name.size() != key.size() + 1 + extension.size(); });
    }
    return found.size() == 1 ? found.front() : nullptr;
  }
};

/// Groups members by their names up to the first or the last dot. A name that comes again starts a new group.
inline std::vector<TarSample> group_members(const std::vector<const TarMember*>& members, bool at_first_dot) {
  std::vector<TarSample> samples;
  std::map<std::string, std::size_t> places;
  std::map<std::string_view, std::size_t> last_place_of_name;
  for (const TarMember* member : members) {
    const std::string& name = member->name;
    const std::size_t start = name.find_first_not_of('.', name.rfind('/') + 1);  // a key may begin with dots
    const std::string key = name.substr(0, at_first_dot ? name.find('.', start) : name.rfind('.'));
    const auto [place, fresh] = places.emplace(key, samples.size());
    const auto [last, new_name] = last_place_of_name.emplace(name, place->second);
    if (fresh || (!new_name && last->second == place->second)) {
      place->second = samples.size();
      samples.push_back({key});
    }
    last->second = place->second;
    samples[place->second].members.push_back(member);
  }
  return samples;
}

/// Whether the name has a key and an extension, and is not that of WebDataset's metadata or of macOS's.
inline bool has_sample_name(const TarMember& member, std::uint8_t reader_version) {
  const std::string_view base = base_name(member.name);
  const std::string top = member.name.substr(0, member.name.find('/'));
  const bool is_hidden = base.starts_with(reader_version > 1 ? "._" : ".");
  return !is_hidden && base.find('.', base.find_first_not_of('.')) != std::string_view::npos &&
         !(top.starts_with("__") && top.ends_with("__"));
}

/// WebDataset ends a key at a name's first dot, and WeNet at its last. The first is taken where that gives one
/// recording, and a member whose name has no number after the key, as a segment's has.
inline std::vector<TarSample> samples_of(const std::vector<const TarMember*>& members) {
  std::vector<TarSample> samples;
  for (TarSample& sample : group_members(members, /*at_first_dot=*/true)) {
    const auto recordings = std::ranges::count_if(sample.members, is_audio_member);
    const bool has_plain_name = std::ranges::any_of(sample.members, [&](const TarMember* member) {
      return member->name.find_first_of("0123456789", sample.key.size()) > member->name.rfind('.');
    });
    const auto matrices = std::ranges::count_if(sample.members, is_npy_member);
    const auto others = matrices > 0 ? matrices : std::ranges::count_if(sample.members, is_media_member);
    if (has_plain_name && (recordings == 1 || (recordings == 0 && others == 1))) {
      samples.push_back(std::move(sample));
    } else {
      std::ranges::move(group_members(sample.members, /*at_first_dot=*/false), std::back_inserter(samples));
    }
  }
  return samples;
}

}  // namespace etude::detail
