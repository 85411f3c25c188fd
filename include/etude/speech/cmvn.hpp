// Cepstral mean and variance normalisation (CMVN) by a corpus's statistics.
#pragma once

#include <torch/types.h>

#include <vector>

#include "etude/speech/detail/model_file_parsing.hpp"
#include "etude/speech/model_file.hpp"

namespace etude {

/// The training data's mean and standard deviation in each of a frame's values.
struct Cmvn {
  /// The mean of each of a frame's values.
  std::vector<float> mean{};
  /// The standard deviation of each of a frame's values.
  std::vector<float> deviation{};

  /// Normalises [frames, values].
  at::Tensor operator()(const at::Tensor& features) const {
    return (features - torch::tensor(mean)) / torch::tensor(deviation);
  }
};

/// Reads FunASR's `am.mvn`, which is a Kaldi network in text form with an `<AddShift>` and a `<Rescale>`. Throws
/// InputError for a malformed file.
inline Cmvn parse_cmvn(const ModelFile& file) {
  Cmvn cmvn{detail::component_of(file, "<AddShift>"), detail::component_of(file, "<Rescale>")};
  if (cmvn.mean.size() != cmvn.deviation.size()) {
    throw InputError(detail::concat(file.name, " has ", cmvn.mean.size(), " shifts and ", cmvn.deviation.size(),
                                    " scales: compute the statistics again"));
  }
  for (std::size_t i = 0; i < cmvn.mean.size(); ++i) {
    cmvn.mean[i] = -cmvn.mean[i];
    cmvn.deviation[i] = 1 / cmvn.deviation[i];
  }
  return cmvn;
}

}  // namespace etude
