// Decodes with the program's own model.
#pragma once

#include <filesystem>
#include <optional>

#include "asr/corpora.hpp"
#include "asr/own/alphabet.hpp"
#include "asr/own/beam_search.hpp"
#include "asr/own/trained_with.hpp"
#include "asr/recognizer.hpp"
#include "etude/core/world.hpp"
#include "etude/speech/dataset.hpp"

namespace asr {

inline std::optional<BeamSearch> search_of(const DecodeArguments& arguments, const DataProfile& profile) {
  const SearchOptions& options = arguments.search;
  if (options.lm.empty()) {
    return std::nullopt;
  }
  NgramModel language(profile.tokens.size(), options.lm_order);
  etude::CorpusOptions reading = arguments.corpus;
  reading.on_progress = etude::ProgressBar();
  for_each_utterance(options.lm, reading,
                     [&](const etude::Utterance& utterance) { language.add(profile.encode(utterance.target)); });
  return BeamSearch(std::move(language), options);
}

inline Recognizer own_recognizer(const DecodeArguments& arguments, const std::filesystem::path& weights) {
  const TrainedWith origin(weights, arguments.model_dir);
  const Architecture architecture = origin.architecture();
  const DataProfile profile = origin.profile();
  if (architecture.model.transducer) {
    require_greedy(arguments.search, "a transducer");
  }
  const torch::Device device = etude::World().device();
  const auto model = std::make_shared<AsrModelImpl>(architecture.model, profile.tokens);
  etude::load_pretrained(model, {.path = weights, .strict = true});
  model->to(device);
  model->eval();

  const auto transcribe = [model, profile, device, fbank = etude::Fbank(architecture.fbank),
                           search = search_of(arguments, profile)](const etude::Utterance& utterance) {
    etude::Rng rng(0);
    const etude::Padded speech = etude::pad({profile.cmvn(etude::compute_features(utterance, fbank, rng))}, 0, 16);
    if (!search) {
      return model->transcribe(speech.to(device)).front();
    }
    const torch::Tensor probabilities = model->logits(speech.to(device))[0].to(torch::kCPU, torch::kDouble).softmax(1);
    const std::size_t count = SubsamplingImpl::frames_after(speech.sizes[0]) * profile.tokens.size();
    return profile.tokens.decode((*search)({probabilities.data_ptr<double>(), count}));
  };
  const auto unknown_in = [tokens = profile.tokens](const std::vector<etude::Utterance>& utterances) {
    Alphabet alphabet;
    std::ranges::for_each(utterances, [&](const etude::Utterance& utterance) { alphabet.add(utterance); });
    return alphabet.unknown_to(tokens);
  };
  return {transcribe, [](const std::string& text) { return etude::normalize_text(text).text; }, unknown_in};
}

}  // namespace asr
