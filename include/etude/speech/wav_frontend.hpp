// FunASR's front end: filterbanks, stacked to a low frame rate (LFR), and normalised.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "etude/config/section.hpp"
#include "etude/speech/cmvn.hpp"
#include "etude/speech/fbank.hpp"

namespace etude {

/// Joins the `lfr_m` frames around every `lfr_n`th frame of [frames, values]. The first and the last frame stand in for
/// the frames beyond the ends.
inline at::Tensor stack_frames(const at::Tensor& features, std::int64_t lfr_m, std::int64_t lfr_n);

/// The options of WavFrontend, with FunASR's defaults.
struct WavFrontendOptions {
  /// The filterbanks.
  FbankOptions fbank{.window = WindowType::hamming, .dither = 1};
  /// The frames that are stacked into one.
  std::int64_t lfr_m = 1;
  /// One stacked frame is made for every so many.
  std::int64_t lfr_n = 1;
  /// Applied to the stacked frames.
  std::optional<Cmvn> cmvn{};
};

/// Reads FunASR's `frontend_conf`, but for `cmvn_file`. Throws InputError for a bad value.
inline void read_options(Section& section, WavFrontendOptions& options);

/// FunASR's class of that name.
class WavFrontend : public Frontend {
 public:
  /// Throws InputError for an option that is out of range.
  explicit WavFrontend(WavFrontendOptions options = {});

  int sample_rate() const override { return fbank_.sample_rate(); }
  std::int64_t output_size() const override { return options_.fbank.n_mels * options_.lfr_m; }
  std::int64_t num_frames(std::int64_t samples) const override;
  bool is_random() const override { return fbank_.is_random(); }
  bool has_cmvn() const override { return options_.cmvn.has_value(); }
  at::Tensor forward(std::vector<float> samples, Rng& rng) const override;
  at::Tensor from_features(const at::Tensor& features) const override;

 private:
  at::Tensor stack_and_normalize(const at::Tensor& filterbanks) const;

  WavFrontendOptions options_;
  Fbank fbank_;
};

}  // namespace etude

#include "etude/speech/detail/wav_frontend_impl.hpp"
