// The tokens by which an exported Whisper is told an utterance's language and the task.
#pragma once

#include <algorithm>
#include <cctype>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "etude/data/manifest.hpp"
#include "etude/speech/description.hpp"
#include "etude/speech/text.hpp"
#include "etude/speech/tokenizer.hpp"

namespace etude {

/// Gives the prefix of an utterance's targets: the language, the task and <|notimestamps|>.
class WhisperPrompt {
 public:
  /// The tokenizer must outlive this object. Messages call the model `name`.
  WhisperPrompt(const ExportedModule& module, const Tokenizer& tokenizer, std::string name = "the model")
      : tokenizer_(&tokenizer), name_(std::move(name)) {
    Section description = description_of(module);
    description.read("prefix_ids", prefix_);
    if (description.has("languages")) {
      Section section = description.section("languages");
      languages_.emplace();
      for (const std::string& key : section.unread()) {
        languages_->emplace(key, section.require<std::int64_t>(key));
      }
    }
  }

  /// The manifest's field "language", or NeMo's "lang"; empty if the utterance has neither.
  static std::string language_of(const Utterance& utterance) {
    Section fields({utterance.extras()});
    return collapse_spaces(fields.get(fields.has("language") ? "language" : "lang", std::string()));
  }

  /// Whether the prefix has a language.
  bool is_multilingual() const { return languages_ ? !languages_->empty() : has_language(); }
  /// Whether the export has a language for utterances that name none.
  bool has_language() const { return prefix_.size() == 3; }
  /// The number of tokens in a prefix.
  std::int64_t size() const { return std::ssize(prefix_) + (is_multilingual() && !has_language() ? 1 : 0); }

  /// The tokens of all the model's languages.
  TokenIds language_ids() const {
    std::set<std::int64_t> ids;
    if (languages_) {
      std::ranges::for_each(*languages_, [&](const auto& language) { ids.insert(language.second); });
    }
    return {ids.begin(), ids.end()};
  }

  /// The prefix for a language such as "de", "German" or "de-AT", or for the export's language if the text is empty.
  /// Throws InputError for a language that the model lacks, and if neither the text nor the export names a language.
  TokenIds for_language(const std::string& written) const {
    const std::string name = plain_name(written);
    const std::string code = name.substr(0, name.find_first_of("-_"));  // without a region
    if (!is_multilingual()) {
      if (!name.empty() && code != "en" && code != "english") {
        throw InputError("the language is '" + written + "', but " + name_ +
                         " only transcribes English: export a multilingual model");
      }
      return prefix_;
    }
    if (name.empty()) {
      if (!has_language()) {
        throw InputError("the utterance has no field \"language\", and " + name_ +
                         " has none for such utterances: add the field, or export the model with --language");
      }
      return prefix_;
    }
    const std::optional<std::int64_t> id = find(name) ? find(name) : find(code);
    if (!id) {
      throw InputError("the language is '" + written + "', which " + name_ +
                       " lacks: give the code of one of the model's languages, such as en");
    }
    TokenIds ids{*id};
    ids.insert(ids.end(), prefix_.begin() + (has_language() ? 1 : 0), prefix_.end());
    return ids;
  }

  /// The prefix of a training utterance. Throws InputError as `for_language` does, and for a transcript that has a
  /// prompt or timestamps of its own.
  TokenIds operator()(const Utterance& utterance) const {
    require_plain(utterance.target);
    return for_language(language_of(utterance));
  }

 private:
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
        throw InputError("the transcript has <|" + name + "|>, but etude writes the prompt itself, and " +
                         "trains without timestamps: take such marks out, and use the field \"language\"");
      }
    }
  }

  static std::string plain_name(const std::string& written) {
    std::string name = collapse_spaces(written);
    std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
    return name.size() > 4 && name.starts_with("<|") && name.ends_with("|>") ? name.substr(2, name.size() - 4) : name;
  }

  std::optional<std::int64_t> find(const std::string& name) const {
    if (!languages_) {  // an earlier export has no names, but its tokenizer has the codes
      return name.size() <= 3 ? tokenizer_->token_of("<|" + name + "|>") : std::nullopt;
    }
    const auto found = languages_->find(name);
    return found != languages_->end() ? std::optional(found->second) : std::nullopt;
  }

  const Tokenizer* tokenizer_;
  std::string name_;
  TokenIds prefix_;
  /// The token of each language, by its code and its names in lower case. An earlier export has no list.
  std::optional<std::map<std::string, std::int64_t>> languages_;
};

}  // namespace etude
