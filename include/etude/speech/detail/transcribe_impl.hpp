// The definitions for etude/speech/transcribe.hpp.
#pragma once

#include <algorithm>
#include <numeric>
#include <utility>

#include "etude/kernels/detail/cpu/dispatch.hpp"
#include "etude/speech/detail/feature_cache.hpp"
#include "etude/speech/detail/unspaced_scripts.hpp"
#include "etude/speech/transcribe.hpp"

namespace etude {

namespace detail {

inline void append_text(std::string& text, const std::string& next) {
  if (!text.empty() && !next.empty()) {
    std::size_t last = text.size() - 1;
    while (last > 0 && (static_cast<unsigned char>(text[last]) & 0xc0U) == 0x80U) {
      --last;
    }
    text += is_unspaced(std::string_view(text).substr(last)) && is_unspaced(next) ? "" : " ";
  }
  text += next;
}

/// Collects windows until there are enough to sort into batches, and hands on each utterance's transcript in order.
class WindowPool {
 public:
  WindowPool(const WindowedModel& model, const TranscriptCallback& on_transcript)
      : model_(model), on_transcript_(on_transcript) {
    require_option(model.frontend && model.decode, "the model's frontend or decode", "empty", "set");
  }

  /// `next` gives the recording's windows, as `AudioWindows::next` does.
  template <class Next>
  void add_audio(std::size_t utterance, const AudioWindows& recording, const Next& next) {
    while (std::optional<std::vector<float>> samples = next()) {
      const auto is_sound = [](float sample) { return std::abs(sample) > 1e-4F; };
      // Whisper would pad an empty recording, and hear words in the padding.
      if (recording.is_long() ? std::ranges::any_of(*samples, is_sound) : !samples->empty()) {
        const std::int64_t values = model_.frontend->num_frames(std::ssize(*samples)) * model_.frontend->output_size();
        const std::size_t size = samples->size() + values;
        add({.utterance = utterance}, std::move(*samples), size);
      }
    }
  }

  void add_features(std::size_t utterance, const at::Tensor& features) {
    for (const at::Tensor& window : feature_windows(features, *model_.frontend, model_.windows)) {
      add({utterance, window}, {}, window.numel());
    }
  }

  /// Decodes the pool. The utterances before `complete` have no further windows.
  void flush(std::size_t complete) {
    kernels::parallel_for(std::ssize(windows_), at::internal::GRAIN_SIZE, [&](std::int64_t i) {
      if (Rng rng(0); !windows_[i].features.defined()) {
        windows_[i].features = model_.frontend->forward(std::move(samples_[i]), rng);
      }
    });
    const std::vector<Transcript> transcripts = decode();
    for (std::size_t i = 0; i < windows_.size(); ++i) {
      hand_on(windows_[i].utterance);
      open_.append(transcripts[i]);
    }
    hand_on(complete);
    windows_.clear();
    samples_.clear();
    values_ = 0;
  }

 private:
  static constexpr std::size_t kMostValues = 12U << 20U;
  static constexpr std::size_t kMostWindows = 256;

  void add(SpeechWindow window, std::vector<float> samples, std::size_t values) {
    windows_.push_back(std::move(window));
    samples_.push_back(std::move(samples));
    values_ += values;
    if (values_ >= kMostValues || windows_.size() >= kMostWindows) {
      flush(windows_.back().utterance);
    }
  }

  std::vector<Transcript> decode() const {
    std::vector<std::size_t> order(windows_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](std::size_t i) { return windows_[i].features.size(0); });
    std::vector<SpeechWindow> sorted(order.size());
    std::ranges::transform(order, sorted.begin(), [&](std::size_t i) { return windows_[i]; });
    std::vector<Transcript> found = sorted.empty() ? std::vector<Transcript>{} : model_.decode(sorted);
    require_option(found.size() == sorted.size(), "the number of transcripts from decode", found.size(),
                   "the number of windows");
    std::vector<Transcript> transcripts(order.size());
    for (std::size_t i = 0; i < order.size(); ++i) {
      transcripts[order[i]] = std::move(found[i]);
    }
    return transcripts;
  }

  void hand_on(std::size_t complete) {
    for (; handed_on_ < complete; ++handed_on_) {
      on_transcript_(handed_on_, std::exchange(open_, {.windows = 0}));
    }
  }

  const WindowedModel& model_;
  const TranscriptCallback& on_transcript_;
  std::vector<SpeechWindow> windows_;
  /// The samples of each window that has no features yet.
  std::vector<std::vector<float>> samples_;
  std::size_t values_ = 0;
  /// The number of utterances that are done, and what there is of the next.
  std::size_t handed_on_ = 0;
  Transcript open_{.windows = 0};
};

}  // namespace detail

inline void Transcript::append(const Transcript& next) {
  detail::append_text(text, next.text);
  detail::append_text(plain, next.plain);
  windows += next.windows;
}

inline void transcribe(const WindowedModel& model, std::span<const Utterance> utterances,
                       const TranscriptCallback& on_transcript) {
  detail::WindowPool pool(model, on_transcript);
  for (std::size_t i = 0; i < utterances.size(); ++i) {
    const Utterance& utterance = utterances[i];
    if (utterance.kind != SourceKind::audio) {
      pool.add_features(
          i, detail::naming_line(utterance, [&] { return model.frontend->from_features(read_features(utterance)); }));
      continue;
    }
    AudioWindows recording = detail::naming_line(
        utterance, [&] { return AudioWindows(utterance, model.frontend->sample_rate(), model.windows); });
    pool.add_audio(i, recording, [&] { return detail::naming_line(utterance, [&] { return recording.next(); }); });
  }
  pool.flush(utterances.size());
}

inline Transcript transcribe(const WindowedModel& model, std::span<const float> samples) {
  if (!std::ranges::all_of(samples, [](float sample) { return std::isfinite(sample); })) {
    throw InputError("the recording has samples that are not finite: give samples in [-1, 1]");
  }
  Transcript transcript;
  const TranscriptCallback keep = [&](std::size_t /*utterance*/, Transcript found) { transcript = std::move(found); };
  detail::WindowPool pool(model, keep);
  const auto next_block = [&samples] {
    const std::span<const float> block = samples.first(std::min<std::size_t>(samples.size(), 1U << 18U));
    samples = samples.subspan(block.size());
    return std::vector<float>(block.begin(), block.end());
  };
  AudioWindows recording(next_block, model.frontend->sample_rate(), model.windows);
  pool.add_audio(0, recording, [&] { return recording.next(); });
  pool.flush(1);
  return transcript;
}

}  // namespace etude
