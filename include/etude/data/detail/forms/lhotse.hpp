// Lhotse's cuts.
#pragma once

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "etude/data/detail/forms/json_rows.hpp"
#include "etude/data/detail/forms/lhotse_features.hpp"

namespace etude::detail {

/// Makes one utterance of each supervision. Where speakers overlap, Lhotse lists a supervision in every cut that it
/// touches, with times that may lie outside that cut.
class LhotseReader {
 public:
  explicit LhotseReader(ManifestBuilder& manifest) : manifest_(manifest) {}

  void add(JsonRow& row) {
    const Cut cut = take_cut(row);
    std::vector<JsonRow> parts = row.objects("supervisions");
    if (parts.empty() && manifest_.options().require_target) {
      row.fail("the cut '" + cut.id + "' has no supervision, and so no transcript: filter such cuts out");
    }
    if (parts.empty()) {
      Utterance whole = audio_of(row, cut, cut.channels);
      whole.key = cut.id;
      whole.has_target = false;
      whole.start = cut.start;
      whole.duration = cut.duration;
      add_to_manifest(row.complete(std::move(whole)), cut);
    }
    std::vector<Span> spans;
    spans.reserve(parts.size());
    for (JsonRow& part : parts) {
      spans.push_back(take_span(part, cut));
    }
    const std::int64_t filling = std::ranges::count_if(spans, &Span::fills_cut);
    const std::int64_t equals = filling > 0 ? filling : most_with_one_span(spans);
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const Span& span = spans[i];
      const std::string id = parts[i].has("id") ? parts[i].text("id") : "";
      Utterance utterance = utterance_of(parts[i], row, cut, span);
      utterance.key = parts.size() > 1 ? concat(cut.id, "/", id) : cut.id;
      const std::string name = concat(id, "\n", utterance.target, "\n", c10::Join(",", cut.channels));
      // In a cut that was trimmed to another supervision, this one has a cut of its own, or has been filtered out.
      if (!span.in_cut && (filling > 0 || !span.in_recording)) {
        unused_supervisions_.try_emplace(name, std::move(utterance.key));
        continue;
      }
      take(std::move(utterance), name + repeat_marks(cut.id), cut, filling > 0 && parts.size() > 1, equals);
      names_.insert(hash(name));
    }
  }

  /// Call it after the last cut.
  void reject_unused_supervisions() {
    for (const auto& [name, key] : unused_supervisions_) {
      if (!names_.contains(hash(name))) {
        manifest_.reject({key, "a supervision that no cut holds whole"});
      }
    }
  }

 private:
  using Channels = std::vector<std::int64_t>;

  struct Source {
    std::string path;
    Channels channels;
    std::uint64_t bytes = 0;
  };

  struct Cut {
    std::string id{};
    double start = 0;
    std::optional<double> duration{};
    Channels channels{};
    std::optional<double> recording_duration{};
    std::vector<Source> sources{};
    /// If they are to be used in the recording's place.
    std::optional<CutFeatures> features{};
  };

  /// A supervision's place in the recording.
  struct Span {
    double start;
    double duration;
    bool in_cut;
    bool fills_cut;
    bool in_recording;
  };

  /// Where a supervision was first seen, as hashes, and how often it has been seen there.
  struct Taken {
    std::size_t place;
    std::size_t cut;
    bool trimmed;
    std::int64_t count = 0;
  };

  static constexpr double kSlack = 0.01;

  static std::size_t hash(const std::string& text) { return std::hash<std::string>()(text); }

  /// Lhotse rounds times, so they are compared in steps of 0.1 s, whose borders are at no round number.
  static std::int64_t rounded(double seconds) { return std::llround((10 * seconds) + 0.0137); }

  static std::int64_t most_with_one_span(const std::vector<Span>& spans) {
    std::map<std::pair<double, double>, std::int64_t> counts;
    std::int64_t most = 1;
    for (const Span& span : spans) {
      most = std::max(most, ++counts[{span.start, span.duration}]);
    }
    return most;
  }

