// Takes any number of recordings, of any length, through a model in bounded memory. It needs libsndfile.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "etude/speech/windows.hpp"

namespace etude {

/// What a model has heard in a recording, or in a window.
struct Transcript {
  /// The text as the model's toolkit writes it.
  std::string text{};
  /// The text as the tokenizer spells it, to score. FunASR writes "ABC" for the three words "a b c".
  std::string plain{};
  /// The number of windows that the model has decoded. It is 0 for a clip that is shorter than the model takes.
  std::int64_t windows = 1;

  /// Adds the next window's transcript, after a space unless the script is written without spaces.
  void append(const Transcript& next);
};

/// One window of a recording.
struct SpeechWindow {
  /// The place of the recording's utterance in the list.
  std::size_t utterance = 0;
  /// [frames, values]
  at::Tensor features{};
};

/// A model, as `transcribe` needs it.
struct WindowedModel {
  /// Makes each window's features.
  std::shared_ptr<const Frontend> frontend{};
  /// The lengths that suit the model.
  WindowOptions windows{};
  /// Gives each window's transcript. It gets some minutes of sound at a time, sorted by length.
  std::function<std::vector<Transcript>(const std::vector<SpeechWindow>&)> decode{};
};

/// Takes an utterance's place in the list, and its transcript.
using TranscriptCallback = std::function<void(std::size_t, Transcript)>;

/// Calls `on_transcript` for each utterance in turn. Features are computed on LibTorch's threads. An empty
/// recording is skipped, and so are a long recording's windows of digital silence. Throws an InputError that names an
/// unreadable utterance.
inline void transcribe(const WindowedModel& model, std::span<const Utterance> utterances,
                       const TranscriptCallback& on_transcript);

/// The transcript of samples in [-1, 1], at the front end's rate. Throws InputError for a sample that is not finite.
inline Transcript transcribe(const WindowedModel& model, std::span<const float> samples);

}  // namespace etude

#include "etude/speech/detail/transcribe_impl.hpp"
