// The rows of FunASR's, WeNet's and NeMo's manifests, and Lhotse's cuts.
#pragma once

#include "etude/detail/data/json_rows.hpp"

namespace etude::detail {

/// The fields that every form has, under this form's names for them.
inline Utterance take_basics(JsonRow& row, const char* source, const char* target, const ManifestOptions& options) {
  Utterance utterance{.source = row.text(source), .has_target = options.require_target || row.has(target)};
  utterance.key = row.has("key") ? row.text("key") : utterance.source;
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
  utterance.key = row.has("key") ? row.text("key") : utterance.source;
  return utterance;
}

inline Utterance from_wenet(JsonRow& row, const ManifestOptions& options) {
  Utterance utterance = take_basics(row, "wav", "txt", options);
  utterance.start = row.number("start").value_or(0);
  if (const std::optional<double> end = row.number("end")) {
    utterance.duration = *end - utterance.start;
  }
  return utterance;
}

/// Without an offset, NeMo's duration only describes the recording.
inline Utterance from_nemo(JsonRow& row, const ManifestOptions& options) {
  const bool named = row.has("key");
  Utterance utterance = take_basics(row, "audio_filepath", "text", options);
  const std::optional<double> duration = row.number("duration");
  utterance.source_len = duration > 0 ? frames_in(*duration) : 0;
  if (const std::optional<double> offset = row.number("offset")) {
    utterance.start = *offset;
    utterance.duration = duration > 0 ? duration : std::nullopt;
    utterance.key += named ? "" : "@" + nlohmann::json(*offset).dump();
  }
  return utterance;
}

/// The file of a cut's recording that has its channel.
inline Utterance audio_of_cut(JsonRow& cut) {
  if (const std::string type = cut.has("type") ? cut.text("type") : "MonoCut"; type != "MonoCut" && type != "Cut") {
    cut.fail("etude reads only MonoCuts, not a " + type + ": write the audio out with CutSet.save_audios");
  }
  if (!cut.has("recording")) {
    cut.fail(
        "the cut has no recording, and etude does not read Lhotse's features: use cuts that keep their recordings");
  }
  JsonRow recording = cut.object("recording");
  for (JsonRow& transform : recording.has("transforms") ? recording.objects("transforms") : std::vector<JsonRow>{}) {
    if (const std::string name = transform.text("name"); name != "Resample") {
      cut.fail("the cut's audio has the transform " + name + ", which etude does not apply: use the plain cuts, with " +
               "speed perturbation in the config, or write the audio out with CutSet.save_audios");
    }
  }
  const std::int64_t channel = cut.count("channel");
  for (JsonRow& source : recording.objects("sources")) {
    const nlohmann::json channels = source.require("channels");
    const auto found = std::find_if(channels.begin(), channels.end(), [&](const nlohmann::json& one) {
      return one == channel || one == std::to_string(channel);
    });
    if (found == channels.end()) {
      continue;
    }
    const std::string type = source.text("type");
    if (type != "file" && type != "url" && type != "command") {
      cut.fail("the cut's audio is of the type '" + type + "', not in a file: write it out with CutSet.save_audios");
    }
    return {.source = source.text("source") + (type == "command" ? " |" : ""),
            .start = cut.number("start").value_or(0),
            .channel = channels.size() > 1 ? std::optional<int>(found - channels.begin()) : std::nullopt};
  }
  cut.fail(concat("no source of the cut's recording has its channel, ", channel, ": make the cuts again"));
}

/// Each supervision is an utterance.
inline void add_cut(JsonRow& cut, ManifestBuilder& manifest) {
  constexpr double slack = 0.01;
  const Utterance audio = audio_of_cut(cut);
  const std::string id = cut.text("id");
  const std::optional<double> length = cut.number("duration");
  std::vector<JsonRow> parts = cut.objects("supervisions");
  if (parts.empty() && manifest.options().require_target) {
    cut.fail("the cut '" + id + "' has no supervision, and so no transcript: filter such cuts out");
  }
  cut.take("features");
  if (parts.empty()) {
    manifest.add(cut.complete({.key = id,
                               .source = audio.source,
                               .has_target = false,
                               .start = audio.start,
                               .duration = length,
                               .channel = audio.channel}));
  }
  for (JsonRow& part : parts) {
    const bool early = part.has("start") && part.rest()["start"].is_number() && part.rest()["start"].get<double>() < 0;
    const double start = early ? 0 : part.number("start").value_or(0);
    Utterance utterance = audio;
    utterance.duration = part.number("duration");
    if (early || !utterance.duration || (length && start + *utterance.duration > *length + slack)) {
      cut.fail("a supervision of '" + id + "' does not lie within the cut: use CutSet.trim_to_supervisions");
    }
    utterance.key = parts.size() > 1 ? concat(id, "/", part.text("id")) : id;
    utterance.start += start;
    utterance.has_target = manifest.options().require_target || part.has("text");
    utterance.target = utterance.has_target ? part.text("text") : "";
    for (const char* known : {"id", "recording_id", "channel"}) {
      part.take(known);
    }
    for (const auto& item : cut.rest().items()) {
      part.rest()[(part.rest().contains(item.key()) ? "cut_" : "") + item.key()] = item.value();
    }
    manifest.add(part.complete(std::move(utterance)));
  }
}

/// The form is told by the field that names the audio.
inline void add_row(JsonRow row, ManifestBuilder& manifest) {
  const ManifestOptions& options = manifest.options();
  Utterance utterance;
  if (row.has("supervisions") || row.has("tracks")) {
    add_cut(row, manifest);
    return;
  }
  if (row.has("audio_filepath")) {
    utterance = from_nemo(row, options);
  } else if (row.has("wav")) {
    utterance = from_wenet(row, options);
  } else if (row.has("source")) {
    utterance = from_funasr(row, options);
  } else if (row.has("messages")) {
    utterance = from_chat(row);
  } else if (row.has("sources") || row.has("recording_id")) {
    row.fail("these are Lhotse's recordings or supervisions: join them with `lhotse cut simple`, and name the cuts");
  } else {
    row.fail(concat(R"(no "source", "wav" or "audio_filepath" field: )", JsonRow::kForm));
  }
  if (utterance.duration && *utterance.duration <= 0) {
    row.fail("the utterance does not end after it starts: correct its times");
  }
  manifest.add(row.complete(std::move(utterance)));
}

}  // namespace etude::detail
