// Collects the utterances of any form of manifest, and checks what all forms have in common.
#pragma once

#include <cctype>
#include <cmath>
#include <limits>
#include <unordered_set>

#include "etude/core/detail/utf8.hpp"
#include "etude/data/corpus_options.hpp"
#include "etude/data/detail/forms/published_folder.hpp"
#include "etude/data/detail/ordered_pool.hpp"
#include "etude/formats/detail/kaldi_archive.hpp"
#include "etude/formats/detail/line_reader.hpp"
#include "etude/formats/text_file.hpp"

namespace etude::detail {

inline std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

/// Whole frames of 10 ms. The small margin undoes the rounding of a decimal such as 0.29.
inline std::int64_t frames_in(double seconds) {
  return std::max<std::int64_t>(1, std::llround(std::floor((seconds * 100) + 1e-4)));
}

/// A transcript's length as FunASR counts it: its words, or its characters if it has no spaces.
inline std::int64_t count_tokens(std::string_view text) {
  text = trimmed(text);
  std::int64_t words = 0;
  std::int64_t characters = 0;
  for (char32_t previous = ' '; !text.empty(); ++characters) {
    const char32_t code = take_character(text).code;
    words += code != ' ' && previous == ' ' ? 1 : 0;
    previous = code;
  }
  return words > 1 ? words : characters;
}

inline bool is_in_kaldi_archive(std::string_view source) {
  const std::size_t archive = source.rfind(".ark:");
  return archive != std::string_view::npos && source.find_first_of("0123456789", archive) == archive + 5;
}

/// Why a source is not a file's path, with the fix; empty if it is one.
inline std::string_view why_no_file(std::string_view source) {
  source = trimmed(source);
  if (source.ends_with('|') || source == "-") {
    return "is a command, and etude runs none: run it once, into a WAV or FLAC file, and put that file's path here";
  }
  if (const std::size_t scheme = source.find("://"); scheme != std::string_view::npos && source.find('/') > scheme) {
    return "is a URL, and etude fetches none: download it, and put the file's path here";
  }
  return source.empty() ? "is empty: put the recording's path there" : "";
}

/// A number of seconds or frames that a manifest may hold: at most 30 years.
inline bool is_length(double number) { return number >= 0 && number <= 1e11; }

/// As an utterance's `bytes`: its `source` is the id of a cut, whose data is a member of a shard beside the cuts.
inline constexpr std::uint64_t kInSharShard = std::numeric_limits<std::uint64_t>::max();

/// `read_manifest` throws this for a form that only a Corpus reads.
class NeedsIndex : public InputError {
 public:
  explicit NeedsIndex(const std::string& what)
      : InputError(what + ", which read_manifest does not read: open it as an etude::Corpus") {}
};

/// Where the utterances go when an index is made. The index's builder then measures them, and checks their keys.
struct IndexSink {
  const CorpusOptions* options;
  std::function<void(Utterance)> add;
  std::function<void(Reject)> reject;
  /// Is told of each file, there or not, that the result depends on.
  std::function<void(const std::filesystem::path&)> watch;
  LineReader::OnProgress on_progress{};
  /// As `watch`, for a file that only one utterance depends on.
  std::function<void(const std::filesystem::path&)> watch_separate{};
};

class ManifestBuilder {
 public:
  explicit ManifestBuilder(const ManifestOptions& options, const IndexSink* index = nullptr)
      : options_(options), index_(index) {}
  ManifestBuilder(const ManifestBuilder&) = delete;
  ManifestBuilder& operator=(const ManifestBuilder&) = delete;

  const ManifestOptions& options() const { return options_; }
  bool has_current_rules() const { return options_.reader_version > 1; }
  /// Null unless an index is being made.
  const IndexSink* index() const { return index_; }

  SplitCheck& splits() { return splits_; }

  void reject(Reject reject) {
    if (index_ != nullptr) {
      index_->reject(std::move(reject));
    } else {
      manifest_.rejects.push_back(std::move(reject));
    }
  }

  /// The callback to give to the LineReader of each of the manifest's files.
  LineReader::OnProgress on_progress() {
    if (index_ != nullptr) {
      return index_->on_progress;
    }
    return [this, name = std::string()](const LineReader& reader, double share) mutable {
      if (std::exchange(name, reader.name()) != reader.name()) {
        reading_.emplace(options_.on_progress, "reading " + std::filesystem::path(name).filename().string(), "lines");
      }
      reading_->update(reader.number(), share);
    };
  }

  /// `where` is the place of the source, which may be in another file than the utterance.
  void check_source(const std::string& source, const std::function<std::string()>& where) const {
    if (const std::string_view why = why_no_file(source); options_.require_files && !why.empty()) {
      throw InputError(concat(where(), ": the audio's path ", why));
    }
    if (options_.require_files && index_ == nullptr && is_in_kaldi_archive(source)) {
      throw NeedsIndex(where() + ": the source is a place in a Kaldi archive");
    }
  }

  void add(Utterance utterance) {
    check_source(utterance.source, [&] { return utterance.where(); });
    utterance.reader_version = options_.reader_version;
    require_one_place(utterance);
    if (utterance.source_len == 0 && utterance.duration) {
      utterance.source_len = frames_in(*utterance.duration);
    }
    if (utterance.target_len == 0) {
      utterance.target_len = count_tokens(utterance.target);
    }
    if (index_ != nullptr) {
      index_->add(std::move(utterance));
      return;
    }
    manifest_.utterances.push_back(std::move(utterance));
    if (const auto [other, fresh] = places_.insert(manifest_.size() - 1); !fresh) {
      tell_apart(*other);
    }
  }

