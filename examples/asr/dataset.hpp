// A manifest as data for the program's own model, whose tokens and statistics come from it.
#pragma once

#include "asr/alphabet.hpp"
#include "asr/recipe.hpp"
#include "etude/speech/dataset.hpp"

namespace asr {

/// It and the profile must outlive its loaders.
class Dataset {
 public:
  Dataset(std::filesystem::path path, std::int64_t slices, const Recipe& recipe)
      : recipe_(recipe),
        path_(std::move(path)),
        recordings_(path_, std::make_shared<etude::Fbank>(recipe.architecture.fbank), options_of(recipe, slices)) {
    recordings_.for_each([this](const etude::Utterance& utterance) { alphabet_.add(utterance); });
  }

  const Alphabet& alphabet() const { return alphabet_; }
  DataProfile profile(bool as_written) const { return {alphabet_.tokens(as_written), recordings_.cmvn(), as_written}; }

  /// Adds what is doubtful about the data, for a model with this profile.
  void warn(const DataProfile& profile, std::vector<etude::Notice>& notices) const {
    for (const std::optional<std::string>& warning :
         {alphabet_.unknown_warning(profile.tokens),
          profile.as_written ? std::nullopt : alphabet_.controls_warning()}) {
      if (warning) {
        notices.push_back({.kind = etude::NoticeKind::warning, .message = path_.string() + ": " + *warning});
      }
    }
    std::ranges::copy(recordings_.notices(), std::back_inserter(notices));
  }

  etude::SlicedLoader<etude::SpeechBatch> for_training(const DataProfile& profile) const {
    return recordings_.for_training(pipeline(profile));
  }

  etude::Loader<etude::SpeechBatch> for_validation(const DataProfile& profile) const {
    return recordings_.for_validation(pipeline(profile));
  }

 private:
  static etude::SpeechDatasetOptions options_of(const Recipe& recipe, std::int64_t slices) {
    etude::SpeechDatasetOptions options = recipe.dataset_options(slices);
    options.count_frontend_frames = true;
    return options;
  }

  /// It refers to the profile, whose statistics a resume replaces.
  etude::SpeechPipeline pipeline(const DataProfile& profile) const {
    return {.encode = [&profile](const etude::Utterance& utterance) { return profile.encode(utterance.target); },
            .pad_id = etude::AlphabetTokenizer::kBlank,
            .normalize = [&profile](const torch::Tensor& features) { return profile.cmvn(features); },
            .min_frames = AsrModelImpl::min_frames,
            .augment = recipe_.augment,
            .pad_multiple = recipe_.pad_multiple};
  }

  const Recipe& recipe_;
  std::filesystem::path path_;
  etude::SpeechDataset recordings_;
  Alphabet alphabet_;
};

}  // namespace asr
