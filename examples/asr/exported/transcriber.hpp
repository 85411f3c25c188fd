// Greedy decoding with an exported model's CTC head. Validation and `decode` share it, and so give the same scores.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "asr/exported/processor.hpp"

namespace asr {

/// The model and the processor must outlive it.
class Transcriber {
 public:
  Transcriber(const ExportedModel& model, const Processor& processor) : model_(model), processor_(processor) {}

  /// A longer recording is decoded in pieces: the model has its limit, and attention's memory grows with the square.
  std::int64_t longest_piece() const {
    constexpr std::int64_t seconds = 120;
    const etude::Frontend& frontend = *processor_.frontend();
    return std::min(model_.limits.frames.high, frontend.num_frames(seconds * frontend.sample_rate()));
  }

  /// Each utterance's text, which does not depend on the rest of the batch. A clip that is too short has none.
  std::vector<std::string> operator()(const etude::Padded& speech) const {
    const bool at_once = model_.ignores_padding && speech.values.size(1) <= longest_piece() &&
                         std::ranges::min(speech.sizes) >= model_.limits.fewest_frames();
    std::vector<etude::TokenIds> paths = at_once ? model_.ctc_paths(speech) : std::vector<etude::TokenIds>{};
    for (std::size_t i = paths.size(); i < speech.sizes.size(); ++i) {
      paths.push_back(path_of(row_of(speech, i).values));
    }
    std::vector<std::string> texts;
    const etude::Tokenizer& tokenizer = processor_.tokenizer();
    for (etude::TokenIds& path : paths) {
      // An output layer may be wider than its tokenizer.
      std::ranges::replace_if(path, [&](std::int64_t id) { return id >= tokenizer.size(); }, model_.blank_id);
      texts.push_back(without_tags(tokenizer.decode_ctc(path, model_.blank_id)));
    }
    return texts;
  }

  /// A transcript or a hypothesis in the form that is scored.
  std::string normalize(const std::string& text) const { return processor_.tokenizer().normalize(without_tags(text)); }

  /// Adds the error rates against the transcripts. A model that also has a decoder would do better with the decoder, so
  /// its rates have other names.
  void add_scores(const etude::SpeechBatch& batch, bool with_words, etude::StepOutput& output) const {
    const std::vector<std::string> hypotheses = (*this)(batch.speech);
    etude::ErrorCounts errors;
    for (std::size_t i = 0; i < hypotheses.size(); ++i) {
      errors.add(normalize(batch.transcripts.at(i)), normalize(hypotheses[i]));
    }
    const std::string suffix = model_.has_stat("loss_att") ? "_ctc" : "";
    output.stats["cer" + suffix] = etude::Ratio{100 * errors.character_errors, errors.characters};
    if (with_words) {
      output.stats["wer" + suffix] = etude::Ratio{100 * errors.word_errors, errors.words};
    }
  }

 private:
  /// The likeliest token of each step, from [1, frames, values].
  etude::TokenIds path_of(const torch::Tensor& features) const {
    etude::TokenIds path;
    if (features.size(1) < model_.limits.fewest_frames()) {
      return path;
    }
    for (const torch::Tensor& piece : features.tensor_split(((features.size(1) - 1) / longest_piece()) + 1, 1)) {
      const torch::Tensor length = torch::full({1}, piece.size(1), piece.options().dtype(torch::kLong));
      const etude::TokenIds own = model_.ctc_paths({piece, length, {piece.size(1)}}).front();
      path.insert(path.end(), own.begin(), own.end());
    }
    return path;
  }

  /// SenseVoice's tags, such as "<|en|>", are no part of a transcript.
  static std::string without_tags(std::string text) {
    for (std::size_t start = text.find("<|"); start != std::string::npos; start = text.find("<|", start)) {
      const std::size_t end = text.find("|>", start + 2);
      if (end == std::string::npos) {
        break;
      }
      text.erase(start, end + 2 - start);
    }
    return etude::collapse_spaces(text);
  }

  const ExportedModel& model_;
  const Processor& processor_;
};

}  // namespace asr
