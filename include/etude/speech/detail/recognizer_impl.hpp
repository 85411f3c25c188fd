// The definitions for etude/speech/recognizer.hpp.
#pragma once

#include <algorithm>
#include <utility>

#include "etude/kernels/kernel_policy.hpp"
#include "etude/speech/recognizer.hpp"
#include "etude/speech/unicode.hpp"

namespace etude {

namespace detail {

/// SenseVoice's tags, such as "<|en|>", and Whisper's timestamps are no part of a transcript.
inline std::string without_tags(std::string text) {
  for (std::size_t start = text.find("<|"); start != std::string::npos; start = text.find("<|", start)) {
    const std::size_t end = text.find("|>", start + 2);
    if (end == std::string::npos) {
      break;
    }
    text.erase(start, end + 2 - start);
  }
  return collapse_spaces(text);
}

/// Whisper pays for a whole window however little is in it. Other decoders have learnt from single sentences, and lose
/// their place in more.
inline WindowOptions windows_for(DecoderKind kind, bool is_whisper) {
  if (is_whisper) {
    return {.whole = 30, .shortest = 20, .longest = 30};
  }
  return kind == DecoderKind::ctc ? WindowOptions{} : WindowOptions{.whole = 40, .shortest = 1.5, .longest = 15};
}

}  // namespace detail

inline Recognizer::Recognizer(const ExportedModule& module, std::shared_ptr<const Frontend> frontend,
                              std::shared_ptr<const Tokenizer> tokenizer, const RecognizerOptions& options)
    : decoder_(module, options.decoding),
      frontend_(std::move(frontend)),
      tokenizer_(std::move(tokenizer)),
      language_(options.language) {
  detail::require_option(frontend_ && tokenizer_, "the front end or the tokenizer", "null", "the model's");
  Section description = description_of(module);
  if (description.get("prompt", std::string()) == "whisper") {
    prompt_.emplace(module, *tokenizer_);
    input_for("");
  } else if (!language_.empty()) {
    throw InputError("only Whisper is told a language: decode this model without one");
  }
  folds_ = options.ignore_case_and_punctuation.value_or(description.get("ignore_case_and_punctuation", false));
  if (const std::optional<double> seconds = options.window_seconds) {
    const double most = WindowOptions{.whole = 3600}.fitted(*frontend_, decoder_.frames().high).whole;
    if (std::isnan(*seconds) || *seconds < 0.5 || *seconds > most) {
      throw InputError(detail::concat("a window of ", *seconds, " s does not suit this model: give 0.5 to ", most));
    }
  }
  windows_ = detail::windows_for(decoder_.kind(), prompt_.has_value())
                 .with_length(options.window_seconds)
                 .fitted(*frontend_, decoder_.frames().high);
}

inline DecoderInput Recognizer::input_for(const std::string& language) const {
  if (!prompt_) {
    return {.prefix = decoder_.prefix()};
  }
  const std::string& named = language.empty() ? language_ : language;
  if (!named.empty() || prompt_->has_language() || !prompt_->is_multilingual()) {
    return {.prefix = prompt_->for_language(named)};
  }
  DecoderInput input{.prefix = decoder_.prefix(), .first_choices = prompt_->language_ids()};
  input.prefix.insert(input.prefix.begin(), input.first_choices.front());
  return input;
}

inline std::vector<Transcript> Recognizer::decode(const std::vector<DecoderInput>& inputs) const {
  std::vector<Transcript> transcripts;
  for (TokenIds& ids : decoder_(inputs)) {
    std::erase_if(ids, [&](std::int64_t id) { return id >= tokenizer_->size(); });  // an output layer may be wider
    const std::string plain = detail::without_tags(tokenizer_->decode(ids));
    const bool is_short = inputs[transcripts.size()].features.size(0) < decoder_.frames().low;
    transcripts.push_back(
        {decoder_.kind() == DecoderKind::ctc ? plain : detail::without_tags(tokenizer_->decode_sentence(ids)), plain,
         is_short ? 0 : 1});
  }
  return transcripts;
}

inline WindowedModel Recognizer::windowed(std::function<DecoderInput(const SpeechWindow&)> input_of) const {
  return {frontend_, windows_, [this, input_of = std::move(input_of)](const std::vector<SpeechWindow>& windows) {
            std::vector<DecoderInput> inputs;
            inputs.reserve(windows.size());
            for (const SpeechWindow& window : windows) {
              inputs.emplace_back(input_of(window)).features = window.features;
            }
            const c10::InferenceMode inference;
            const KernelScope kernels(!KernelScope::is_off());
            return decode(inputs);
          }};
}

inline Transcript Recognizer::transcribe(std::span<const float> samples) const {
  return etude::transcribe(windowed([this](const SpeechWindow& /*window*/) { return input_for(""); }), samples);
}

inline void Recognizer::transcribe(std::span<const Utterance> utterances,
                                   const TranscriptCallback& on_transcript) const {
  const auto input_of = [this](const Utterance& utterance) {
    return input_for(prompt_ ? WhisperPrompt::language_of(utterance) : "");
  };
  for (const Utterance& utterance : utterances) {  // a bad language is refused before any work
    detail::naming_line(utterance, [&] { return input_of(utterance); });
  }
  etude::transcribe(windowed([&](const SpeechWindow& window) { return input_of(utterances[window.utterance]); }),
                    utterances, on_transcript);
}

inline ErrorCounts Recognizer::count_errors(const SpeechBatch& batch) const {
  detail::require_option(std::ssize(batch.transcripts) == batch.size(), "the batch's number of transcripts",
                         batch.transcripts.size(), "its number of utterances");
  const at::Tensor prefixes =
      prompt_ ? batch.text.values.narrow(1, 0, prompt_->size()).to(at::kCPU, at::kLong).contiguous() : at::Tensor();
  std::vector<DecoderInput> inputs;
  std::vector<std::size_t> rows;
  for (std::int64_t row = 0; row < batch.size(); ++row) {
    TokenIds prefix = decoder_.prefix();
    if (prompt_) {
      const auto* first = prefixes[row].const_data_ptr<std::int64_t>();
      prefix.assign(first, first + prompt_->size());
    }
    const at::Tensor features = batch.speech.values[row].narrow(0, 0, batch.speech.sizes[row]);
    for (const at::Tensor& window : feature_windows(features, *frontend_, windows_)) {
      inputs.push_back({window, prefix});
      rows.push_back(row);
    }
  }
  const std::vector<Transcript> parts = decode(inputs);
  std::vector<Transcript> hypotheses(batch.size());
  for (std::size_t i = 0; i < parts.size(); ++i) {
    hypotheses[rows[i]].append(parts[i]);
  }
  ErrorCounts errors;
  for (std::size_t row = 0; row < hypotheses.size(); ++row) {
    errors.add(normalize(batch.transcripts[row]), normalize(hypotheses[row].plain));
  }
  return errors;
}

inline std::string Recognizer::normalize(const std::string& text) const {
  const std::string plain = detail::without_tags(text);
  return tokenizer_->normalize(folds_ ? without_case_and_punctuation(plain) : plain);
}

}  // namespace etude
