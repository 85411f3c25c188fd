// Cuts a long recording into windows, at quiet places. It needs libsndfile.
#pragma once

#include <torch/types.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "etude/speech/audio.hpp"
#include "etude/speech/frontend.hpp"

namespace etude {

/// The lengths of windows, in seconds. The defaults suit a CTC model.
struct WindowOptions {
  /// A recording of up to this length is one window.
  double whole = 120;
  /// In a longer recording, a window ends at the first pause after this length.
  double shortest = 10;
  /// Without a pause, the window ends at the quietest place before this length.
  double longest = 30;

  /// These options, with `whole` and `longest` at these seconds, if there are any.
  WindowOptions with_length(std::optional<double> seconds) const;
  /// These options, with no window that the front end would cut, or that would give more than `max_frames`.
  WindowOptions fitted(const Frontend& frontend, std::int64_t max_frames) const;
};

/// Gives a recording's samples window by window, and holds little more than one window. The windows, joined, are the
/// samples of `read_audio`.
class AudioWindows {
 public:
  /// Gives the next samples, and none at the end.
  using Source = std::function<std::vector<float>()>;

  /// Throws InputError unless 0 < shortest <= longest <= whole.
  AudioWindows(Source source, int rate, const WindowOptions& options);
  /// Opens the utterance's recording. This and `next` throw as `read_audio` does.
  AudioWindows(const Utterance& utterance, int rate, const WindowOptions& options);

  /// The next window, or nothing after the last. An empty recording has one empty window.
  std::optional<std::vector<float>> next();
  /// After the first `next`: whether the recording has more than one window.
  bool is_long() const { return is_long_; }

 private:
  void fill(std::int64_t samples);

  Source source_;
  int rate_;
  WindowOptions options_;
  std::vector<float> held_;
  bool is_long_ = false;
  bool is_over_ = false;
};

/// Cuts a recording's features, [frames, values], in the same way. The windows are views.
inline std::vector<at::Tensor> feature_windows(const at::Tensor& features, const Frontend& frontend,
                                               const WindowOptions& options);

}  // namespace etude

#include "etude/speech/detail/windows_impl.hpp"
