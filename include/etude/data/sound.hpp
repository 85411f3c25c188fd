// A recording of noise, or a room's impulse response.
#pragma once

#include <cstdint>

#include "etude/data/manifest.hpp"

namespace etude {

/// What a list's recordings are for.
enum class SoundKind : std::uint8_t {
  noise,  ///< added to the speech
  rir,    ///< a room's impulse response, with which the speech is convolved
};

/// One recording of a list of noises or rooms.
struct Sound {
  /// For `read_audio`. It names one channel: the first, unless the list gives another.
  Utterance audio{};
  /// How often the recording is drawn, in proportion to the others. The mean of a list's weights is 1.
  double weight = 1;
  /// Whether the noise is one event, which is heard once, as Kaldi's `--bg-fg-type foreground` says.
  bool foreground = false;
};

}  // namespace etude
