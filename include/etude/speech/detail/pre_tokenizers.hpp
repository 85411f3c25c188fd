// The stages of a tokenizer.json that come before its model: they normalize a text, and split it into words.
#pragma once

#include <cstdlib>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "etude/config/section.hpp"
#include "etude/speech/detail/byte_level.hpp"

namespace etude::detail {

[[noreturn]] inline void refuse_tokenizer(const Section& section, const std::string& key, const std::string& given) {
  section.fail(key, "is " + given + ", which etude does not implement: it reads byte-level BPE, as Whisper, SmolLM2 " +
                        "and Qwen have it. For another kind, write a Tokenizer, or use the model's SentencePiece file");
}

using Normalizer = std::function<std::u32string(std::u32string_view text)>;

inline std::u32string to_nfc(std::u32string_view text) {
  const std::string bytes = to_utf8(text);
  utf8proc_uint8_t* composed = nullptr;
  const utf8proc_ssize_t length =
      utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(bytes.data()), std::ssize(bytes), &composed,
                   static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE));
  const std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> owner(composed, std::free);
  if (length < 0) {
    throw Error(concat("cannot normalize a transcript: ", utf8proc_errmsg(length)));
  }
  return code_points({reinterpret_cast<const char*>(composed), static_cast<std::size_t>(length)});
}

/// Unlike in Python, a sigma has one small form.
inline std::u32string each_to_lower(std::u32string_view text) {
  std::u32string lower;
  for (std::size_t i = 0; i < text.size(); ++i) {
    lower += to_lower(text.substr(i, 1));
  }
  return lower;
}

/// The stages under `key`: none, one, or those of a Sequence, whose list is under `list`.
inline std::vector<Section> stages_of(Section& top, const std::string& key, const std::string& list) {
  if (!top.has(key)) {
    return {};
  }
  Section stage = top.section(key);
  return stage.get("type", std::string()) == "Sequence" ? stage.sections(list) : std::vector{stage};
}

/// `pattern` must not be empty.
inline Normalizer replacing(const std::string& pattern, const std::string& replacement) {
  return [old = code_points(pattern), content = code_points(replacement)](std::u32string_view text) {
    std::u32string result;
    for (std::size_t place = text.find(old); place != std::u32string_view::npos; place = text.find(old)) {
      result.append(text.substr(0, place)).append(content);
      text.remove_prefix(place + old.size());
    }
    return result.append(text);
  };
}

inline Normalizer read_replace(Section& stage) {
  const auto pattern = stage.section("pattern").get("String", std::string());
  if (pattern.empty()) {
    refuse_tokenizer(stage, "pattern", "no plain string");
  }
  return replacing(pattern, stage.get("content", std::string()));
}

inline std::vector<Normalizer> read_normalizers(Section& top) {
  std::vector<Normalizer> normalizers;
  for (Section& stage : stages_of(top, "normalizer", "normalizers")) {
    const auto type = stage.get<std::string>("type", "none");
    if (type == "Replace") {
      normalizers.push_back(read_replace(stage));
    } else if (type == "NFC" || type == "Lowercase") {
      normalizers.emplace_back(type == "NFC" ? to_nfc : each_to_lower);
    } else {
      refuse_tokenizer(top, "normalizer", type);
    }
  }
  return normalizers;
}

/// The words of the regular expression that Qwen and Llama 3 give to a Split.
struct SplitPattern {
  /// Whether a combining mark counts as a letter.
  bool joins_marks = false;
  /// The most digits in a word.
  std::size_t digits = 1;

