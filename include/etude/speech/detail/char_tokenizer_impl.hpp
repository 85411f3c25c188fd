// The definitions for etude/speech/char_tokenizer.hpp.
#pragma once

#include <algorithm>
#include <utility>

#include "etude/speech/char_tokenizer.hpp"
#include "etude/speech/detail/funasr_sentence.hpp"
#include "etude/speech/detail/model_file_parsing.hpp"

namespace etude {

namespace detail {

inline bool is_chinese(char32_t code) { return code >= 0x4e00 && code <= 0x9fa5; }

/// Whether FunASR spells out a lower-case word that starts with `first` and is not in the dictionary.
inline bool is_spelt_out(char32_t first) {
  return is_chinese(first) || (first >= 'a' && first <= 'z') || (first >= '0' && first <= '9');
}

}  // namespace detail

inline std::vector<std::string> parse_token_list(const ModelFile& file) {
  if (file.name.ends_with(".json")) {
    const nlohmann::json list = detail::json_of(file);
    if (!list.is_array() || !std::all_of(list.begin(), list.end(), [](auto& token) { return token.is_string(); })) {
      throw InputError(file.name + R"( is not a list of tokens: write it as ["<blank>", "<s>", ...])");
    }
    return list.get<std::vector<std::string>>();
  }
  std::vector<std::string> tokens = detail::lines_of(file);
  for (std::string& token : tokens) {
    token = detail::to_utf8(detail::rstrip(detail::code_points(token)));
  }
  return tokens;
}

inline SegDict parse_seg_dict(const ModelFile& file) {
  const std::vector<std::string> lines = detail::lines_of(file);
  SegDict dictionary;
  for (std::size_t i = 0; i < lines.size(); ++i) {
    const std::vector<std::string> words = detail::split_on_space(detail::code_points(lines[i]));
    if (words.empty()) {
      detail::refuse_line(file, i, "the line is blank, which FunASR cannot read: remove it");
    }
    dictionary[words.front()] = {words.begin() + 1, words.end()};
  }
  return dictionary;
}

inline CharTokenizer::CharTokenizer(CharTokenizerOptions options) : options_(std::move(options)) {
  for (const std::string& token : options_.token_list) {
    if (const std::optional<std::int64_t> earlier = vocabulary_.find(token)) {
      throw InputError(detail::concat("token_list has '", token, "' in places ", *earlier + 1, " and ",
                                      vocabulary_.size() + 1, ": keep one"));
    }
    vocabulary_.add(token, vocabulary_.size());
  }
  if (!vocabulary_.find(options_.unk_symbol)) {
    throw InputError("unk_symbol is '" + options_.unk_symbol + "', which token_list lacks: add it, or name another");
  }
  for (const std::string& symbol : options_.non_linguistic_symbols) {
    symbols_.add({.text = detail::code_points(symbol)});
  }
}

inline std::vector<std::string> CharTokenizer::characters(const std::string& text) const {
  const std::u32string codes = detail::code_points(text);
  std::vector<std::string> tokens;
  for (const detail::AddedTokens::Part& part : symbols_.split(codes)) {
    if (part.id && !options_.remove_non_linguistic_symbols) {
      tokens.push_back(detail::to_utf8(part.text));
    }
    for (std::size_t i = 0; i < part.text.size() && !part.id; ++i) {
      if (part.text[i] != ' ') {
        tokens.push_back(detail::to_utf8(part.text.substr(i, 1)));
      }
    }
  }
  return tokens;
}

inline std::vector<std::string> CharTokenizer::segments(const std::string& text) const {
  const SegDict& dictionary = options_.seg_dict.value();
  std::vector<std::string> tokens;
  const auto look_up = [&](const std::string& word) {
    if (const auto found = dictionary.find(word); found != dictionary.end()) {
      tokens.insert(tokens.end(), found->second.begin(), found->second.end());
    } else {
      tokens.emplace_back("<unk>");
    }
  };
  const std::string lower =
      detail::to_utf8(detail::to_lower(detail::lstrip(detail::rstrip(detail::code_points(text)))));
  // Only the plain space parts words, so two in a row have an unknown word between them, as in FunASR.
  for (const std::string& word : detail::split(lower, ' ')) {
    const std::u32string codes = detail::code_points(word);
    if (dictionary.contains(word) || codes.empty() || !detail::is_spelt_out(codes.front())) {
      look_up(word);
      continue;
    }
    for (const char32_t code : codes) {
      look_up(detail::to_utf8({&code, 1}));
    }
  }
  return tokens;
}

inline std::string CharTokenizer::joined(const std::vector<std::string>& tokens) const {
  std::string text;
  bool after_word = false;
  for (const std::string& token : tokens) {
    if (token == options_.space_symbol || !options_.seg_dict) {
      text += token == options_.space_symbol ? " " : token;
      after_word = false;
      continue;
    }
    const bool chinese = std::ranges::all_of(detail::code_points(token), detail::is_chinese);
    const bool goes_on = token.ends_with("@@");
    text.append(after_word && !chinese ? " " : "").append(token, 0, token.size() - (goes_on ? 2 : 0));
    after_word = !chinese && !goes_on;
  }
  return text;
}

inline TokenIds CharTokenizer::encode(const std::string& text) const {
  const std::int64_t unknown = unknown_id().value();
  TokenIds ids;
  for (const std::string& token : options_.seg_dict ? segments(text) : characters(text)) {
    ids.push_back(vocabulary_.find(token).value_or(unknown));
  }
  return ids;
}

inline std::string CharTokenizer::decode(std::span<const std::int64_t> ids) const {
  std::vector<std::string> tokens(ids.size());
  std::ranges::transform(ids, tokens.begin(), [&](std::int64_t id) { return vocabulary_[id]; });
  return joined(tokens);
}

inline std::string CharTokenizer::decode_sentence(std::span<const std::int64_t> ids) const {
  std::vector<std::string> tokens(ids.size());
  std::ranges::transform(ids, tokens.begin(), [&](std::int64_t id) { return vocabulary_[id]; });
  return detail::funasr_sentence(tokens);
}

inline std::string CharTokenizer::normalize(const std::string& text) const {
  if (!options_.seg_dict) {
    return joined(characters(text));
  }
  std::u32string spaced;
  for (const char32_t code : detail::to_lower(detail::code_points(text))) {
    spaced += detail::is_chinese(code) ? std::u32string{U' ', code, U' '} : std::u32string{code};
  }
  return joined(detail::split_on_space(spaced));
}

}  // namespace etude
