// Manifests of recordings with exact lengths, and what a loader does with them.
#pragma once

#include <set>

#include "support/corpora.hpp"

namespace testing {

struct Clip {
  std::string key;
  double seconds;
  std::string text = "a";
};

/// A frame for each 10 ms of a recording at 1 kHz, which keeps long recordings small.
struct SlowFrames : etude::Frontend {
  int sample_rate() const override { return 1000; }
  std::int64_t output_size() const override { return 1; }
  std::int64_t num_frames(std::int64_t samples) const override { return samples / 10; }
  Tensor forward(std::vector<float> samples, etude::Rng& /*rng*/) const override {
    return torch::zeros({num_frames(std::ssize(samples)), 1});
  }
};

inline fs::path write_clip(const TempDir& dir, const Clip& clip) {
  return write_audio(dir / (clip.key + ".wav"), std::vector<float>(std::llround(clip.seconds * 1000), 0.1F), 1000);
}

/// A manifest of `clips`, and of `ordinary` more recordings of a second.
inline fs::path write_clips(const TempDir& dir, std::vector<Clip> clips, int ordinary = 0) {
  for (int i = 0; i < ordinary; ++i) {
    clips.push_back({c10::str("ordinary", i), 1});
  }
  std::string manifest;
  for (const Clip& clip : clips) {
    manifest +=
        nlohmann::json{{"key", clip.key}, {"source", write_clip(dir, clip)}, {"target", clip.text}}.dump() + "\n";
  }
  return dir.write("clips.jsonl", manifest);
}

/// A token for each letter. A question mark is refused.
inline etude::TokenIds letter_ids(const etude::Utterance& utterance) {
  if (utterance.target.find('?') != std::string::npos) {
    throw etude::InputError("the model has no '?'");
  }
  etude::TokenIds ids(utterance.target.size(), 1);
  return ids;
}

using Reasons = std::map<std::string, std::string>;

template <class Source>
Reasons reasons_in(const Source& loader) {
  Reasons reasons;
  for (const etude::Reject& reject : loader.rejects()) {
    reasons[reject.key] = reject.reason;
  }
  return reasons;
}

template <class Source>
std::multiset<std::string> keys_from(const Source& loader) {
  std::multiset<std::string> keys;
  for (const etude::SpeechBatch& batch : loader) {
    keys.insert(batch.keys.begin(), batch.keys.end());
  }
  return keys;
}

}  // namespace testing
