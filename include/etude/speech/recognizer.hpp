// From sound to text with an exported model of any family. It needs libsndfile and utf8proc.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "etude/data/speech_batch.hpp"
#include "etude/speech/exported_decoder.hpp"
#include "etude/speech/processor.hpp"
#include "etude/speech/transcribe.hpp"
#include "etude/speech/whisper_prompt.hpp"

namespace etude {

/// The options of Recognizer. An option that the model has no use for is refused.
struct RecognizerOptions {
  /// The search.
  DecodingOptions decoding{};
  /// Whisper's language for utterances that name none. By default it is the export's, or else the model detects it.
  std::string language{};
  /// The longest window in seconds, and the longest recording that is decoded whole. By default those are 30 and 30
  /// for Whisper, 15 and 40 for other decoders, and 30 and 120 for a CTC head, as far as the model takes them.
  std::optional<double> window_seconds{};
  /// Whether scores ignore case and punctuation; by default, as the model's description says, and so Whisper's do.
  std::optional<bool> ignore_case_and_punctuation{};
};

/// Transcribes with the module's present weights, and scores the transcripts.
class Recognizer {
 public:
  /// With the front end and the tokenizer that the module describes. Throws InputError as Processor and
  /// ExportedDecoder do, and for a language or a window that the model does not take.
  explicit Recognizer(const ExportedModule& module, const RecognizerOptions& options = {})
      : Recognizer(module, Processor(module), options) {}

  /// With a processor that has been built already, such as for another copy of the module.
  Recognizer(const ExportedModule& module, const Processor& processor, const RecognizerOptions& options = {})
      : Recognizer(module, processor.frontend(), processor.tokenizer(), options) {}

  /// With any front end and tokenizer.
  Recognizer(const ExportedModule& module, std::shared_ptr<const Frontend> frontend,
             std::shared_ptr<const Tokenizer> tokenizer, const RecognizerOptions& options = {});

  /// The transcript of samples in [-1, 1] at the front end's rate. It runs in inference mode and on etude's kernels.
  Transcript transcribe(std::span<const float> samples) const;
  /// The same for each utterance in turn, in bounded memory. Whisper takes each utterance's field "language". Throws
  /// an InputError that names an utterance which cannot be read, or whose language the model lacks.
  void transcribe(std::span<const Utterance> utterances, const TranscriptCallback& on_transcript) const;

  /// For a validation step, under any policy: the errors against the batch's transcripts. Whisper's prefixes are those
  /// of the batch's targets.
  ErrorCounts count_errors(const SpeechBatch& batch) const;

  /// A reference, or a Transcript's `plain` text, in the form that is scored.
  std::string normalize(const std::string& text) const;
  /// Whether that form is without case and punctuation.
  bool ignores_case_and_punctuation() const { return folds_; }

 private:
  WindowedModel windowed(std::function<DecoderInput(const SpeechWindow&)> input_of) const;
  DecoderInput input_for(const std::string& language) const;
  std::vector<Transcript> decode(const std::vector<DecoderInput>& inputs) const;

  ExportedDecoder decoder_;
  std::shared_ptr<const Frontend> frontend_;
  std::shared_ptr<const Tokenizer> tokenizer_;
  std::optional<WhisperPrompt> prompt_;
  std::string language_;
  WindowOptions windows_;
  bool folds_ = false;
};

}  // namespace etude

#include "etude/speech/detail/recognizer_impl.hpp"
