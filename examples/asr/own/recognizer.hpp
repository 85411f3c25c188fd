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
  if (arguments.ctc_weight || !arguments.language.empty()) {
    throw etude::InputError("--ctc-weight and --language are for exported models: decode without them");
  }
  SearchOptions options = arguments.search;
  options.beam_size = arguments.beam_size.value_or(options.beam_size);
  if (options.lm.empty()) {
    if (arguments.beam_size) {
      throw etude::InputError("--beam-size requires --lm with etude-asr's own model");
    }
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
    require_no_lm(arguments.search, "a transducer");
  }
  const torch::Device device = etude::World().device();
  const auto model = std::make_shared<AsrModelImpl>(architecture.model, profile.tokens);
  etude::load_pretrained(model, {.path = weights, .strict = true});
  model->to(device);
  model->eval();

  const auto text_of = [model, profile, device, search = search_of(arguments, profile)](const torch::Tensor& features) {
    const torch::NoGradGuard no_grad;
    const etude::Padded speech = etude::pad({profile.cmvn(features)}, 0, 16);
    if (!search) {
      return model->transcribe(speech.to(device)).front();
    }
    const torch::Tensor probabilities = model->logits(speech.to(device))[0].to(torch::kCPU, torch::kDouble).softmax(1);
    const std::size_t count = SubsamplingImpl::frames_after(speech.sizes[0]) * profile.tokens.size();
    return profile.tokens.decode((*search)({probabilities.data_ptr<double>(), count}));
  };
  const auto decode = [text_of](const std::vector<etude::SpeechWindow>& windows) {
    std::vector<etude::Transcript> transcripts(windows.size());
    for (std::size_t i = 0; i < windows.size(); ++i) {
      transcripts[i].text = transcripts[i].plain = text_of(windows[i].features);
    }
    return transcripts;
  };
  const etude::WindowedModel windowed{std::make_shared<etude::Fbank>(architecture.fbank),
                                      etude::WindowOptions{}.with_length(arguments.window_seconds), decode};
  const auto transcribe = [windowed](std::span<const etude::Utterance> utterances,
                                     const etude::TranscriptCallback& on_transcript) {
    etude::transcribe(windowed, utterances, on_transcript);
  };
  const bool folds = arguments.ignore_case_and_punctuation.value_or(architecture.model.ignore_case_and_punctuation);
  const auto normalize = [folds](const std::string& text) {
    return folds ? etude::without_case_and_punctuation(text) : etude::normalize_text(text).text;
  };
  const auto unknown_in = [tokens = profile.tokens](const std::vector<etude::Utterance>& utterances) {
    Alphabet alphabet;
    std::ranges::for_each(utterances, [&](const etude::Utterance& utterance) { alphabet.add(utterance); });
    return alphabet.unknown_to(tokens);
  };
  return {transcribe, normalize, folds, unknown_in};
}

}  // namespace asr
