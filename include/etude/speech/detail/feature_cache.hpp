// Computes utterances' features, and keeps them in memory as far as there is room.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "etude/data/features.hpp"
#include "etude/data/loader.hpp"
#include "etude/data/resample.hpp"
#include "etude/speech/audio.hpp"
#include "etude/speech/frontend.hpp"

namespace etude::detail {

/// Calls `read`, and starts the message of any InputError with the manifest's line.
template <class Read>
auto naming_line(const Utterance& utterance, const Read& read) {
  try {
    return read();
  } catch (const InputError& error) {
    throw InputError((utterance.file ? utterance.where() + ": " : "") + error.what());
  }
}

/// A change to a recording's samples, after its change of speed. Empty for none.
using SampleChange = std::function<std::vector<float>(std::vector<float>)>;

/// Workers call the cache from several threads at once. What the cache holds never changes a result.
class FeatureCache {
 public:
  /// A cache of under a tenth of the data's `hours` would take memory and save next to nothing, so it stays empty.
  FeatureCache(std::shared_ptr<const Frontend> frontend, double bytes, double hours) : frontend_(std::move(frontend)) {
    const std::int64_t rate = frontend_->sample_rate();
    const std::int64_t values =
        frontend_->is_random() ? rate : std::min(rate, frontend_->num_frames(rate) * frontend_->output_size());
    room_ = 10 * bytes >= hours * 3600 * static_cast<double>(values * sizeof(float)) ? bytes : 0;
  }

  /// `slot` is the utterance's number in the data set, and `index` its number in the loader. The result may be the
  /// cached tensor, so it must not be written to.
  at::Tensor get(std::size_t slot, std::size_t index, const Utterance& utterance, double speed, Rng& rng,
                 const SampleChange& change = {}) const {
    if (utterance.kind != SourceKind::audio && speed != 1) {
      throw InputError(utterance.where() +
                       " has stored features, whose speed cannot be changed: turn speed_perturb off");
    }
    if (utterance.kind != SourceKind::audio && change) {
      throw InputError(utterance.where() + " has stored features, and noise, reverberation and gain need the audio");
    }
    const bool is_plain = speed == 1 && !change;
    const Entry* cached = find(slot);
    if (cached != nullptr && cached->features.defined() && is_plain) {
      return cached->features;
    }
    Entry entry = cached != nullptr && !cached->features.defined() ? *cached : read(index, utterance);
    const auto from_audio = [&] {
      std::vector<float> samples = change_speed(entry.samples, speed);
      return frontend_->forward(change ? change(std::move(samples)) : std::move(samples), rng);
    };
    const at::Tensor features = utterance.kind == SourceKind::audio
                                    ? from_audio()
                                    : naming_line(utterance, [&] { return frontend_->from_features(entry.features); });
    const bool keeps_samples =
        utterance.kind == SourceKind::audio && (frontend_->is_random() || features.numel() > std::ssize(entry.samples));
    if (cached == nullptr && (keeps_samples || is_plain)) {
      add(slot, keeps_samples ? std::move(entry) : Entry{.features = features});
    }
    return features;
  }

 private:
  /// The cache keeps the features, or the samples where the features are random or larger.
  struct Entry {
    std::vector<float> samples{};
    at::Tensor features{};
  };

  Entry read(std::size_t index, const Utterance& utterance) const {
    try {
      return naming_line(utterance, [&] {
        return utterance.kind == SourceKind::audio ? Entry{.samples = read_audio(utterance, frontend_->sample_rate())}
                                                   : Entry{.features = read_features(utterance)};
      });
    } catch (const InputError& error) {
      throw UnreadableUtterance(index, utterance.key, error.what());
    }
  }

  /// An entry is never changed or removed, so the pointer stays good.
  const Entry* find(std::size_t slot) const {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(slot);
    return found != entries_.end() ? &found->second : nullptr;
  }

  void add(std::size_t slot, Entry entry) const {
    const std::size_t bytes = entry.features.defined() ? entry.features.nbytes() : entry.samples.size() * sizeof(float);
    const std::scoped_lock lock(mutex_);
    if (room_ >= static_cast<double>(bytes)) {
      room_ -= static_cast<double>(bytes);
      entry.samples.shrink_to_fit();
      entries_.try_emplace(slot, std::move(entry));
    }
  }

  std::shared_ptr<const Frontend> frontend_;
  mutable std::mutex mutex_;
  mutable double room_;
  mutable std::unordered_map<std::size_t, Entry> entries_;
};

}  // namespace etude::detail
