// Kaldi's data folders, and the lists that FunASR and WeNet keep in the same form.
#pragma once

#include <list>
#include <unordered_map>

#include "etude/data/detail/forms/manifest_builder.hpp"

namespace etude::detail {

/// The parts between runs of spaces and tabs.
inline std::vector<std::string_view> fields_of(std::string_view text) {
  std::vector<std::string_view> fields;
  for (std::size_t start = text.find_first_not_of(" \t"); start != std::string_view::npos;) {
    fields.push_back(text.substr(start, text.find_first_of(" \t", start) - start));
    start = text.find_first_not_of(" \t", start + fields.back().size());
  }
  return fields;
}

/// `path`, or that with ".gz"; empty if there is neither.
inline std::filesystem::path plain_or_gzipped(const std::filesystem::path& path) {
  std::error_code code;
  for (const std::filesystem::path& candidate : {path, std::filesystem::path(path.string() + ".gz")}) {
    if (std::filesystem::exists(candidate, code) && !std::filesystem::is_directory(candidate, code)) {
      return candidate;
    }
  }
  return {};
}

/// Lines of an id and the rest, in the file's order.
class KaldiTable {
 public:
  struct Row {
    std::string value;
    std::int64_t line;
    bool used = false;
  };
  using Entry = std::pair<const std::string, Row>;

  /// An empty path gives an empty table. `what` is the rest of a line, for messages; with none, the rest may be empty.
  KaldiTable(const std::filesystem::path& path, const std::string& what, LineReader::OnProgress on_progress = {})
      : file_(std::make_shared<const std::string>(path.string())) {
    if (path.empty()) {
      return;
    }
    LineReader reader(path, std::move(on_progress));
    for (std::string line; reader.next_filled(line);) {
      const std::size_t gap = std::min(line.size(), line.find_first_of(" \t"));
      if (gap == line.size() && !what.empty()) {
        reader.fail(concat("'", line.substr(0, 200), "' has no ", what, ": add it after a space, or remove the line"));
      }
      const auto [entry, fresh] = rows_.try_emplace(
          line.substr(0, gap), Row{std::string(trimmed(std::string_view(line).substr(gap))), reader.number()});
      if (!fresh) {
        reader.fail(concat("the id '", entry->first, "' is also on line ", entry->second.line, ": keep one"));
      }
      order_.push_back(&*entry);
    }
  }

  bool given() const { return !file_->empty(); }
  const std::shared_ptr<const std::string>& file() const { return file_; }
  const std::vector<Entry*>& entries() const { return order_; }
  std::string where(const Row& row) const { return concat(*file_, ":", row.line); }

  Row* find(const std::string& id) {
    const auto found = rows_.find(id);
    return found != rows_.end() ? &found->second : nullptr;
  }

  double seconds(const Row& row, std::string_view text) const {
    const std::optional<double> value = number_in(text);
    if (!value || !is_length(*value)) {
      throw InputError(
          concat(where(row), ": '", text.substr(0, 80), "' is not a number of seconds: write it like 1.25"));
    }
    return *value;
  }

 private:
  std::shared_ptr<const std::string> file_;
  std::unordered_map<std::string, Row> rows_;
  std::vector<Entry*> order_;
};

/// Whether the file is `<prefix><name>`, gzipped or not.
inline bool is_kaldi_file(const std::filesystem::path& path, const std::string& name) {
  return path.string().ends_with(name) || path.string().ends_with(name + ".gz");
}

/// Reads `<prefix>wav.scp` or `<prefix>feats.scp` with the files beside it that have the same prefix.
class KaldiReader {
 public:
  KaldiReader(const std::filesystem::path& scp, ManifestBuilder& manifest)
      : manifest_(manifest),
        features_(is_kaldi_file(scp, "feats.scp")),
        prefix_(scp.string().substr(0, scp.string().rfind(features_ ? "feats.scp" : "wav.scp"))),
        audio_(scp, features_ ? "features" : "audio", manifest.on_progress()),
        texts_(beside("text"), "", manifest.on_progress()),
        segments_(features_ ? "" : beside("segments"), "recording, start and end", manifest.on_progress()),
        durations_(beside("utt2dur"), "duration") {
    if (!texts_.given() && manifest.options().require_target) {
      throw InputError(concat(scp.string(), " has no transcripts: put them in ", prefix_, "text"));
    }
    for (const auto& [file, field] : {std::pair{"utt2spk", "speaker"},
                                      {"emo", "emo_target"},
                                      {"event", "event_target"},
                                      {"text_language", "text_language"}}) {
      if (!beside(file).empty()) {
        labels_.emplace_back(field, KaldiTable(beside(file), "label"));
      }
    }
  }

