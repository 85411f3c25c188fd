// Turns transcripts into an exported model's targets, and finds what a corpus's transcripts have in them.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "asr/exported/prompt.hpp"
#include "asr/preflight.hpp"
#include "etude/data/corpus.hpp"
#include "etude/speech/whisper_prompt.hpp"

namespace asr {

/// Counts the tokens of an utterance's transcript, and those of them that the model cannot write.
inline void count_unknown(const etude::Utterance& utterance, const etude::Tokenizer& tokenizer, UnknownTokens& found) {
  const etude::TokenIds ids = tokenizer.encode(utterance.target);
  found.all += std::ssize(ids);
  found.unknown += std::ranges::count(ids, tokenizer.unknown_id().value_or(-1));
  if (found.examples.empty() && found.unknown > 0) {
    found.examples = "the first is at " + utterance.where();
  }
}

/// The model and the tokenizer must outlive it.
struct Targets {
  const ExportedModel* model = nullptr;
  const etude::Tokenizer* tokenizer = nullptr;
  /// Whether the config asks for SenseVoice's four tags before each transcript.
  bool has_tags = false;
  /// Whether all utterances get the export's prompt, whatever their language, as in the runs of release 544e3c4.
  bool one_prompt = false;
  /// Follows from the fields above.
  std::optional<etude::WhisperPrompt> whisper =
      model->has_whisper_prompt && !one_prompt
          ? std::optional(etude::WhisperPrompt(model->module, *tokenizer, model->path.string()))
          : std::nullopt;

  etude::TokenIds prompt(const etude::Utterance& utterance) const {
    // SenseVoice cannot do without its tags, which a transcript may also bring itself.
    if (has_tags || (model->limits.alignment.tags > 0 && !utterance.target.starts_with("<|"))) {
      return sense_voice_tags(utterance, *tokenizer);
    }
    return whisper ? (*whisper)(utterance) : model->prefix_ids;
  }

  etude::TokenIds operator()(const etude::Utterance& utterance) const {
    etude::TokenIds ids = prompt(utterance);
    const etude::TokenIds text = tokenizer->encode(utterance.target);
    if (model->refused_id && std::ranges::count(text, *model->refused_id) > 0) {
      throw etude::InputError(c10::str("the transcript has token ", *model->refused_id,
                                       ", which is CTC's blank: take its character out of the transcript"));
    }
    std::ranges::copy(text, std::back_inserter(ids));
    std::ranges::copy(model->suffix_ids, std::back_inserter(ids));
    if (const auto beyond = std::ranges::find_if(ids, [&](auto id) { return id >= model->vocab_size; });
        beyond != ids.end()) {
      if (*beyond == tokenizer->unknown_id()) {
        throw etude::InputError("the transcript has a character that is none of the model's tokens: take it out");
      }
      throw etude::InputError(c10::str("the transcript has token ", *beyond, ", but the model has only ",
                                       model->vocab_size, ": take that token out of it"));
    }
    return ids;
  }

  /// Whisper's prompts in a corpus. Throws an InputError that names the first utterance without a possible prompt,
  /// since leaving such utterances out would lose a whole language.
  std::set<etude::TokenIds> prompts_in(const etude::Corpus& corpus) const {
    std::set<etude::TokenIds> found;
    corpus.for_each([&](const etude::Utterance& utterance) {
      try {
        found.insert(prompt(utterance));
      } catch (const etude::InputError& error) {
        throw etude::InputError(utterance.where() + ": " + error.what());
      }
    });
    return found;
  }
};

}  // namespace asr