  Manifest finish() {
    reading_.reset();
    places_.clear();
    if (options_.seconds_of) {
      measure();
    }
    return std::move(manifest_);
  }

 private:
  /// Refuses a relative path that names two files. Most paths start with a folder that is in only one of the two
  /// places, or is the same folder in both, and that is found out once.
  void require_one_place(const Utterance& utterance) {
    if (utterance.recording || utterance.source.starts_with('/') || utterance.beside_manifest_first ||
        utterance.bytes == kInSharShard) {
      return;
    }
    const std::size_t slash = utterance.source.find('/');
    const std::string top = slash == std::string::npos ? "." : utterance.source.substr(0, slash);
    if (utterance.file != last_file_ || top != last_top_) {
      last_file_ = utterance.file;
      last_top_ = top;
      const std::filesystem::path beside = std::filesystem::path(*last_file_).parent_path() / top;
      std::error_code code;
      has_two_tops_ = std::filesystem::exists(top, code) && std::filesystem::exists(beside, code) &&
                      !std::filesystem::equivalent(top, beside, code);
    }
    try {
      if (has_two_tops_) {
        const std::optional<ArchivePlace> place = archive_place(utterance.source);
        Utterance{.source = place ? place->path : utterance.source,
                  .file = utterance.file,
                  .reader_version = utterance.reader_version}
            .audio_path();
      }
    } catch (const InputError& error) {
      throw InputError(utterance.where() + ": " + error.what());
    }
  }

  /// The last utterance has the key of `other`. A default key is made longer, until it says how their audio differs.
  void tell_apart(std::size_t other) {
    Utterance& added = manifest_.utterances.back();
    const auto path_of = [](const Utterance& u) { return u.audio_path().lexically_normal().string(); };
    const auto span_of = [](const Utterance& u) {
      return concat("@", nlohmann::json(u.start).dump(),
                    u.duration ? concat("+", nlohmann::json(*u.duration).dump()) : "");
    };
    const auto same_audio = [&](const Utterance& first) {
      std::error_code code;
      return span_of(first) == span_of(added) &&
             (path_of(first) == path_of(added) || std::filesystem::equivalent(path_of(first), path_of(added), code));
    };
    const std::string given = added.key;
    for (const std::string& key : {path_of(added), path_of(added) + span_of(added)}) {
      if (added.has_key || same_audio(manifest_[other])) {
        break;
      }
      added.key = key;
      const auto [place, fresh] = places_.insert(manifest_.size() - 1);
      if (fresh) {
        return;
      }
      other = *place;
    }
    const Utterance& first = manifest_[other];
    throw InputError(concat(added.where(), added.has_key ? ": the key '" : ": the audio '", given, "' is also ",
                            first.file == added.file ? concat("on line ", first.line) : "at " + first.where(),
                            added.has_key ? ": give each utterance a key of its own"
                                          : R"(: remove one, or give each a "key" of its own to use both)"));
  }

  /// Headers are read on several threads, since a network disk answers each read slowly.
  void measure() {
    const auto can_measure = [](const Utterance& u) {
      return u.source_len == 0 && why_no_file(u.source).empty() && !is_in_kaldi_archive(u.source);
    };
    const std::int64_t unknown = std::ranges::count_if(manifest_.utterances, can_measure);
    std::int64_t failures = 0;
    ProgressTask task(options_.on_progress, "measuring the recordings");
    const auto count = [&](const std::string& failure) {
      task.advance(1, unknown);
      if (!failure.empty() && ++failures > options_.max_unreadable) {
        throw InputError(failure);
      }
    };
    OrderedPool<std::string> pool(unknown > 1000 ? 8 : 0);
    for (Utterance& utterance : manifest_.utterances) {
      if (can_measure(utterance)) {
        pool.submit([this, &utterance] { return try_measure(utterance); });
        pool.drain(count, /*keep=*/256);
      }
    }
    pool.drain(count);
    manifest_.reject_if("unreadable", can_measure);
  }

  /// Sets the utterance's length, or else says why that cannot be read.
  std::string try_measure(Utterance& utterance) const {
    try {
      utterance.source_len = frames_in(options_.seconds_of(utterance.audio_path()) - utterance.start);
      return "";
    } catch (const InputError& error) {
      return concat(utterance.where(), ": ", error.what());
    }
  }

  /// Hashes and compares places in the list by their keys, which are then not stored twice.
  struct ByKey {
    const Manifest* manifest;
    std::size_t operator()(std::size_t place) const { return std::hash<std::string>()((*manifest)[place].key); }
    bool operator()(std::size_t a, std::size_t b) const { return (*manifest)[a].key == (*manifest)[b].key; }
  };

  const ManifestOptions& options_;
  const IndexSink* index_;
  std::optional<ProgressTask> reading_;
  std::shared_ptr<const std::string> last_file_;
  std::string last_top_;
  bool has_two_tops_ = false;
  SplitCheck splits_;
  Manifest manifest_;
  std::unordered_set<std::size_t, ByKey, ByKey> places_{0, ByKey{&manifest_}, ByKey{&manifest_}};
};

}  // namespace etude::detail