  /// Gives whether there was any utterance.
  bool read() {
    const KaldiTable& list = segments_.given() ? segments_ : audio_;
    for (const KaldiTable::Entry* entry : list.entries()) {
      Utterance utterance{
          .key = entry->first, .source = entry->second.value, .file = list.file(), .line = entry->second.line};
      if (takes_first_channel()) {
        utterance.channel = 0;
      }
      if (segments_.given()) {
        cut(utterance, entry->second);
      }
      utterance.kind = features_ ? SourceKind::features : SourceKind::audio;
      annotate(utterance);
      manifest_.add(std::move(utterance));
    }
    for (const KaldiTable::Entry* entry : texts_.entries()) {
      if (!entry->second.used) {
        manifest_.reject({entry->first, concat("in ", *texts_.file(), ", but not in ", *list.file())});
      }
    }
    for (const KaldiTable::Entry* entry : audio_.entries()) {
      if (segments_.given() && !entry->second.used) {
        manifest_.reject({entry->first, concat("in ", *audio_.file(), ", but not in ", *segments_.file())});
      }
    }
    return !list.entries().empty();
  }

 private:
  /// Kaldi and WeNet take channel 0. FunASR, whose lists have a prefix, averages the channels.
  bool takes_first_channel() const {
    return manifest_.has_current_rules() && !features_ && (prefix_.empty() || prefix_.ends_with('/'));
  }

  std::filesystem::path beside(const std::string& name) const {
    for (const char* suffix : {"", ".gz", ".txt", ".txt.gz"}) {
      if (const IndexSink* index = manifest_.index()) {
        index->watch(prefix_ + name + suffix);
      }
    }
    const std::filesystem::path plain = plain_or_gzipped(prefix_ + name);
    return plain.empty() ? plain_or_gzipped(prefix_ + name + ".txt") : plain;
  }

  /// "<recording> <start> <end> [<channel>]", where an end of -1 is the recording's.
  void cut(Utterance& utterance, const KaldiTable::Row& row) {
    const std::vector<std::string_view> fields = fields_of(row.value);
    if (fields.size() != 3 && (fields.size() != 4 || fields[3].size() > 3 ||
                               fields[3].find_first_not_of("0123456789") != std::string_view::npos)) {
      throw InputError(utterance.where() + ": the line must be an id, a recording, a start and an end");
    }
    KaldiTable::Row* recording = audio_.find(std::string(fields[0]));
    if (recording == nullptr) {
      throw InputError(
          concat(utterance.where(), ": the recording '", fields[0], "' is not in ", *audio_.file(), ": add it"));
    }
    manifest_.check_source(recording->value, [&] { return audio_.where(*recording); });
    recording->used = true;
    utterance.source = recording->value;
    utterance.start = segments_.seconds(row, fields[1]);
    if (number_in(fields[2]) != -1) {
      utterance.duration = segments_.seconds(row, fields[2]) - utterance.start;
    }
    if (utterance.duration && *utterance.duration <= 0) {
      throw InputError(utterance.where() + ": the segment does not end after it starts: correct its times");
    }
    if (fields.size() == 4) {
      utterance.channel = std::stoi(std::string(fields[3]));
    }
  }

  /// A comma or a wide space after the id makes the transcript's first word a part of the id.
  void require_separated(const std::string& id) const {
    for (const KaldiTable::Entry* entry : texts_.entries()) {
      const std::string& other = entry->first;
      if (other.size() > id.size() && other.starts_with(id) &&
          (other[id.size()] == ',' || other[id.size()] == ';' || other[id.size()] == '|' ||
           static_cast<unsigned char>(other[id.size()]) >= 0x80)) {
        throw InputError(concat(texts_.where(entry->second), ": the id '", id.substr(0, 200),
                                "' is followed by another character than a plain space or a tab: put a space there"));
      }
    }
  }

  void annotate(Utterance& utterance) {
    KaldiTable::Row* text = texts_.find(utterance.key);
    utterance.has_target = text != nullptr;
    if (text != nullptr) {
      text->used = true;
      for (const std::string_view word : fields_of(text->value)) {
        utterance.target.append(utterance.target.empty() ? "" : " ").append(word);
      }
    } else if (manifest_.options().require_target) {
      require_separated(utterance.key);
      throw InputError(concat(utterance.where(), ": '", utterance.key.substr(0, 200), "' has no transcript: add it to ",
                              *texts_.file()));
    }
    if (const KaldiTable::Row* duration = durations_.find(utterance.key); duration != nullptr && !utterance.duration) {
      utterance.source_len = frames_in(durations_.seconds(*duration, duration->value));
    }
    nlohmann::json extras;
    for (auto& [field, table] : labels_) {
      if (const KaldiTable::Row* label = table.find(utterance.key)) {
        extras[field] = label->value;
      }
    }
    utterance.extra_text = extras.is_null() ? "" : extras.dump();
  }

  ManifestBuilder& manifest_;
  bool features_;
  std::string prefix_;
  KaldiTable audio_;
  KaldiTable texts_;
  KaldiTable segments_;
  KaldiTable durations_;
  std::list<std::pair<std::string, KaldiTable>> labels_;
};

}  // namespace etude::detail
