// The rows of FunASR's, WeNet's and NeMo's manifests, and of Hugging Face's metadata.jsonl.
#pragma once

#include <c10/util/StringUtil.h>

#include <cstdlib>

#include "etude/data/detail/forms/json_rows.hpp"
#include "etude/data/detail/forms/lhotse.hpp"
#include "etude/data/detail/forms/published_rows.hpp"

namespace etude::detail {

inline void take_key(JsonRow& row, Utterance& utterance) {
  utterance.has_key = row.has("key");
  utterance.key = utterance.has_key ? row.text("key") : utterance.source;
}

/// The fields that every form has, under this form's names for them.
inline Utterance take_basics(JsonRow& row, const char* source, const char* target, const ManifestOptions& options) {
  Utterance utterance{.source = row.text(source), .has_target = options.require_target || row.has(target)};
  take_key(row, utterance);
  utterance.target = utterance.has_target ? row.text(target) : "";
  return utterance;
}

inline Utterance from_funasr(JsonRow& row, const ManifestOptions& options) {
  Utterance utterance = take_basics(row, "source", "target", options);
  utterance.source_len = row.count("source_len");
  utterance.target_len = row.count("target_len");
  return utterance;
}

/// A chat with one recording, whose answer is the transcript. The messages stay among the extras.
inline Utterance from_chat(JsonRow& row) {
  constexpr std::string_view opening = "<|startofspeech|>!";
  Utterance utterance{.source_len = row.count("speech_length"), .target_len = row.count("text_length")};
  std::vector<std::string> sources;
  std::vector<std::string> answers;
  for (JsonRow& message : JsonRow(row).objects("messages")) {
    const std::string content = message.text("content");
    if (message.text("role") == "assistant") {
      answers.push_back(content);
    }
    for (std::size_t at = content.find(opening); at != std::string::npos; at = content.find(opening, at)) {
      at += opening.size();
      sources.push_back(content.substr(at, content.find("<|", at) - at));
    }
  }
  if (sources.size() != 1 || answers.size() != 1) {
    row.fail(concat("the chat has ", sources.size(), " recordings and ", answers.size(),
                    " answers: split it into one of each"));
  }
  utterance.source = sources.front();
  utterance.target = answers.front();
  take_key(row, utterance);
  return utterance;
}

inline Utterance from_wenet(JsonRow& row, const ManifestOptions& options) {
  Utterance utterance = take_basics(row, "wav", "txt", options);
  if (options.reader_version > 1) {
    utterance.channel = 0;
  }
  utterance.start = row.number("start").value_or(0);
  if (const std::optional<double> end = row.number("end")) {
    utterance.duration = *end - utterance.start;
  }
  return utterance;
}

inline const char* nemo_audio_field(const JsonRow& row) {
  return row.has("audio_filepath") ? "audio_filepath" : "audio_filename";
}

/// Whether the row is NeMo's, and has a `_skipme` that Python takes for true. The field often holds the reason.
inline bool is_skipped(JsonRow& row, const ManifestBuilder& manifest) {
  if (!row.has("_skipme") || !row.has(nemo_audio_field(row)) || !manifest.has_current_rules()) {
    return false;
  }
  const nlohmann::json& mark = row.rest().at("_skipme");
  return mark != false && mark != 0 && mark != nlohmann::json("") && !mark.empty();
}

/// NeMo reads `duration` seconds from `offset`, and has other names for the audio and the transcript.
inline Utterance from_nemo(JsonRow& row, const ManifestBuilder& manifest) {
  const ManifestOptions& options = manifest.options();
  if (!row.has("text") && row.has("text_filepath")) {
    const Utterance place = row.complete({.source = row.text("text_filepath")});
    try {
      const std::filesystem::path path = place.audio_path();
      if (const IndexSink* index = manifest.index()) {
        index->watch_separate(path);
      }
      row.rest()["text"] = c10::Join("", read_lines(path));
    } catch (const InputError& error) {
      row.fail(error.what());
    }
  }
  Utterance utterance = take_basics(
      row, nemo_audio_field(row), row.has("text") || !row.has("normalized_text") ? "text" : "normalized_text", options);
  if (const char* home = std::getenv("HOME"); home != nullptr && utterance.source.starts_with("~/")) {
    utterance.source.replace(0, 1, home);
  }
  const std::optional<double> duration = row.number("duration");
  const std::optional<double> offset = row.number("offset");
  utterance.start = offset.value_or(0);
  utterance.duration = duration > 0 ? duration : std::nullopt;
  utterance.rounded_duration = !offset;
  utterance.beside_manifest_first = true;
  if (offset && !utterance.has_key) {
    utterance.key += "@" + nlohmann::json(*offset).dump();
  }
  return utterance;
}

/// A metadata.jsonl may have any further field, such as "source" for where a recording was found.
inline bool is_audio_folder_row(JsonRow& row) {
  if (row.has(nemo_audio_field(row))) {
    return false;
  }
  const bool has_other_form = row.has("source") || row.has("wav") || row.has("messages");
  const bool may_have_any =
      std::string_view(row.file()).ends_with("metadata.jsonl") && !row.has("target") && !row.has("txt");
  return (!has_other_form || may_have_any) && !file_name_columns(row.rest()).empty();
}

/// The form is told by the field that names the audio.
inline void add_row(JsonRow row, ManifestBuilder& manifest, LhotseReader& cuts) {
  const ManifestOptions& options = manifest.options();
  Utterance utterance;
  if (row.has("supervisions") || row.has("tracks")) {
    cuts.add(row);
    return;
  }
  if (is_audio_folder_row(row)) {
    add_published(row, take_file_name(row, folder_of_table(row.file())), manifest);
    return;
  }
  if (is_skipped(row, manifest)) {
    manifest.reject({row.text(row.has("key") ? "key" : nemo_audio_field(row)), "marked with _skipme"});
    return;
  }
  if (row.has(nemo_audio_field(row))) {
    utterance = from_nemo(row, manifest);
  } else if (row.has("wav")) {
    utterance = from_wenet(row, options);
  } else if (row.has("source")) {
    utterance = from_funasr(row, options);
  } else if (row.has("messages")) {
    utterance = from_chat(row);
  } else if (row.has("sources") || row.has("recording_id")) {
    row.fail("these are Lhotse's recordings or supervisions: join them with `lhotse cut simple`, and name the cuts");
  } else {
    row.fail(concat(R"(no "source", "wav", "audio_filepath" or "file_name" field: )", JsonRow::kForm));
  }
  if (utterance.duration && *utterance.duration <= 0) {
    row.fail("the utterance does not end after it starts: correct its times");
  }
  manifest.add(row.complete(std::move(utterance)));
}

}  // namespace etude::detail
