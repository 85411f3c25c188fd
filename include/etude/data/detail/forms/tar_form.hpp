// Shards that have their own transcripts: WeNet's and WebDataset's.
#pragma once

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "etude/data/detail/forms/tar_samples.hpp"
#include "etude/formats/detail/strict_json.hpp"

namespace etude::detail {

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
    const std::vector<TarSample> samples = samples_of(members_of_samples(listing));
    const std::vector<bool> replaced = replaced_among(samples);
    for (std::size_t i = 0; i < samples.size(); ++i) {
      // A key need only differ from the others in its shard.
      Utterance utterance{.key = samples[i].key,
                          .source = *name_,
                          .has_target = false,
                          .file = name_,
                          .line = static_cast<std::int64_t>(i) + 1,
                          .has_key = false};
      try {
        if (replaced[i]) {
          part_.reject(samples[i].key, kStoredAgain);
        } else {
          read(samples[i], std::move(utterance), /*may_be_cut=*/!listing.fault.empty() && i + 1 == samples.size());
        }
      } catch (const InputError& error) {
        part_.note_unreadable(samples[i].key, concat(*name_, ":", i + 1, ": ", error.what()));
      }
    }
  }

 private:
  static constexpr const char* kNoSample = "a member of a shard that is no recording with a transcript";

  /// Names the other members. A link among those may stand for a whole folder.
  std::vector<const TarMember*> members_of_samples(const TarListing& listing) {
    std::vector<const TarMember*> members;
    for (const TarMember* member : without_macos_files(listing.members)) {
      if (has_sample_name(*member, options_.reader_version)) {
        members.push_back(member);
      } else if (member->is_link) {
        part_.note_unreadable(member->name, concat(*name_, ": ", link_fault(*member)));
      } else {
        part_.reject(member->name, kNoSample);
      }
    }
    return members;
  }

  /// Marks each sample whose key and recording come again with a transcript, as after `tar -r`. Shards that were joined
  /// may have one key for different recordings.
  std::vector<bool> replaced_among(const std::vector<TarSample>& samples) const {
    std::vector<bool> replaced(samples.size());
    std::map<std::pair<std::string_view, std::uint64_t>, std::vector<std::size_t>> alike;
    for (std::size_t i = 0; i < samples.size() && options_.reader_version > 1; ++i) {
      if (const TarMember* data = data_of(samples[i]);
          data != nullptr && data->bytes > 0 && samples[i].members.size() > 1) {
        alike[{samples[i].key, data->bytes}].push_back(i);
      }
    }
    for (const auto& [likeness, places] : alike) {
      std::set<std::string> later;
      for (auto place = places.rbegin(); places.size() > 1 && place != places.rend(); ++place) {
        const TarMember& data = *data_of(samples[*place]);
        replaced[*place] = !later.insert(content_checksum(InputFile(file_.path(), data.offset, data.bytes))).second;
      }
    }
    return replaced;
  }

  void read(const TarSample& sample, Utterance utterance, bool may_be_cut) {
    take_transcript(sample, utterance);
    const TarMember* data = data_of(sample);
    if (may_be_cut && (data == nullptr || !utterance.has_target)) {
      return;
    }
    if (data == nullptr) {
      name_without_recording(sample, utterance.has_target);
      return;
    }
    for (const TarMember* member : sample.members) {
      if (member != data && is_audio_member(member) && is_audio_member(data)) {
        part_.reject(member->name, "a second recording of an utterance");
      }
    }
    // WeNet's shards are those with nothing but text beside the audio.
    if (options_.reader_version > 1 && !is_npy_member(data) && sample.with_extension("json") == nullptr) {
      utterance.channel = 0;
    }
    add(*data, std::move(utterance));
  }

  void name_without_recording(const TarSample& sample, bool has_target) {
    for (const TarMember* member : sample.members) {
      const std::string extension = extension_of(member->name);
      if (member->is_link) {
        throw InputError(link_fault(*member));
      }
      if (has_target && extension != "txt" && extension != "text" && extension != "json") {
        throw InputError(concat("its member ", member->name, " is in no format that etude reads; ", kConvertToFlac,
                                ", and write the shard again"));
      }
    }
    if (has_target) {
      throw InputError("it has a transcript, but no recording; write the shard again");
    }
    part_.reject(sample.members.front()->name, kNoSample);
  }

  const TarMember* data_of(const TarSample& sample) const {
    const auto audio = std::ranges::find_if(sample.members, is_audio_member);
    const TarMember* features = sample.with_extension("npy");
    if (audio == sample.members.end() && features == nullptr && options_.reader_version > 1) {
      const auto media = std::ranges::find_if(sample.members, is_media_member);
      return media != sample.members.end() ? *media : nullptr;
    }
    return audio == sample.members.end() || (options_.use_features && features != nullptr) ? features : *audio;
  }

  void add(const TarMember& data, Utterance utterance) {
    if (data.bytes == 0) {
      throw InputError(data.is_link ? link_fault(data) : "its recording is empty; write the shard again");
    }
    utterance.offset = data.offset;
    utterance.bytes = data.bytes;
    utterance.kind = is_npy_member(&data) ? SourceKind::features : SourceKind::audio;
    utterance.target_len = count_tokens(utterance.target);
    part_.add(std::move(utterance));
  }

  std::string text_of(const TarMember& member) const {
    if (member.is_link) {
      throw InputError(link_fault(member));
    }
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
    for (const char* name : kTranscriptFields) {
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
