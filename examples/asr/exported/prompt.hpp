// The tokens that come before a transcript: Whisper's language and task, or SenseVoice's tags.
#pragma once

#include <algorithm>
#include <cctype>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "asr/exported/model.hpp"
#include "etude/data/manifest.hpp"

namespace asr {

/// The id of a text that is one token.
inline std::optional<std::int64_t> token_of(const std::string& text, const etude::Tokenizer& tokenizer) {
  const etude::TokenIds ids = tokenizer.encode(text);
  return ids.size() == 1 && ids.front() != tokenizer.unknown_id() ? std::optional(ids.front()) : std::nullopt;
}

/// SenseVoice's language, emotion, event and style, from the manifest's fields.
inline etude::TokenIds sense_voice_tags(const etude::Utterance& utterance, const etude::Tokenizer& tokenizer) {
  etude::Section fields({utterance.extras()});
  etude::TokenIds ids;
  for (const auto& [field, otherwise] : {std::pair{"text_language", "<|zh|>"},
                                         {"emo_target", "<|NEUTRAL|>"},
                                         {"event_target", "<|Speech|>"},
                                         {"with_or_wo_itn", "<|woitn|>"}}) {
    const auto tag = fields.get<std::string>(field, otherwise);
    const std::optional<std::int64_t> id = token_of(tag, tokenizer);
    if (!id) {
      fields.fail(field,
                  "is '" + tag + "', which is not one of the tokenizer's tokens: set it to a tag like " + otherwise);
    }
    ids.push_back(*id);
  }
  return ids;
}

/// Whisper's prompt for each utterance, by the manifest's field "language". The model and the tokenizer must outlive
/// it.
class WhisperPrompt {
 public:
  WhisperPrompt(const ExportedModel& model, const etude::Tokenizer& tokenizer) : model_(model), tokenizer_(tokenizer) {}

  bool is_multilingual() const { return model_.languages ? !model_.languages->empty() : has_language(); }

  /// Throws InputError for a language that the model lacks, if neither the utterance nor the export names one, and for
  /// a transcript that has a prompt or timestamps of its own.
  etude::TokenIds operator()(const etude::Utterance& utterance) const {
    require_plain(utterance.target);
    etude::Section fields({utterance.extras()});
    const auto written = fields.get(fields.has("language") ? "language" : "lang", std::string());  // NeMo's name
    const std::string name = plain_name(written);
    const std::string code = name.substr(0, name.find_first_of("-_"));  // without a region, as in de-AT
    etude::TokenIds ids = model_.prefix_ids;
    if (!is_multilingual()) {
      if (!name.empty() && code != "en" && code != "english") {
        throw etude::InputError("the language is '" + written + "', but " + model_.path.string() +
                                " only transcribes English: export a multilingual model");
      }
      return ids;
    }
    if (name.empty()) {
      if (!has_language()) {
        throw etude::InputError("the utterance has no field \"language\", and " + model_.path.string() +
                                " has none for such utterances: add the field, or export the model with --language");
      }
      return ids;
    }
    const std::optional<std::int64_t> id = find(name) ? find(name) : find(code);
    if (!id) {
      throw etude::InputError("the language is '" + written + "', which " + model_.path.string() +
                              " lacks: give the code of one of the model's languages, such as en");
    }
    ids.erase(ids.begin(), ids.begin() + (has_language() ? 1 : 0));
    ids.insert(ids.begin(), *id);
    return ids;
  }

  /// Throws for an earlier export with a language that the tokenizer lacks, which got the next token in its place.
  void require_sound() const {
    if (has_language() && model_.prefix_ids.front() == token_of("<|translate|>", tokenizer_)) {
      throw etude::InputError(model_.path.string() + " was exported for a language that its tokenizer lacks. Export " +
                              "it again, with `etude-export whisper MODEL " + model_.path.string() +
                              " --language CODE`");
    }
  }

 private:
  /// Whether the export's prompt has a language, before the task and <|notimestamps|>.
  bool has_language() const { return model_.prefix_ids.size() == 3; }

  /// Whisper's decoded output may have such marks. The model would learn to write them after <|notimestamps|>.
  void require_plain(const std::string& transcript) const {
    static const std::set<std::string> marks{"startoftranscript", "startofprev", "transcribe", "translate",
                                             "notimestamps"};
    for (std::size_t start = transcript.find("<|"); start != std::string::npos;
         start = transcript.find("<|", start + 2)) {
      const std::size_t end = transcript.find("|>", start + 2);
      const std::string name = end == std::string::npos ? "" : transcript.substr(start + 2, end - start - 2);
      const bool is_time =
          name.find('.') != std::string::npos && name.find_first_not_of("0123456789.") == std::string::npos;
      if (is_time || marks.contains(name) || (!name.empty() && find(name))) {
        throw etude::InputError("the transcript has <|" + name + "|>, but etude-asr writes the prompt itself, and " +
                                "trains without timestamps: take such marks out, and use the field \"language\"");
      }
    }
  }

  static std::string plain_name(const std::string& written) {
    std::string name = etude::collapse_spaces(written);
    std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
    return name.size() > 4 && name.starts_with("<|") && name.ends_with("|>") ? name.substr(2, name.size() - 4) : name;
  }

  std::optional<std::int64_t> find(const std::string& name) const {
    if (!model_.languages) {  // an earlier export has no names, but its tokenizer has the codes
      return name.size() <= 3 ? token_of("<|" + name + "|>", tokenizer_) : std::nullopt;
    }
    const auto found = model_.languages->find(name);
    return found != model_.languages->end() ? std::optional(found->second) : std::nullopt;
  }

  const ExportedModel& model_;
  const etude::Tokenizer& tokenizer_;
};

}  // namespace asr
