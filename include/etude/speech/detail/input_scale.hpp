// Tells whether stored features and audio give a model values on one scale.
#pragma once

#include <cmath>
#include <iomanip>
#include <string>
#include <vector>

#include "etude/core/error.hpp"
#include "etude/speech/frontend.hpp"

namespace etude::detail {

/// Where the values lie that one corpus's audio, or its stored features, give the model. Quartiles are not moved by
/// stretches of digital silence.
struct InputScale {
  /// `features` are those of a few utterances.
  InputScale(const std::string& corpus, bool stored, const std::vector<at::Tensor>& features)
      : name(concat(stored ? "the stored features of " : "the audio of ", corpus)), is_stored(stored) {
    const at::Tensor all = at::cat(features).flatten();
    const at::Tensor quartiles = all.slice(0, 0, all.numel(), 1 + (2 * (all.numel() / 200000)))
                                     .to(at::kDouble)
                                     .quantile(torch::tensor({0.25, 0.5, 0.75}, at::kDouble));
    median = quartiles[1].item<double>();
    deviation = (quartiles[2] - quartiles[0]).item<double>() / 1.35;  // as for a normal distribution
  }

  std::string name;
  bool is_stored;
  double median;
  double deviation;
};

/// Loudness moves filterbanks by a deviation or two. Another scale of the samples, or a CMVN, moves them by about five.
inline void require_one_scale(const std::vector<InputScale>& these, const std::vector<InputScale>& others) {
  constexpr double most_deviations = 3;
  for (const InputScale& a : these) {
    for (const InputScale& b : others) {
      const double deviation = std::sqrt(((a.deviation * a.deviation) + (b.deviation * b.deviation)) / 2);
      if ((a.is_stored || b.is_stored) && std::abs(a.median - b.median) > most_deviations * deviation) {
        throw InputError(
            concat(a.name, " and ", b.name, " are not on one scale: their values lie around ", std::setprecision(3),
                   a.median, " and ", b.median,
                   ". Use the audio, or store Kaldi's filterbanks without CMVN; if the difference is meant, ",
                   "set dataset_conf.allow_mixed_scales"));
      }
    }
  }
}

/// After a front end's CMVN, the values lie around 0. FunASR's statistics put features that were normalised before at
/// about -2, and those of samples in [-1, 1] at about -3. A recording that is 20 dB quieter moves by 0.7.
inline void require_normalized(const InputScale& scale) {
  if (scale.is_stored && std::abs(scale.median) > std::max(1.5, 3 * scale.deviation)) {
    throw InputError(concat(scale.name,
                            " are not on the scale of the model's CMVN, after which their values lie around ",
                            std::setprecision(3), scale.median,
                            ", and not 0. Use the audio, or store Kaldi's filterbanks without CMVN; if the difference ",
                            "is meant, set dataset_conf.allow_mixed_scales"));
  }
}

}  // namespace etude::detail
