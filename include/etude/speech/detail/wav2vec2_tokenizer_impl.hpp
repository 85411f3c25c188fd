// The definitions for etude/speech/wav2vec2_tokenizer.hpp.
#pragma once

#include "etude/speech/detail/model_file_parsing.hpp"
#include "etude/speech/wav2vec2_tokenizer.hpp"

namespace etude {

namespace detail {

/// Older files have an object for a special token.
inline std::string special_token(Section& settings, const std::string& key, const std::string& otherwise) {
  return settings.has(key) && !settings.is_text(key) ? settings.section(key).require<std::string>("content")
                                                     : settings.get(key, otherwise);
}

}  // namespace detail

inline Wav2Vec2CtcTokenizer::Wav2Vec2CtcTokenizer(const ModelFile& vocab, const ModelFile& config) {
  Section settings = detail::settings_of(config);
  bool known = true;
  settings.choose("tokenizer_class", known, {{"Wav2Vec2CTCTokenizer", true}});
  if (settings.get<std::string>("replace_word_delimiter_char", " ") != " ") {
    settings.fail("replace_word_delimiter_char", "is not supported: set it to a space");
  }
  settings.read("do_lower_case", do_lower_case_);
  padding_ = detail::special_token(settings, "pad_token", "<pad>");
  delimiter_ = detail::special_token(settings, "word_delimiter_token", "|");

  nlohmann::json numbers = detail::json_of(vocab);
  if (const auto language = settings.get<std::string>("target_lang", ""); !language.empty()) {
    if (!numbers.contains(language)) {
      settings.fail("target_lang", "is '" + language + "', which " + vocab.name + " lacks: name one that it has");
    }
    numbers = nlohmann::json(numbers[language]);
  }
  Section({.origins = {{"", vocab.name}}}).checked([&] { vocabulary_.add_all(numbers); });
  for (const auto& [token, id] : numbers.items()) {
    if (std::u32string codes = detail::code_points(token); codes.size() > 1) {
      added_.add({.text = std::move(codes), .id = id.get<std::int64_t>(), .lstrip = true, .rstrip = true});
    }
  }
  read_added(settings);
  const std::string unknown = detail::special_token(settings, "unk_token", "<unk>");
  if (!vocabulary_.find(unknown)) {
    throw InputError(vocab.name + " lacks the unk_token '" + unknown + "': add it, or name another in " + config.name);
  }
  unknown_ = vocabulary_.find(unknown).value();
}

inline void Wav2Vec2CtcTokenizer::read_added(Section& settings) {
  Section all = settings.section("added_tokens_decoder");
  for (const std::string& number : all.unread()) {
    Section token = all.section(number);
    const auto content = token.require<std::string>("content");
    const double id = detail::number_in(number).value_or(-1);
    if (!vocabulary_.find(content)) {
      token.checked([&] { vocabulary_.add(content, std::abs(id) < 1e9 ? static_cast<std::int64_t>(id) : -1); });
      added_.add({detail::code_points(content), static_cast<std::int64_t>(id), token.get("lstrip", false),
                  token.get("rstrip", false)});
    }
  }
}

inline TokenIds Wav2Vec2CtcTokenizer::encode(const std::string& text) const {
  const std::u32string codes = detail::code_points(text);
  TokenIds ids;
  for (const detail::AddedTokens::Part& part : added_.split(codes)) {
    if (part.id) {
      ids.push_back(*part.id);
      continue;
    }
    // The option's name is about `decode`: such a model's tokens are capitals.
    for (const char32_t code : do_lower_case_ ? detail::to_upper(part.text) : std::u32string(part.text)) {
      ids.push_back(vocabulary_.find(code == ' ' ? delimiter_ : detail::to_utf8({&code, 1})).value_or(unknown_));
    }
  }
  return ids;
}

inline std::string Wav2Vec2CtcTokenizer::decode(std::span<const std::int64_t> ids) const {
  std::string text;
  for (const std::int64_t id : ids) {
    if (const std::string& token = vocabulary_[id]; token != padding_) {
      text += token == delimiter_ ? " " : token;
    }
  }
  return normalize(text);
}

inline std::string Wav2Vec2CtcTokenizer::normalize(const std::string& text) const {
  const std::u32string codes = detail::code_points(text);
  const std::u32string_view stripped = detail::lstrip(detail::rstrip(codes));
  return detail::to_utf8(do_lower_case_ ? detail::to_lower(stripped) : std::u32string(stripped));
}

}  // namespace etude