  /// What `CutSet.repeat` has added to a cut's id.
  static std::string repeat_marks(const std::string& id) {
    const std::string mark = "_repeat";
    std::string marks;
    for (std::size_t at = id.find(mark); at != std::string::npos; at = id.find(mark, at + 1)) {
      marks += id.substr(at, id.find_first_not_of("0123456789", at + mark.size()) - at);
    }
    return marks;
  }

  /// Adds a supervision, unless another cut has had it. The same cut again is a repeat that its owner wants; but when
  /// `equals` supervisions have one span, trimming makes that many cuts of it. Cuts that were `trimmed` may each have
  /// had their audio written to a file of its own, so there the name alone identifies a supervision.
  void take(Utterance utterance, const std::string& name, const Cut& cut, bool trimmed, std::int64_t equals) {
    const std::string place = concat("\n", utterance.source, "@", rounded(utterance.start));
    const Taken now{hash(place), hash(concat(rounded(cut.start), "+", rounded(cut.duration.value_or(0)))), trimmed};
    Taken* first = &taken_.try_emplace(hash(name), now).first->second;
    if (first->place != now.place && !trimmed && !first->trimmed) {
      first = &taken_.try_emplace(hash(name + place), now).first->second;  // another recording's, with the same id
    }
    if (first->place != now.place) {
      manifest_.reject({utterance.key, "a supervision that an earlier cut has too"});
    } else if (first->cut == now.cut && first->count++ % equals == 0) {
      add_to_manifest(std::move(utterance), cut);
    }
  }

  void add_to_manifest(Utterance utterance, const Cut& cut) {
    if (cut.features) {
      cut.features->select_rows(utterance);
    }
    manifest_.add(std::move(utterance));
  }

  /// A number, or a list of them.
  static Channels take_channels(JsonRow& row, const char* name) {
    nlohmann::json given = row.take(name);
    Channels channels;
    for (nlohmann::json& one : given) {
      row.rest()[name] = std::move(one);
      channels.push_back(row.count(name));
    }
    return channels.empty() ? Channels{0} : channels;
  }

  /// Shar sets a cut's start to 0, which is wrong for a recording that it has not written out too.
  static bool has_only_features_in_shar(JsonRow& row) {
    const auto is_shar = [&](const char* place) {
      const nlohmann::json::json_pointer pointer(place);
      return row.rest().contains(pointer) && row.rest().at(pointer) == "shar";
    };
    return is_shar("/features/storage_type") && !is_shar("/recording/sources/0/type");
  }

  Cut take_cut(JsonRow& row) {
    const std::string type = row.has("type") ? row.text("type") : "MonoCut";
    if (type != "MonoCut" && type != "MultiCut" && type != "Cut") {
      row.fail("etude reads only MonoCuts and MultiCuts, not a " + type +
               ": write the audio out with CutSet.save_audios");
    }
    const IndexSink* index = manifest_.index();
    if (!row.has("recording") && !row.has("features")) {
      row.fail("the cut has no recording and no features: use cuts that keep one of them");
    }
    if (!row.has("recording") && index == nullptr) {
      throw NeedsIndex(row.where() + ": the cut has no recording, but features");
    }
    Cut cut{.id = row.text("id"),
            .start = row.number("start").value_or(0),
            .duration = row.number("duration"),
            .channels = take_channels(row, "channel")};
    if (index != nullptr && row.has("features") &&
        (!row.has("recording") || index->options->use_features || has_only_features_in_shar(row))) {
      cut.features = stores_.take(row, cut.id, *index);
      cut.recording_duration = cut.features->start + cut.features->duration;
      row.take("recording");
    } else {
      row.take("features");
      take_recording(row.object("recording"), cut);
    }
    return cut;
  }

