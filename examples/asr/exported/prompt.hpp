// The tokens that come before a transcript: Whisper's language and task, or SenseVoice's tags.
#pragma once

#include <optional>
#include <string>
#include <utility>

#include "asr/exported/model.hpp"
#include "etude/data/manifest.hpp"

namespace asr {

/// SenseVoice's language, emotion, event and style, from the manifest's fields.
inline etude::TokenIds sense_voice_tags(const etude::Utterance& utterance, const etude::Tokenizer& tokenizer) {
  etude::Section fields({utterance.extras()});
  etude::TokenIds ids;
  for (const auto& [field, otherwise] : {std::pair{"text_language", "<|zh|>"},
                                         {"emo_target", "<|NEUTRAL|>"},
                                         {"event_target", "<|Speech|>"},
                                         {"with_or_wo_itn", "<|woitn|>"}}) {
    const auto tag = fields.get<std::string>(field, otherwise);
    const std::optional<std::int64_t> id = tokenizer.token_of(tag);
    if (!id) {
      fields.fail(field,
                  "is '" + tag + "', which is not one of the tokenizer's tokens: set it to a tag like " + otherwise);
    }
    ids.push_back(*id);
  }
  return ids;
}

/// Throws for an earlier export of Whisper with a language that the tokenizer lacks, which got the next token instead.
inline void require_known_language(const ExportedModel& model, const etude::Tokenizer& tokenizer) {
  if (model.prefix_ids.size() == 3 && model.prefix_ids.front() == tokenizer.token_of("<|translate|>")) {
    throw etude::InputError(model.path.string() + " was exported for a language that its tokenizer lacks. Export " +
                            "it again, with `etude-export whisper MODEL " + model.path.string() + " --language CODE`");
  }
}

}  // namespace asr
