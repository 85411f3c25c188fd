// Recordings that are in memory, as a manifest.
#pragma once

#include <ATen/core/Tensor.h>

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "etude/data/manifest.hpp"

namespace etude {

/// One recording in memory, and its transcript.
struct SpeechSample {
  /// [samples] or [channels, samples], as torchaudio gives them: floats in [-1, 1], or int16 or int32 at full scale.
  at::Tensor pcm{};
  /// In Hz. It must be given.
  int sample_rate = 0;
  /// The transcript.
  std::string target{};
  /// The utterance's name in reports; by default its number, from 1.
  std::string key{};
  /// What a manifest's row would have beside those, as in `{{"language", "de"}}`.
  nlohmann::json fields = nlohmann::json::object();
};

/// A manifest that holds a copy of the samples, and is read as the same recordings in WAV files are. Messages call a
/// sample by `name` and its number. Throws InputError if there is no sample, one is malformed, or a key repeats.
Manifest make_manifest(const std::vector<SpeechSample>& samples, const std::string& name = "the samples");

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/data/detail/samples_impl.hpp"
#endif
