// Shards that have their own transcripts: WeNet's and WebDataset's.
#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "etude/data/detail/forms/shard_listing.hpp"
#include "etude/formats/detail/strict_json.hpp"

namespace etude::detail {

inline bool is_audio_member(const TarMember* member) {
  static constexpr std::array<std::string_view, 15> known{"wav",  "flac", "mp3", "opus", "ogg",  "oga", "sph", "aif",
                                                          "aiff", "au",   "caf", "w64",  "rf64", "m4a", "wma"};
  return std::ranges::find(known, extension_of(member->name)) != known.end();
}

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
    const std::string key = name.substr(0, at_first_dot ? name.find('.', name.rfind('/') + 1) : name.rfind('.'));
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

/// WebDataset ends a key at a name's first dot, and WeNet at its last. The first is taken where that gives one
/// recording, and a member whose name has no number after the key, as a segment's has.
inline std::vector<TarSample> samples_of(const std::vector<TarMember>& all) {
  std::vector<const TarMember*> members;
  for (const TarMember& member : all) {
    const std::string_view base = std::string_view(member.name).substr(member.name.rfind('/') + 1);
    const std::string top = member.name.substr(0, member.name.find('/'));
    if (!base.starts_with('.') && base.find('.') != std::string_view::npos &&
        !(top.starts_with("__") && top.ends_with("__"))) {
      members.push_back(&member);
    }
  }
  std::vector<TarSample> samples;
  for (TarSample& sample : group_members(members, /*at_first_dot=*/true)) {
    const auto recordings = std::ranges::count_if(sample.members, is_audio_member);
    const bool has_plain_name = std::ranges::any_of(sample.members, [&](const TarMember* member) {
      return member->name.find_first_of("0123456789", sample.key.size()) > member->name.rfind('.');
    });
    if (has_plain_name &&
        (recordings == 1 || (recordings == 0 && std::ranges::count_if(sample.members, is_npy_member) == 1))) {
      samples.push_back(std::move(sample));
    } else {
      std::ranges::move(group_members(sample.members, /*at_first_dot=*/false), std::back_inserter(samples));
    }
  }
  return samples;
}

/// Python writes NaN and Infinity into JSON, which has neither. They become null.
inline std::string without_nan(const std::string& json) {
  std::string result;
  bool quoted = false;
  for (std::size_t at = 0; at < json.size();) {
    const std::string_view rest = std::string_view(json).substr(at);
    std::size_t word = 0;
    for (const std::string_view one : {"NaN", "Infinity", "-Infinity"}) {
      word = !quoted && rest.starts_with(one) ? one.size() : word;
    }
    const std::size_t step = rest[0] == '\\' ? 2 : 1;
    quoted = quoted != (rest[0] == '"');
    result += word > 0 ? "null" : rest.substr(0, step);
    at += word > 0 ? word : step;
  }
  return result;
}

class TarSampleReader {
 public:
  TarSampleReader(const std::filesystem::path& path, const CorpusOptions& options, PartEncoder& part)
      : file_(path), name_(std::make_shared<const std::string>(path.string())), options_(options), part_(part) {}

  /// In a shard that is cut short, the last sample may lack a member for that reason, and is then skipped.
  void read(const TarListing& listing) {
    const std::vector<TarSample> samples = samples_of(listing.members);
    for (std::size_t i = 0; i < samples.size(); ++i) {
      // A key need only differ from the others in its shard.
      Utterance utterance{.key = samples[i].key,
                          .source = *name_,
                          .has_target = false,
                          .file = name_,
                          .line = static_cast<std::int64_t>(i) + 1,
                          .has_key = false};
      const bool may_be_cut = !listing.fault.empty() && i + 1 == samples.size();
      try {
        take_transcript(samples[i], utterance);
        const TarMember* data = data_of(samples[i]);
        if (data != nullptr && (utterance.has_target || !may_be_cut)) {
          add(*data, std::move(utterance));
        } else if (data == nullptr && utterance.has_target && !may_be_cut) {
          throw InputError("it has a transcript, but no recording; write the shard again");
        }
      } catch (const InputError& error) {
        part_.note_unreadable(samples[i].key, concat(*name_, ":", i + 1, ": ", error.what()));
      }
    }
  }

 private:
  const TarMember* data_of(const TarSample& sample) const {
    const auto audio = std::ranges::find_if(sample.members, is_audio_member);
    const TarMember* features = sample.with_extension("npy");
    return audio == sample.members.end() || (options_.use_features && features != nullptr) ? features : *audio;
  }

  void add(const TarMember& data, Utterance utterance) {
    if (data.bytes == 0) {
      throw InputError("its recording is empty; write the shard again");
    }
    utterance.offset = data.offset;
    utterance.bytes = data.bytes;
    utterance.kind = is_npy_member(&data) ? SourceKind::features : SourceKind::audio;
    utterance.target_len = count_tokens(utterance.target);
    part_.add(std::move(utterance));
  }

  std::string text_of(const TarMember& member) const {
    if (member.bytes > LineReader::kMaxLineBytes) {
      throw InputError("its ." + extension_of(member.name) + " member is larger than 16 MiB; take that out");
    }
    const std::string bytes = file_.read(member.offset, member.bytes, "a member");
    if (!is_utf8_text(bytes)) {
      throw InputError("its ." + extension_of(member.name) +
                       " member is not UTF-8 text; convert it, and write the shard again");
    }
    return std::string(trimmed(std::string_view(bytes).substr(bytes.starts_with("\xef\xbb\xbf") ? 3 : 0)));
  }

  /// The transcript is a member of its own, or a field of the JSON member, whose other fields become the extras.
  void take_transcript(const TarSample& sample, Utterance& utterance) const {
    const TarMember* text = sample.with_extension("txt");
    text = text != nullptr ? text : sample.with_extension("text");
    utterance.has_target = text != nullptr;
    utterance.target = text != nullptr ? text_of(*text) : "";
    const TarMember* json = sample.with_extension("json");
    nlohmann::json fields = json != nullptr ? StrictJson::parse(without_nan(text_of(*json))) : nlohmann::json();
    for (const char* name : {"text", "txt", "target", "transcript", "transcription", "sentence"}) {
      if (!utterance.has_target && fields.contains(name) && fields.at(name).is_string()) {
        utterance.has_target = true;
        utterance.target = fields.at(name);
        fields.erase(name);
      }
    }
    utterance.extra_text = fields.is_object() && !fields.empty() ? fields.dump() : "";
  }

  InputFile file_;
  std::shared_ptr<const std::string> name_;
  const CorpusOptions& options_;
  PartEncoder& part_;
};

class TarForm final : public CorpusForm {
 public:
  using CorpusForm::CorpusForm;

  Paths files_in(const std::filesystem::path& folder) override { return paths_in(folder, has_tar_name); }

  bool claim_tar(const std::filesystem::path& path) override {
    found_.add_shard({this, path});
    return true;
  }

  void read(const CorpusFile& file, IndexBuilder& builder) override {
    builder.submit([&file, &options = builder.options()] { return part_of(file.path, options); });
  }

 private:
  static EncodedPart part_of(const std::filesystem::path& path, const CorpusOptions& options) {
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
};

}  // namespace etude::detail
