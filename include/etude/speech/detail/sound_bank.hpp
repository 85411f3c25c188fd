// The checked recordings of some lists of noises, or of impulse responses.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "etude/core/detail/amounts.hpp"
#include "etude/core/detail/checksum.hpp"
#include "etude/core/task_progress.hpp"
#include "etude/data/detail/ordered_pool.hpp"
#include "etude/data/sound_list.hpp"
#include "etude/speech/detail/feature_cache.hpp"

namespace etude::detail {

/// Lengths and places count samples at `rate`. Any thread may call it.
class SoundBank {
 public:
  SoundBank() = default;

  SoundBank(const std::vector<std::filesystem::path>& lists, SoundKind kind, int rate,
            const ProgressCallback& on_progress)
      : kind_(kind), rate_(rate) {
    for (const std::filesystem::path& list : lists) {
      add(list, on_progress);
    }
  }

  const std::vector<Sound>& sounds() const { return sounds_; }
  std::int64_t length(std::size_t place) const { return lengths_.at(place); }
  const std::vector<Notice>& warnings() const { return warnings_; }

  /// "12 noises (checksum ...)".
  std::string summary() const {
    return concat(count_in_words(std::ssize(sounds_), kind_ == SoundKind::rir ? "impulse response" : "noise"),
                  " (checksum ", checksum_.text(), ")");
  }

  std::size_t draw(Rng& rng) const {
    const double point = rng.uniform(0, weights_so_far_.back());
    return std::upper_bound(weights_so_far_.begin(), weights_so_far_.end() - 1, point) - weights_so_far_.begin();
  }

  std::vector<float> read(std::size_t place, std::int64_t offset, std::int64_t count) const {
    const Utterance& audio = sounds_.at(place).audio;
    return naming_line(audio, [&] { return read_part(audio, offset, count); });
  }

 private:
  /// Shorter noises are clicks, of which an utterance would need hundreds.
  static constexpr double kLeastNoiseSeconds = 0.1;
  static constexpr double kMostRirSeconds = 20;

  std::vector<float> read_part(Utterance audio, std::int64_t offset, std::int64_t count) const {
    audio.start += static_cast<double>(offset) / rate_;
    audio.duration = static_cast<double>(count) / rate_;
    audio.rounded_duration = false;
    std::vector<float> samples = read_audio(audio, rate_);
    // Two rates round differently, by about one sample of the lower rate.
    if (std::ssize(samples) < count - 1 - (rate_ / 500)) {
      throw InputError(audio.source + " is shorter than its header says, or has changed during the run: copy it again");
    }
    samples.resize(count);
    return samples;
  }

  /// Reads only as far as the first sound.
  static bool is_silent(const Utterance& audio) {
    for (MonoReader reader(audio); !reader.is_over();) {
      if (std::ranges::any_of(reader.read(1024), [](float sample) { return sample != 0; })) {
        return false;
      }
    }
    return true;
  }

  /// A recording's length; 0 if the recording is to be left out.
  std::int64_t measure(const Utterance& audio) const {
    const std::int64_t length = count_samples(audio, rate_);
    const double seconds = static_cast<double>(length) / rate_;
    if (kind_ == SoundKind::rir && seconds > kMostRirSeconds) {
      throw InputError(concat(audio.source, " lasts ", seconds, " s, and an impulse response at most ", kMostRirSeconds,
                              " s: take it out of the rir_list, or shorten it"));
    }
    if (length == 0 || (kind_ == SoundKind::noise && seconds < kLeastNoiseSeconds) || is_silent(audio)) {
      return 0;
    }
    const std::int64_t end = std::min<std::int64_t>(length, 64);
    read_part(audio, length - end, end);  // a file that was cut short fails here, and not hours into the run
    return length;
  }

  void add(const std::filesystem::path& list, const ProgressCallback& on_progress) {
    std::vector<Sound> found = read_sound_list(list, kind_);
    std::erase_if(found, [](const Sound& sound) { return sound.weight == 0; });
    std::vector<std::string> left_out;
    std::size_t done = 0;
    ProgressTask task(on_progress, "checking " + list.string(), "recordings");
    const auto take = [&](std::int64_t length) {
      task.advance(1, std::ssize(found));
      Sound& sound = found[done++];
      if (length == 0) {
        left_out.push_back(sound.audio.source);
      } else {
        keep(std::move(sound), length);
      }
    };
    // Many headers are read on several threads, since a network disk answers each read slowly.
    OrderedPool<std::int64_t> pool(found.size() > 1000 ? 8 : 0);
    for (const Sound& sound : found) {
      pool.submit([this, &sound] { return naming_line(sound.audio, [&] { return measure(sound.audio); }); });
      pool.drain(take, /*keep=*/256);
    }
    pool.drain(take);
    const std::string why = kind_ == SoundKind::rir ? "silent" : concat("silent or under ", kLeastNoiseSeconds, " s");
    if (left_out.size() == found.size()) {
      throw InputError(concat("all recordings in ", list.string(), " are ", why, ": name other recordings"));
    }
    if (!left_out.empty()) {
      warnings_.push_back({.kind = NoticeKind::warning,
                           .message = concat(list.string(), ": left out as ", why, ": ", list_of(left_out, 5))});
    }
  }

  void keep(Sound sound, std::int64_t length) {
    checksum_.add(concat(std::filesystem::path(sound.audio.source).filename().string(), " ",
                         std::llround(sound.audio.start * rate_), " ", length, " ", sound.audio.channel.value_or(0),
                         " ", sound.weight, " ", sound.foreground, "\n"));
    weights_so_far_.push_back((weights_so_far_.empty() ? 0 : weights_so_far_.back()) + sound.weight);
    lengths_.push_back(length);
    sounds_.push_back(std::move(sound));
  }

  SoundKind kind_ = SoundKind::noise;
  int rate_ = 0;
  std::vector<Sound> sounds_;
  std::vector<std::int64_t> lengths_;
  std::vector<double> weights_so_far_;
  Checksum checksum_;
  std::vector<Notice> warnings_;
};

}  // namespace etude::detail
