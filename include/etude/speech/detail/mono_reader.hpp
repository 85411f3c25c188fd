// Reads an utterance's samples as one channel, whole or block by block, and refuses a damaged recording.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>
#include <utility>
#include <vector>

#include "etude/data/resample.hpp"
#include "etude/speech/detail/sound_file.hpp"

namespace etude::detail {

inline constexpr const char* kMp3Advice =
    "an MP3 file does not give its length if it was joined from several, or has a varying bit rate and no Xing frame: "
    "convert it to FLAC, with `ffmpeg -i IN OUT.flac`";

/// The first of an utterance's samples in a recording of `frames`, and how many there are.
inline std::pair<sf_count_t, sf_count_t> range_of(const Utterance& utterance, const SoundFile& sound,
                                                  sf_count_t frames) {
  constexpr double overshoot = 0.5;  // as Kaldi allows
  constexpr double rounding = 0.1;
  const int rate = sound.info().samplerate;
  if (utterance.channel >= sound.info().channels) {
    sound.refuse(concat("it has no channel ", utterance.channel.value_or(0), "; correct the manifest"));
  }
  const double seconds = static_cast<double>(frames) / rate;
  const bool to_end = !utterance.duration || (utterance.rounded_duration && *utterance.duration > seconds - rounding);
  const double duration = utterance.duration && !to_end ? *utterance.duration : 0;
  if (utterance.start > seconds || utterance.start + duration > seconds + overshoot) {
    sound.refuse(concat("it ends at ", seconds, " s, before the utterance does; correct the manifest",
                        sound.is_mp3() ? concat(". If that is right, note that ", kMp3Advice) : ""));
  }
  const sf_count_t first = std::llround(utterance.start * rate);
  return {first, to_end ? frames - first : std::min<sf_count_t>(frames - first, std::llround(duration * rate))};
}

/// Gives one channel, or the mean of all, at the recording's own rate.
class MonoReader {
 public:
  explicit MonoReader(const Utterance& utterance)
      : utterance_(with_audio(utterance)), sound_(utterance, utterance.is_read_whole({})) {
    if (sound_.is_cut_short()) {
      sound_.refuse(kCutShort);
    }
    std::tie(first_, count_) = range_of(utterance, sound_, sound_.info().frames);
    if (first_ > 0 && !sound_.skip_to(first_)) {
      sound_.refuse(kCutShort);
    }
  }

  int rate() const { return sound_.info().samplerate; }
  ResampleOptions filter() const { return utterance_.reader_version > 1 ? kTorchaudioFilter : ResampleOptions{}; }
  bool is_over() const { return is_over_; }

  /// Up to `most` further samples; fewer only at the end. Some faults show only there.
  std::vector<float> read(sf_count_t most) {
    const sf_count_t wanted = std::min(most, count_ - given_);
    std::vector<float> mono = read_mono(wanted);
    given_ += std::ssize(mono);
    is_over_ = std::ssize(mono) < wanted || given_ == count_;
    if (is_over_) {
      require_sound_kept();
      require_whole();
    }
    if (!std::ranges::all_of(mono, [](float sample) { return std::isfinite(sample); })) {
      sound_.refuse("it has samples that are not finite; replace it, or take it out of the manifest");
    }
    return mono;
  }

 private:
  static constexpr const char* kCutShort =
      "it ends before its header says; copy it again, or take it out of the manifest";

  static Utterance with_audio(const Utterance& utterance) {
    if (utterance.kind != SourceKind::audio) {
      throw InputError(utterance.where() + " has features, and no audio: read it with read_features");
    }
    return utterance;
  }

  static double add_square(double sum, double sample) { return sum + (sample * sample); }

