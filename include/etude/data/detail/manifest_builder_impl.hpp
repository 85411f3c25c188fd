// The definitions for etude/data/manifest_builder.hpp.
#pragma once

#include <cmath>
#include <functional>
#include <unordered_set>

#include "etude/core/detail/utf8.hpp"
#include "etude/data/detail/ordered_pool.hpp"
#include "etude/data/manifest_builder.hpp"

namespace etude::detail {

ETUDE_INLINE std::int64_t frames_in(double seconds) {
  return std::max<std::int64_t>(1, std::llround(std::floor((seconds * 100) + 1e-4)));
}

ETUDE_INLINE std::int64_t count_tokens(std::string_view text) {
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

ETUDE_INLINE void ManifestBuilder::check_source(const std::string& source,
                                                const std::function<std::string()>& where) const {
  if (const std::string_view why = why_no_file(source); options_.require_files && !why.empty()) {
    throw InputError(concat(where(), ": the audio's path ", why));
  }
  if (options_.require_files && index_ == nullptr && is_in_kaldi_archive(source)) {
    throw NeedsIndex(where() + ": the source is a place in a Kaldi archive");
  }
}

ETUDE_INLINE void ManifestBuilder::reject(Reject reject) {
  if (index_ != nullptr) {
    index_->reject(std::move(reject));
  } else {
    manifest_.rejects.push_back(std::move(reject));
  }
}

ETUDE_INLINE LineReader::OnProgress ManifestBuilder::on_progress() {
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

ETUDE_INLINE void ManifestBuilder::add(Utterance utterance) {
  check_source(utterance.source, [&] { return utterance.where(); });
  if (utterance.source_len == 0 && utterance.duration) {
    utterance.source_len = frames_in(*utterance.duration);
  }
  if (utterance.target_len == 0) {
    utterance.target_len = count_tokens(utterance.target);
  }
  ++size_;
  if (index_ != nullptr) {
    index_->add(std::move(utterance));
    return;
  }
  manifest_.utterances.push_back(std::move(utterance));
  if (const auto [other, fresh] = places_.insert(size() - 1); !fresh) {
    tell_apart(*other);
  }
}

/// The last utterance has the key of `other`. A default key is made longer, until it says how their audio differs.
ETUDE_INLINE void ManifestBuilder::tell_apart(std::size_t other) {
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
    const auto [place, fresh] = places_.insert(size() - 1);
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

ETUDE_INLINE Manifest ManifestBuilder::finish() {
  reading_.reset();
  places_.clear();
  if (options_.seconds_of) {
    measure();
  }
  return std::move(manifest_);
}

/// Headers are read on several threads, since a network disk answers each slowly.
ETUDE_INLINE void ManifestBuilder::measure() {
  const auto can_measure = [](const Utterance& u) {
    return u.source_len == 0 && why_no_file(u.source).empty() && !is_in_kaldi_archive(u.source);
  };
  std::vector<Utterance*> unknown;
  for (Utterance& utterance : manifest_.utterances) {
    if (can_measure(utterance)) {
      unknown.push_back(&utterance);
    }
  }
  std::int64_t failures = 0;
  {
    const auto measure_one = [&](std::size_t i) -> std::string {
      try {
        unknown[i]->source_len = frames_in(options_.seconds_of(unknown[i]->audio_path()) - unknown[i]->start);
        return "";
      } catch (const InputError& error) {
        return concat(unknown[i]->where(), ": ", error.what());
      }
    };
    OrderedPool<std::string> pool(unknown.size(), measure_one, unknown.size() > 1000 ? 8 : 0, 256);
    ProgressTask task(options_.on_progress, "measuring the recordings");
    while (const std::optional<std::string> failure = pool.next()) {
      task.advance(1, std::ssize(unknown));
      if (!failure->empty() && ++failures > options_.max_unreadable) {
        throw InputError(*failure);
      }
    }
  }
  if (failures > 0) {
    manifest_.reject_if("unreadable", can_measure);
  }
}

}  // namespace etude::detail