  /// The expression's own text.
  std::string regex() const {
    const std::string mark = joins_marks ? R"(\p{M})" : "";
    return concat(R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?)", joins_marks ? R"([\p{L}\p{M}])" : R"(\p{L})",
                  R"(+|\p{N})", digits > 1 ? concat("{1,", digits, "}") : "", R"(| ?[^\s\p{L})", mark,
                  R"(\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)");
  }

  /// The length of the word that a text starts with.
  std::size_t operator()(std::u32string_view text) const {
    if (const std::size_t length = contraction_length(text); length > 0) {
      return length;
    }
    const CharacterKind first = kind(text[0]);
    if (first == CharacterKind::number) {
      return end_of_run(text.substr(0, digits), 0, first);
    }
    const CharacterKind second = text.size() > 1 ? kind(text[1]) : CharacterKind::space;
    if (first == CharacterKind::letter || (second == CharacterKind::letter && text[0] != '\r' && text[0] != '\n')) {
      return end_of_run(text, 1, CharacterKind::letter);
    }
    if (first == CharacterKind::other || (second == CharacterKind::other && text[0] == ' ')) {
      return std::min(text.find_first_not_of(kLineEnds, end_of_run(text, 1, CharacterKind::other)), text.size());
    }
    const std::size_t end = end_of_run(text, 0, CharacterKind::space);
    if (const std::size_t line_end = text.find_last_of(kLineEnds, end - 1); line_end != std::u32string_view::npos) {
      return line_end + 1;
    }
    return end > 1 && end < text.size() ? end - 1 : end;
  }

 private:
  static constexpr std::u32string_view kLineEnds = U"\r\n";

  static std::size_t contraction_length(std::u32string_view text) {
    if (text[0] != '\'') {
      return 0;
    }
    std::u32string start = each_to_lower(text.substr(0, 3));
    std::ranges::replace(start, U'\u017f', U's');  // the long s, which is an s without regard to case
    const auto* found = std::ranges::find_if(kContractions, [&](auto ending) { return start.starts_with(ending); });
    return found == kContractions.end() ? 0 : found->size();
  }

  CharacterKind kind(char32_t code) const {
    const utf8proc_category_t category = category_of(code);
    const bool is_mark = category >= UTF8PROC_CATEGORY_MN && category <= UTF8PROC_CATEGORY_ME;
    return joins_marks && is_mark ? CharacterKind::letter : kind_of(code);
  }

  std::size_t end_of_run(std::u32string_view text, std::size_t end, CharacterKind wanted) const {
    while (end < text.size() && kind(text[end]) == wanted) {
      ++end;
    }
    return end;
  }
};

struct PreTokenizer {
  /// The length of the word that a text starts with.
  std::function<std::size_t(std::u32string_view text)> first_length;
  bool add_prefix_space = false;

  /// Splits each word further.
  std::vector<std::u32string> operator()(std::vector<std::u32string> words) const {
    std::vector<std::u32string> parts;
    for (std::u32string& word : words) {
      if (add_prefix_space && !word.starts_with(U' ')) {
        word.insert(word.begin(), U' ');
      }
      for (std::u32string_view rest = word; !rest.empty(); rest.remove_prefix(parts.back().size())) {
        parts.emplace_back(rest.substr(0, first_length(rest)));
      }
    }
    return parts;
  }
};

inline PreTokenizer read_digits(Section& stage) {
  return {[singly = stage.get("individual_digits", false)](std::u32string_view text) -> std::size_t {
    const auto is_digit = [](char32_t code) { return kind_of(code) == CharacterKind::number; };
    const bool digits = is_digit(text[0]);
    return digits && singly ? 1 : std::ranges::find(text, !digits, is_digit) - text.begin();
  }};
}

inline PreTokenizer read_split(Section& stage) {
  if (const auto behavior = stage.get<std::string>("behavior", "none"); behavior != "Isolated") {
    refuse_tokenizer(stage, "behavior", behavior);
  }
  // `invert` changes nothing, since the matches and the text between them are all kept apart.
  const auto regex = stage.section("pattern").get<std::string>("Regex", "a plain string");
  for (const SplitPattern& known : {SplitPattern{}, SplitPattern{.joins_marks = true}, SplitPattern{.digits = 3}}) {
    if (regex == known.regex()) {
      return {known};
    }
  }
  refuse_tokenizer(stage, "pattern", regex);
}

inline PreTokenizer read_byte_level(Section& stage) {
  const auto whole_length = +[](std::u32string_view text) { return text.size(); };
  return {stage.get("use_regex", true) ? first_word_length : whole_length, stage.get("add_prefix_space", false)};
}

/// The last is ByteLevel, since a later stage would see bytes.
inline std::vector<PreTokenizer> read_pre_tokenizers(Section& top) {
  std::vector<Section> stages = stages_of(top, "pre_tokenizer", "pretokenizers");
  if (stages.empty()) {
    refuse_tokenizer(top, "pre_tokenizer", "none");
  }
  std::vector<PreTokenizer> splitters;
  for (Section& stage : stages) {
    const auto type = stage.get<std::string>("type", "none");
    const bool is_last = &stage == &stages.back();
    if (is_last && type == "ByteLevel") {
      splitters.push_back(read_byte_level(stage));
    } else if (!is_last && (type == "Digits" || type == "Split")) {
      splitters.push_back(type == "Digits" ? read_digits(stage) : read_split(stage));
    } else {
      refuse_tokenizer(
          top, "pre_tokenizer",
          stages.size() == 1 ? type : concat("a Sequence with ", type, " in place ", splitters.size() + 1));
    }
  }
  return splitters;
}

}  // namespace etude::detail
