// The definitions for etude/speech/wav_frontend.hpp.
#pragma once

#include <utility>

#include "etude/speech/wav_frontend.hpp"

namespace etude {

namespace detail {

inline void check_lfr(std::int64_t lfr_m, std::int64_t lfr_n) {
  require_option(lfr_m >= 1 && lfr_m <= 1000, "lfr_m", lfr_m, "from 1 to 1000");
  require_option(lfr_n >= 1 && lfr_n <= 1000, "lfr_n", lfr_n, "from 1 to 1000");
}

}  // namespace detail

inline at::Tensor stack_frames(const at::Tensor& features, std::int64_t lfr_m, std::int64_t lfr_n) {
  detail::check_lfr(lfr_m, lfr_n);
  detail::require_option(features.dim() == 2 && features.size(0) > 0, "the shape of the features", features.sizes(),
                         "[frames, values], with a frame or more");
  const at::Tensor centres = torch::arange(0, features.size(0), lfr_n).unsqueeze(1);
  const at::Tensor places = (centres + torch::arange(lfr_m) - ((lfr_m - 1) / 2)).clamp(0, features.size(0) - 1);
  return features.index_select(0, places.flatten()).view({centres.size(0), -1});
}

inline void read_options(Section& section, WavFrontendOptions& options) {
  FbankOptions& fbank = options.fbank;
  section.read("fs", fbank.fs);
  section.read("n_mels", fbank.n_mels);
  section.choose("window", fbank.window,
                 {{"hamming", WindowType::hamming},
                  {"povey", WindowType::povey},
                  {"hanning", WindowType::hanning},
                  {"blackman", WindowType::blackman},
                  {"rectangular", WindowType::rectangular}});
  section.read("frame_length", fbank.frame_length);
  section.read("frame_shift", fbank.frame_shift);
  section.read("dither", fbank.dither);
  section.read("snip_edges", fbank.snip_edges);
  section.read("upsacle_samples", fbank.upscale_samples);  // FunASR's spelling
  section.read("lfr_m", options.lfr_m);
  section.read("lfr_n", options.lfr_n);
  section.ignore({"filter_length_min", "filter_length_max"});  // which FunASR does not use either
}

inline WavFrontend::WavFrontend(WavFrontendOptions options) : options_(std::move(options)), fbank_(options_.fbank) {
  detail::check_lfr(options_.lfr_m, options_.lfr_n);
  if (options_.cmvn) {
    const std::size_t size = options_.fbank.n_mels * options_.lfr_m;
    if (const std::size_t given = std::min(options_.cmvn->mean.size(), options_.cmvn->deviation.size()); given < size) {
      throw InputError(detail::concat("cmvn_file has statistics for ", given, " values, but n_mels x lfr_m is ", size,
                                      ": compute them with these settings"));
    }
    // As in FunASR, statistics for more stacked frames serve for fewer.
    options_.cmvn->mean.resize(size);
    options_.cmvn->deviation.resize(size);
  }
}

inline std::int64_t WavFrontend::num_frames(std::int64_t samples) const {
  return (fbank_.num_frames(samples) + options_.lfr_n - 1) / options_.lfr_n;
}

inline at::Tensor WavFrontend::forward(std::vector<float> samples, Rng& rng) const {
  return stack_and_normalize(fbank_.forward(std::move(samples), rng));
}

inline at::Tensor WavFrontend::from_features(const at::Tensor& features) const {
  return stack_and_normalize(fbank_.from_features(features));
}

inline at::Tensor WavFrontend::stack_and_normalize(const at::Tensor& filterbanks) const {
  const at::Tensor features = stack_frames(filterbanks, options_.lfr_m, options_.lfr_n);
  return options_.cmvn ? (*options_.cmvn)(features) : features;
}

}  // namespace etude
