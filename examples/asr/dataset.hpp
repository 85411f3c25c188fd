// A manifest as a loader of SpeechBatch.
#pragma once

#include "asr/alphabet.hpp"
#include "asr/recipe.hpp"
#include "etude/data/read_manifest.hpp"
#include "etude/data/sliced_loader.hpp"

namespace asr {

/// It and the profile must outlive its loaders.
class Dataset {
 public:
  Dataset(std::filesystem::path path, std::int64_t slices, const Recipe& recipe)
      : recipe_(recipe),
        path_(std::move(path)),
        slices_(slices),
        features_(Fbank(recipe.architecture.fbank), recipe.feature_cache_gb * 0x1p30) {
    std::int64_t allowed = recipe.no_forward_run ? std::numeric_limits<std::int64_t>::max() : recipe.fit.max_unreadable;
    for (std::int64_t slice = 0; slice < slices; ++slice) {
      etude::Manifest manifest = read_unmeasured(slice);
      for (const std::string& one : features_.measure(manifest)) {
        short_recordings_.add(one);
      }
      features_.survey(manifest, recipe.data.loader.num_workers, allowed);
      for (const etude::Utterance& utterance : manifest.utterances) {
        alphabet_.add(utterance);
      }
    }
  }

  const Alphabet& alphabet() const { return alphabet_; }
  DataProfile profile(bool as_written) const { return {alphabet_.tokens(as_written), features_.cmvn(), as_written}; }

  /// Adds what is doubtful about the data, for a model with this profile.
  void warn(const DataProfile& profile, std::vector<etude::Notice>& notices) const {
    std::vector<std::optional<std::string>> warnings{alphabet_.unknown_warning(profile.tokens)};
    if (!profile.as_written) {
      warnings.push_back(alphabet_.controls_warning());
    }
    if (short_recordings_.count > 0) {
      warnings.emplace_back(std::to_string(short_recordings_.count) +
                            " of the recordings are shorter than the manifest says, so they may lack a part of what "
                            "their transcripts have: " +
                            short_recordings_.shown + ". Copy them again, or correct the manifest's lengths");
    }
    for (const std::optional<std::string>& warning : warnings) {
      if (warning) {
        notices.push_back({.kind = etude::NoticeKind::warning, .message = path_.string() + ": " + *warning});
      }
    }
  }

  /// Filtered, shuffled and augmented.
  etude::SlicedLoader<etude::SpeechBatch> for_training(const DataProfile& profile) const {
    const auto open = [this, &profile](std::int64_t slice) {
      etude::Manifest manifest = read(slice);
      for (etude::Utterance& utterance : manifest.utterances) {
        utterance.target_len = std::ssize(profile.encode(utterance.target));
      }
      manifest.limit_lengths(recipe_.data.limits);
      manifest.reject_if("too short for its transcript", [&](const etude::Utterance& utterance) {
        return utterance.source_len < CtcModelImpl::min_frames(profile.encode(utterance.target));
      });
      return loader(std::move(manifest), profile, {recipe_.data.sampler, recipe_.augment, recipe_.data.speed_perturb});
    };
    return {slices_, open};
  }

  /// Every utterance, as it is.
  etude::Loader<etude::SpeechBatch> for_validation(const DataProfile& profile) const {
    return loader(read(0), profile, {recipe_.data.validation_sampler()});
  }

 private:
  struct Treatment {
    etude::SamplerOptions sampler;
    AugmentOptions augment{};
    std::vector<double> speeds{};

    double longest_stretch() const {
      return (1 + augment.time_stretch) / (speeds.empty() ? 1 : std::ranges::min(speeds));
    }
  };

  etude::Manifest read_unmeasured(std::int64_t slice) const {
    return etude::read_manifest(path_, {.seconds_of = nullptr, .slice = slice, .num_slices = slices_});
  }

  etude::Manifest read(std::int64_t slice) const {
    etude::Manifest manifest = read_unmeasured(slice);
    features_.measure(manifest);
    return manifest;
  }

  etude::Loader<etude::SpeechBatch> loader(etude::Manifest given, const DataProfile& profile,
                                           const Treatment& treatment) const {
    const auto manifest = std::make_shared<const etude::Manifest>(std::move(given));
    const auto sampler = std::make_shared<const etude::BatchSampler>(*manifest, treatment.sampler);
    const auto make = [=, this, &profile](const etude::Indices& indices, etude::Rng& rng) {
      std::vector<std::string> keys;
      std::vector<torch::Tensor> speech;
      std::vector<torch::Tensor> text;
      const double stretch = draw_stretch(treatment.augment, rng);
      for (const std::size_t index : indices) {
        const std::vector<std::int64_t> ids = profile.encode((*manifest)[index].target);
        const double speed = etude::draw_speed(treatment.speeds, rng);
        keys.push_back((*manifest)[index].key);
        speech.push_back(augmented(profile.cmvn(features_.get(*manifest, index, speed)), stretch,
                                   CtcModelImpl::min_frames(ids), treatment.augment, rng, /*may_lengthen=*/speed > 1));
        text.push_back(torch::tensor(ids, torch::kLong));
      }
      // ctc_loss cannot take a tensor without elements, which a batch of empty transcripts would be.
      etude::Padded padded_text = etude::pad(text, Tokens::kBlank);
      if (padded_text.values.size(1) == 0) {
        padded_text.values = torch::zeros({std::ssize(text), 1}, torch::kLong);
      }
      std::int64_t multiple = recipe_.pad_multiple;
      if (treatment.sampler.num_shapes > 0) {  // with room for the longest stretch, so that stretching adds no shapes
        const double longest = static_cast<double>(sampler->padded_length(indices)) * treatment.longest_stretch();
        multiple *= std::llround(std::ceil(longest / static_cast<double>(multiple)));
      }
      return etude::SpeechBatch{keys, etude::pad(speech, recipe_.data.float_pad_value, multiple), padded_text};
    };
    return {*sampler, make, recipe_.data.loader};
  }

  const Recipe& recipe_;
  std::filesystem::path path_;
  std::int64_t slices_;
  FeatureStore features_;
  Alphabet alphabet_;
  Cases short_recordings_;
};

}  // namespace asr
