// The error rates that an exported model's validation reports. `decode` uses the same recognizer, and so gives the
// same.
#pragma once

#include <optional>

#include "asr/exported/model.hpp"
#include "asr/scores.hpp"
#include "etude/speech/dataset.hpp"
#include "etude/speech/recognizer.hpp"

namespace asr {

class ValidationScores {
 public:
  ValidationScores(const ExportedModel& model, const etude::Processor& processor, std::optional<bool> ignores_case) {
    if (model.has_error_rates()) {
      served_ = etude::Recognizer(model.module, processor, {.ignore_case_and_punctuation = ignores_case});
    }
    if (model.has_ctc() && model.has_decoder) {
      ctc_head_ = etude::Recognizer(model.module, processor,
                                    {.decoding = {.ctc_only = true}, .ignore_case_and_punctuation = ignores_case});
    }
  }

  bool ignores_case_and_punctuation() const { return any() && any()->ignores_case_and_punctuation(); }

  /// Leaves the word error rates out if the model cannot write the spaces between this data set's words.
  void check_words(const etude::SpeechDataset& dataset) {
    if (any()) {
      const Normalize normalize = [this](const std::string& text) { return any()->normalize(text); };
      dataset.for_each(
          [&](const etude::Utterance& each) { has_words_ = has_words_ && !joins_words(each.target, normalize); });
    }
  }

  /// The rates of a CTC head beside a decoder have other names, since the model does better with the decoder.
  void add(const etude::SpeechBatch& batch, etude::StepOutput& output) const {
    for (const auto& [recognizer, suffix] : {std::pair{&served_, ""}, {&ctc_head_, "_ctc"}}) {
      etude::StepOutput rates;
      if (*recognizer) {
        (*recognizer)->count_errors(batch).report_to(rates);
      }
      for (const auto& [name, rate] : rates.stats) {
        if (has_words_ || name != "wer") {
          output.stats[name + suffix] = rate;
        }
      }
    }
  }

 private:
  const std::optional<etude::Recognizer>& any() const { return served_ ? served_ : ctc_head_; }

  std::optional<etude::Recognizer> served_;
  std::optional<etude::Recognizer> ctc_head_;
  bool has_words_ = true;
};

}  // namespace asr