  void take_recording(JsonRow recording, Cut& cut) const {
    for (JsonRow& transform : recording.has("transforms") ? recording.objects("transforms") : std::vector<JsonRow>{}) {
      if (const std::string name = transform.text("name"); name != "Resample") {
        recording.fail(
            "the cut's audio has the transform " + name +
            ", which etude does not apply: use the plain cuts, with speed perturbation in the config; " +
            "train on the cuts' features, with use_features; or write the audio out with CutSet.save_audios");
      }
    }
    cut.recording_duration = recording.number("duration");
    for (JsonRow& source : recording.objects("sources")) {
      const std::string kind = source.text("type");
      if (kind == "shar" && manifest_.index() == nullptr) {
        throw NeedsIndex(source.where() + ": the cut's audio is in a shard of the type 'shar'");
      }
      if (kind == "shar") {
        cut.sources.push_back({cut.id, take_channels(source, "channels"), kInSharShard});
      } else if (kind == "file" || kind == "url" || kind == "command") {
        cut.sources.push_back(
            {source.text("source") + (kind == "command" ? " |" : ""), take_channels(source, "channels")});
      } else {
        source.fail("the cut's audio is of the type '" + kind +
                    "', not in a file: write it out with CutSet.save_audios");
      }
    }
  }

  static Span take_span(JsonRow& part, const Cut& cut) {
    const bool early = part.has("start") && part.rest()["start"].is_number() && part.rest()["start"] < 0;
    const double start = early ? part.take("start").get<double>() : part.number("start").value_or(0);
    const double duration = part.number("duration").value_or(0);
    if (duration <= 0) {
      part.fail("a supervision of '" + cut.id + "' has no duration: correct it, or filter it out");
    }
    const double end = start + duration;
    const double cut_end = cut.duration.value_or(end);
    return {.start = std::max(0.0, cut.start + start),
            .duration = duration,
            .in_cut = start >= -kSlack && end <= cut_end + kSlack,
            .fills_cut = std::abs(start) <= kSlack && std::abs(end - cut_end) <= kSlack,
            .in_recording = cut.start + start >= (cut.features ? cut.features->start : 0) - kSlack &&
                            cut.start + end <= cut.recording_duration.value_or(cut.start + end) + kSlack};
  }

  /// The file that has this one channel, or that has just these channels, which are then mixed.
  static Utterance audio_of(const JsonRow& row, const Cut& cut, const Channels& channels) {
    if (cut.features) {
      return cut.features->matrix;
    }
    for (const auto& [path, held, bytes] : cut.sources) {
      if (held == channels) {
        return {.source = path, .bytes = bytes};
      }
      if (const auto found = std::ranges::find(held, channels.front()); channels.size() == 1 && found != held.end()) {
        return {.source = path, .channel = static_cast<int>(found - held.begin()), .bytes = bytes};
      }
    }
    row.fail(channels.size() > 1
                 ? "the cut's channels are not those of one file: write the audio out with CutSet.save_audios"
                 : concat("no source of the cut's recording has its channel, ", channels[0], ": make the cuts again"));
  }

  Utterance utterance_of(JsonRow& part, JsonRow& row, const Cut& cut, const Span& span) const {
    const bool own_channels = cut.channels.size() > 1 && part.has("channel");
    Utterance utterance = audio_of(row, cut, own_channels ? take_channels(part, "channel") : cut.channels);
    utterance.start = span.start;
    utterance.duration = span.duration;
    utterance.has_target = manifest_.options().require_target || part.has("text");
    utterance.target = utterance.has_target ? part.text("text") : "";
    part.take("recording_id");
    part.take("channel");
    for (const auto& item : row.rest().items()) {
      part.rest()[(part.rest().contains(item.key()) ? "cut_" : "") + item.key()] = item.value();
    }
    return part.complete(std::move(utterance));
  }

  ManifestBuilder& manifest_;
  LhotseStores stores_;
  std::unordered_map<std::size_t, Taken> taken_;
  std::unordered_set<std::size_t> names_;  // the same without their places, which change when audio is written out
  std::map<std::string, std::string> unused_supervisions_;
};

}  // namespace etude::detail
