// The definitions for etude/speech/hf_tokenizer.hpp.
#pragma once

#include <iterator>
#include <vector>

#include "etude/speech/detail/byte_level.hpp"
#include "etude/speech/detail/model_file_parsing.hpp"
#include "etude/speech/hf_tokenizer.hpp"

namespace etude {

namespace detail {

/// The part under `key`, which must be of this type.
inline Section stage_of(Section& top, const std::string& key, const std::string& type) {
  Section stage = top.section(key);
  // The first files did not name their model's type.
  if (const auto given = stage.get<std::string>("type", stage.has("merges") ? "BPE" : "none"); given != type) {
    refuse_tokenizer(top, key, given);
  }
  return stage;
}

}  // namespace detail

inline HfTokenizer::HfTokenizer(const ModelFile& file) {
  Section top = detail::settings_of(file);
  read_model(detail::stage_of(top, "model", "BPE"));
  normalizers_ = detail::read_normalizers(top);
  pre_tokenizers_ = detail::read_pre_tokenizers(top);
  detail::stage_of(top, "decoder", "ByteLevel");
  for (const Section& token : top.sections("added_tokens")) {
    read_added(token);
  }
}

inline void HfTokenizer::read_model(Section model) {
  for (const char* key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback"}) {
    const std::set<nlohmann::json> off{0.0, std::string(), false};
    if (model.has(key) && !off.contains(model.raw(key))) {
      detail::refuse_tokenizer(model, key, model.raw(key).dump());
    }
  }
  model.read("ignore_merges", ignore_merges_);
  if (!model.has("vocab")) {
    model.fail("vocab", "is missing: save the tokenizer again");
  }
  model.checked([&] { vocabulary_.add_all(model.raw("vocab")); });
  read_merges(model);
}

inline void HfTokenizer::read_merges(Section& model) {
  if (!model.has("merges") || !model.raw("merges").is_array()) {
    model.fail("merges", "must be a list: save the tokenizer again");
  }
  std::size_t rank = 0;
  for (const nlohmann::json& merge : model.raw("merges")) {
    // Older files have "a b", and newer ones ["a", "b"].
    const nlohmann::json pair =
        merge.is_string() ? nlohmann::json(detail::split(merge.get<std::string>(), ' ')) : merge;
    std::array<std::optional<std::int64_t>, 3> ids;
    if (pair.is_array() && pair.size() == 2 && pair[0].is_string() && pair[1].is_string()) {
      const auto [left, right] = pair.get<std::pair<std::string, std::string>>();
      ids = {vocabulary_.find(left), vocabulary_.find(right), vocabulary_.find(left + right)};
    }
    if (!ids[0] || !ids[1] || !ids[2]) {
      model.fail("merges",
                 "has " + merge.dump() + ", which does not join two tokens into one: save the tokenizer again");
    }
    merges_[{*ids[0], *ids[1]}] = {.rank = rank++, .result = *ids[2]};
  }
}

inline void HfTokenizer::read_added(Section token) {
  if (token.get("single_word", false)) {
    detail::refuse_tokenizer(token, "single_word", "true");
  }
  const auto content = token.require<std::string>("content");
  const auto id = token.require<std::int64_t>("id");
  token.checked([&] { vocabulary_.add(content, id); });
  const bool special = token.get("special", false);
  if (special) {
    special_.insert(id);
  }
  const bool is_normalized = token.get("normalized", !special);
  const std::u32string text = detail::code_points(content);
  (is_normalized ? added_normalized_ : added_)
      .add({is_normalized ? normalized(text) : text, id, token.get("lstrip", false), token.get("rstrip", false),
            detail::is_white_space});
}

inline TokenIds HfTokenizer::encode_word(const std::string& word) const {
  std::u32string characters;
  for (const char byte : word) {
    characters += detail::kByteCharacters[static_cast<unsigned char>(byte)];
  }
  if (const auto whole = ignore_merges_ ? vocabulary_.find(detail::to_utf8(characters)) : std::nullopt) {
    return {*whole};
  }
  TokenIds ids;
  for (const char32_t character : characters) {
    const std::optional<std::int64_t> id = vocabulary_.find(detail::to_utf8({&character, 1}));
    if (!id) {
      throw InputError("the tokenizer lacks a byte of '" + word + "': train it with ByteLevel's whole alphabet");
    }
    ids.push_back(*id);
  }
  while (true) {
    const Merge* best = nullptr;
    std::size_t place = 0;
    for (std::size_t i = 1; i < ids.size(); ++i) {
      const auto merge = merges_.find({ids[i - 1], ids[i]});
      if (merge != merges_.end() && (best == nullptr || merge->second.rank < best->rank)) {
        best = &merge->second;
        place = i;
      }
    }
    if (best == nullptr) {
      return ids;
    }
    ids[place - 1] = best->result;
    ids.erase(ids.begin() + static_cast<std::ptrdiff_t>(place));
  }
}

inline std::u32string HfTokenizer::normalized(std::u32string_view text) const {
  std::u32string result(text);
  for (const detail::Normalizer& normalizer : normalizers_) {
    result = normalizer(result);
  }
  return result;
}

inline std::string HfTokenizer::normalize(const std::string& text) const {
  return normalizers_.empty() ? text : detail::to_utf8(normalized(detail::code_points(text, /*replace=*/true)));
}

inline void HfTokenizer::encode_plain(std::u32string_view text, TokenIds& ids) const {
  std::vector<std::u32string> words{std::u32string(text)};
  for (const detail::PreTokenizer& split : pre_tokenizers_) {
    words = split(std::move(words));
  }
  for (const std::u32string& word : words) {
    std::ranges::copy(encode_word(detail::to_utf8(word)), std::back_inserter(ids));
  }
}

inline TokenIds HfTokenizer::encode(const std::string& text) const {
  const std::u32string codes = detail::code_points(text);
  TokenIds ids;
  for (const detail::AddedTokens::Part& outer : added_.split(codes)) {
    const std::u32string plain = outer.id ? std::u32string() : normalized(outer.text);
    for (const auto& part : outer.id ? std::vector{outer} : added_normalized_.split(plain)) {
      if (part.id) {
        ids.push_back(*part.id);
      } else {
        encode_plain(part.text, ids);
      }
    }
  }
  return ids;
}

inline std::string HfTokenizer::decode(std::span<const std::int64_t> ids) const {
  std::string bytes;
  for (const std::int64_t id : ids) {
    bytes += special_.contains(id) ? "" : detail::bytes_of_token(vocabulary_[id]);
  }
  return detail::to_utf8(detail::code_points(bytes, /*replace=*/true));
}

}  // namespace etude