  /// A header may claim any count, so memory is taken as the frames arrive.
  std::vector<float> read_mono(sf_count_t count) {
    const std::optional<int> channel = utterance_.channel;
    constexpr sf_count_t block_frames = 4096;
    const int channels = sound_.info().channels;
    std::vector<float> block(block_frames * channels);
    std::vector<float> mono;
    mono.reserve(std::clamp<sf_count_t>(count, 0, 1U << 20U));
    while (const sf_count_t frames =
               sound_.read_frames(block.data(), std::min(block_frames, count - std::ssize(mono)))) {
      if (channels == 1) {
        mono.insert(mono.end(), block.begin(), block.begin() + frames);
        continue;
      }
      energy_ = std::accumulate(block.begin(), block.begin() + (frames * channels), energy_, add_square);
      for (auto frame = block.begin(); frame != block.begin() + (frames * channels); frame += channels) {
        mono.push_back(channel ? frame[*channel]
                               : std::accumulate(frame, frame + channels, 0.0F) / static_cast<float>(channels));
        kept_ = add_square(kept_, mono.back());
      }
    }
    return mono;
  }

  /// Refuses a recording whose sound is lost when its channels become one.
  void require_sound_kept() const {
    const double channels = sound_.info().channels;
    if (channels == 1 || utterance_.reader_version <= 1) {
      return;
    }
    constexpr const char* fix = "; keep one channel, as with `ffmpeg -i IN -af 'pan=mono|c0=c1' OUT.flac`";
    // The mean of channels that have nothing in common keeps energy / channels^2.
    if (!utterance_.channel && kept_ < 0.02 * energy_ / (channels * channels)) {
      sound_.refuse(concat("its channels cancel each other, so their mean is next to silent", fix));
    }
    if (utterance_.channel == 0 && kept_ == 0 && energy_ > 0 && !utterance_.target.empty()) {
      sound_.refuse(concat("its channel 0, which is the one that is read, is silent, and another is not", fix));
    }
  }

  void require_whole() const {
    sound_.require_working_storage();
    if (given_ < count_ && sound_.knows_length()) {
      sound_.refuse(kCutShort);
    }
    if (!sound_.knows_length()) {  // the length is known now
      range_of(utterance_, sound_, first_ + given_);
    }
    const bool at_end = first_ + count_ == sound_.info().frames || (utterance_.reader_version > 1 && given_ < count_);
    if (at_end && sound_.has_unread_sound(first_ + given_)) {
      sound_.refuse(sound_.is_mp3()
                        ? kMp3Advice
                        : "it has several streams in a row, and only the first can be read: convert it to FLAC");
    }
  }

  Utterance utterance_;
  SoundFile sound_;
  /// The utterance's place in the recording, and how many of its samples have been given.
  sf_count_t first_ = 0;
  sf_count_t count_ = 0;
  sf_count_t given_ = 0;
  bool is_over_ = false;
  /// The sums of the squares of all channels' samples, and of the samples that were given.
  double energy_ = 0;
  double kept_ = 0;
};

/// Gives the samples of `read_audio`, to the bit, some seconds at a time.
class AudioBlocks {
 public:
  AudioBlocks(const Utterance& utterance, int rate) : reader_(utterance), rate_(rate) {
    require_option(rate > 0, "a sample rate", rate, "positive");
  }

  /// Empty at the end.
  std::vector<float> next() {
    const std::int64_t own_rate = reader_.rate();
    if (reader_.is_over()) {
      return {};
    }
    std::vector<float> block = reader_.read(kSeconds * own_rate);
    if (own_rate == rate_) {
      return block;
    }
    // Blocks begin on whole seconds, where the two rates' samples meet. The filter reaches less than a second.
    held_.insert(held_.end(), block.begin(), block.end());
    std::vector<float> samples = resample(held_, own_rate, rate_, reader_.filter());
    if (!reader_.is_over()) {
      samples.resize(samples.size() - rate_);
      held_.erase(held_.begin(), held_.end() - (2 * own_rate));
    }
    samples.erase(samples.begin(), samples.begin() + std::exchange(given_already_, rate_));
    return samples;
  }

 private:
  static constexpr std::int64_t kSeconds = 20;

  MonoReader reader_;
  std::int64_t rate_;
  std::vector<float> held_;
  /// How many of the held samples' outputs have been given.
  std::int64_t given_already_ = 0;
};

}  // namespace etude::detail
