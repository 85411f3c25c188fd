// Reads features that were computed ahead.
#pragma once

#include <torch/types.h>

#include "etude/data/manifest.hpp"

namespace etude {

/// The stored features of an utterance of a Corpus whose `kind` is not audio, as [frames, values] in fp32. Lhotse's
/// filterbanks are brought to Kaldi's scale, which is the front ends' too. Throws InputError if they are missing,
/// damaged or not finite.
at::Tensor read_features(const Utterance& utterance);

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/data/detail/features_impl.hpp"
#endif
